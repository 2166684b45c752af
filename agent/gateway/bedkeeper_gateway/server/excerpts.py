"""Shortens logs between lines, so that no password is cut in two and so escapes its mask."""

import os
from typing import BinaryIO

_GAP = b"[... left out ...]\n"


def excerpt(file: BinaryIO, *, head: int, tail: int) -> str:
    """All of a file, or the whole lines in its first `head` and last `tail` bytes."""
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    if size <= head + tail:
        return file.read(size).decode(errors="replace")
    start = whole_lines(file.read(head))
    file.seek(size - tail)
    return (start + _GAP + file.read(tail).partition(b"\n")[2]).decode(errors="replace")


def whole_lines(start: bytes) -> bytes:
    return start[: start.rfind(b"\n") + 1]
