"""Writes secrets and reads the end of logs."""

import os
import tempfile
import textwrap
from pathlib import Path

_TAIL_BYTES = 8192


def write_private(path: Path, text: str) -> None:
    """Replace the file in one step, with mode 0600 from its first byte, so that no reader sees a part of it."""
    descriptor, new = tempfile.mkstemp(prefix=f".{path.name}-", dir=path.parent)
    try:
        with os.fdopen(descriptor, "w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(descriptor)
        Path(new).replace(path)
    finally:
        Path(new).unlink(missing_ok=True)


def last_lines(log: Path, count: int = 5, *, since: int = 0) -> str:
    """The end of a log from byte `since`, indented for a message."""
    with log.open("rb") as file:
        file.seek(max(since, log.stat().st_size - _TAIL_BYTES))
        return textwrap.indent("\n".join(file.read().decode(errors="replace").splitlines()[-count:]), "  ")
