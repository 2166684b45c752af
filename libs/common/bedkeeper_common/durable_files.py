"""Files that must survive a power cut, and locks that the kernel frees however their holder ends."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


def write_durably(path: Path, content: bytes | str, *, mode: int = 0o600) -> None:
    with writing_durably(path, mode=mode) as file:
        file.write(content.encode() if isinstance(content, str) else content)


@contextmanager
def writing_durably(path: Path, *, mode: int = 0o600) -> Iterator[BinaryIO]:
    """Whole or not at all, and with its mode from the first byte."""
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    sync_folder(path.parent)


def sync_folder(path: Path) -> None:
    folder = os.open(path, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def try_lock(path: Path, kind: int = fcntl.LOCK_EX) -> BinaryIO | None:
    """The lock lasts until this file, and every copy that a child process inherits, is closed."""
    file = os.fdopen(os.open(path, os.O_RDONLY | os.O_CREAT, 0o600), "rb")
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        return None
    return file


def is_locked(path: Path) -> bool:
    # Shared, so that two concurrent checks do not mistake each other for the holder.
    file = try_lock(path, fcntl.LOCK_SH)
    if file is not None:
        file.close()
    return file is None
