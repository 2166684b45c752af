"""Limits that both a client and a server check."""

from datetime import timedelta

HIGHEST_PRIORITY = 1000
# The lease service ends a wait at its deadline. One that was away then, as in an outage, is given up this much later.
WAIT_OVERDUE_AFTER = timedelta(seconds=20)
# How long a request queues if it names no time.
DEFAULT_WAIT = timedelta(seconds=60)
# How long a request with no wait sits out cleaning or a check.
LONGEST_SITTING_OUT = timedelta(seconds=60)
# How long a request id is remembered, and so the shortest retention of anything.
REQUEST_IDS_LAST = timedelta(days=7)
MAX_PAGE_SIZE = 1000
# ListKeys allows larger pages than the other lists.
MAX_KEYS_PAGE_SIZE = 10_000
MAX_DOCUMENT_BYTES = 32 * 1024 * 1024
MAX_BEDS = 20_000
# For one reply of an instrument.
DEFAULT_REPLY_TIMEOUT, LONGEST_TIMEOUT = timedelta(seconds=5), timedelta(minutes=10)
# Room for the largest document, 32 MiB, and for an input a little past it to reach the check that names the limit.
MAX_MESSAGE_BYTES = 64 * 1024 * 1024
REQUEST_IDS_LAST = timedelta(days=7)
# A token's user is warned in the last quarter of its life, and for no longer than this.
LONGEST_TOKEN_WARNING = timedelta(days=7)
