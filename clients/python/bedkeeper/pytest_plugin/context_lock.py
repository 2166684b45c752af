"""Lets the processes that share a context file take turns on its bed."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

_POLL_INTERVAL = timedelta(milliseconds=50)

if sys.platform == "win32":
    import msvcrt

    @contextmanager
    def lock_context(path: Path) -> Iterator[None]:
        # Not the file itself, which could not be replaced while it is open.
        with path.with_name(f"{path.name}.lock").open("ab") as file:
            while True:
                try:
                    msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
                    break
                except OSError:  # Windows says EACCES, and Wine sets no errno.
                    time.sleep(_POLL_INTERVAL.total_seconds())
            try:
                yield
            finally:
                msvcrt.locking(file.fileno(), msvcrt.LK_UNLCK, 1)

else:
    import fcntl

    @contextmanager
    def lock_context(path: Path) -> Iterator[None]:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            try:
                yield
            finally:
                # Closing it is not enough, if the test has forked a child that lives on.
                fcntl.flock(file, fcntl.LOCK_UN)
