"""A freeze in words."""

from bedkeeper.api.leases.v1.lease_pb2 import Freeze
from bedkeeper.contract import keys


def freeze_words(freeze: Freeze, key: str, time: str) -> str:
    """`time` is its `frozen_at`, as the reader is shown times."""
    by = f"Frozen by {freeze.actor or 'another user'}{place_words(key, freeze.bed_key)}"
    return f"{'Closed' if freeze.freeze_id == keys.LAB else by} at {time}: {freeze.reason}"


def place_words(key: str, bed_key: str) -> str:
    """Where a freeze or a pin is, unless that is the bed's own devices."""
    if key.startswith(keys.BED):
        return ""
    return f", on {key}" + (f" with {keys.bed_of(bed_key)}," if bed_key else ",")
