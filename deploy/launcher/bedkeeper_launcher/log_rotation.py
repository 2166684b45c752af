"""Keeps each log of a state directory within a size."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

ROTATE_AT_BYTES = 10 * 2**20
OLD_FILES = 4


def rotate_logs(folder: Path) -> None:
    for log in folder.glob("*.log"):
        with suppress(OSError):  # A log is no reason to take the lab down.
            if log.stat().st_size >= ROTATE_AT_BYTES:
                _rotate(log)


def _rotate(log: Path) -> None:
    """Copies and truncates, since the writers keep the file open. They append, so they go on at its new end."""
    copy = log.with_name(f"{log.name}.new")
    with log.open("r+b", buffering=0) as source, copy.open("wb", buffering=0) as target:
        # A log that was never rotated may be larger than the room that is left.
        source.seek(max(0, os.fstat(source.fileno()).st_size - 2 * ROTATE_AT_BYTES))
        shutil.copyfileobj(source, target)
        source.truncate(0)
    for number in range(OLD_FILES, 1, -1):
        with suppress(FileNotFoundError):
            log.with_name(f"{log.name}.{number - 1}").replace(log.with_name(f"{log.name}.{number}"))
    copy.replace(log.with_name(f"{log.name}.1"))
