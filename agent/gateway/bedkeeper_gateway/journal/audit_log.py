"""The audit log: JSON lines, each of which holds the hash of the one before."""

import hashlib
import json
from collections.abc import Iterable, Mapping

FIRST = "0" * 64


def line_after(previous: str, fields: Mapping[str, object]) -> bytes:
    return json.dumps({**fields, "previous": previous}).encode() + b"\n"


def hash_of(line: bytes) -> str:
    return hashlib.sha256(line).hexdigest()


def first_fault(lines: Iterable[bytes], head: str) -> tuple[int, str]:
    """How many lines are sound, and what is wrong after them, if anything. `head` is the last line's hash."""
    count, previous = 0, FIRST
    for line in lines:
        try:
            is_chained = json.loads(line)["previous"] == previous
        except (ValueError, KeyError, TypeError):
            return count, f"line {count + 1:,} is not an audit line"
        if not is_chained:
            return count, f"line {count + 1:,} does not follow from the one before: one was edited, added or removed"
        count, previous = count + 1, hash_of(line)
    return (
        count,
        "" if previous == head else "the last line is not the journal's last: it was edited, or lines are gone",
    )
