"""Reads the end of a log."""

import textwrap
from pathlib import Path

_TAIL_BYTES = 8192


def last_lines(log: Path, count: int = 5, *, since: int = 0) -> str:
    """The end of a log from byte `since`, indented for a message."""
    with log.open("rb") as file:
        file.seek(max(since, log.stat().st_size - _TAIL_BYTES))
        return textwrap.indent("\n".join(file.read().decode(errors="replace").splitlines()[-count:]), "  ")
