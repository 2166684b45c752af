"""Limits that both a client and a server check."""

from datetime import timedelta

# For one reply of an instrument.
USUAL_TIMEOUT, LONGEST_TIMEOUT = timedelta(seconds=5), timedelta(minutes=10)
# Room for the largest document, 32 MiB, and for an input a little past it to reach the check that names the limit.
MAX_MESSAGE_BYTES = 64 * 1024 * 1024
