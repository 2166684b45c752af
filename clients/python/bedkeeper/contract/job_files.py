"""What the gateway, the hub and the client agree on about a job's files and its output."""

MAX_BYTES = 16 * 2**30
MAX_FILES = 50_000
MAX_PATH_BYTES = 1024
# The index names the files that are past a limit too, for as long as it has room.
MAX_INDEX_BYTES = 32 * 2**20
MAX_OUTPUT_BYTES = 2**30
# How much of them a process holds at a time.
CHUNK_BYTES = 512 * 1024
# In a gateway's answer to a download: "true" if the part will never be longer than what follows, or else "false".
COMPLETE_HEADER = "Bedkeeper-Complete"
