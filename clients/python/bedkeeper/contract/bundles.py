"""What the client, dispatch and the gateway agree on about a job's payload."""

import json
from collections.abc import Mapping

from bedkeeper.errors import InvalidArgument, LimitExceeded

MAX_PACKED = 32 * 1024 * 1024
MAX_UNPACKED = 512 * 1024 * 1024
# A bundle travels in parts of this size, so that no server holds the whole.
PART_BYTES = 1024 * 1024
MAX_FILES = 10_000
# How many of the test files that packing left out a job names.
MAX_LEFT_OUT = 100


def require_size(size: int) -> None:
    if size > MAX_PACKED:
        raise LimitExceeded("The bundle is over 32 MiB, which is the limit. Leave large files out. Nothing was leased.")
    if not size:
        raise InvalidArgument("The bundle is empty.")


def change_payload(change: str, parameters: Mapping[str, str], image_digest: str = "") -> bytes:
    """The bytes whose SHA-256 is a change's digest."""
    image = {"image_sha256": image_digest} if image_digest else {}
    return json.dumps(
        {"change": change, "parameters": dict(parameters), **image}, sort_keys=True, separators=(",", ":")
    ).encode()
