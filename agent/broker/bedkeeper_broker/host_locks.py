"""Keeps a second broker on this host away from a device, or from a name."""

import fcntl
import hashlib
import os
from pathlib import Path
from typing import BinaryIO


def lock(folder: Path, name: str) -> BinaryIO:
    """Until the file is closed, or the process ends."""
    path = folder / f"bedkeeper-{hashlib.sha256(name.encode()).hexdigest()[:32]}.lock"
    file = os.fdopen(os.open(path, os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW, 0o644), "rb")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError as error:
        file.close()
        raise OSError("another broker on this host has it") from error
    return file
