"""The index of a job's files: a line of JSON for each. The contents of those with no problem lie end to end."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO, Self

_LONGEST_LINE = 16 * 1024


@dataclass(frozen=True)
class Entry:
    # A byte that is not UTF-8 is a lone surrogate, as in Python's own file names.
    path: str
    size: int = 0
    sha256: str = ""
    offset: int = 0
    # Why it is not copied.
    problem: str = ""

    @property
    def line(self) -> bytes:
        return json.dumps(vars(self)).encode() + b"\n"

    @property
    def raw_path(self) -> bytes:
        return self.path.encode(errors="surrogateescape")

    @classmethod
    def parse(cls, line: bytes) -> Self:
        """Raises ValueError for a line that is no entry."""
        try:
            entry = cls(**json.loads(line))
        except (TypeError, RecursionError) as error:
            raise ValueError("a line is not a file's entry") from error
        if list(map(type, vars(entry).values())) != [str, int, str, int, str] or not entry.raw_path:
            raise ValueError("an entry has a field of the wrong type")
        if not (0 <= entry.size < 2**63 and 0 <= entry.offset < 2**63 and (entry.sha256 + entry.problem).isprintable()):
            raise ValueError("an entry has an impossible value")
        return entry


def entries_in(index: BinaryIO) -> Iterator[Entry]:
    while line := index.readline(_LONGEST_LINE):
        if line.strip():
            yield Entry.parse(line)
