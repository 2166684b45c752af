"""Reaches a path inside a folder that someone else may change meanwhile, and never leaves that folder."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

assert sys.platform != "win32"


@contextmanager
def opened_folder(root: Path, names: Sequence[bytes] = (), *, creating: bool = False) -> Iterator[int]:
    """A descriptor of root/name/name/..., for `dir_fd`. Each step is opened from the last, and no link is followed."""
    folder = os.open(root, os.O_RDONLY | os.O_DIRECTORY)
    try:
        for name in names:
            if creating:
                with suppress(FileExistsError):
                    os.mkdir(name, dir_fd=folder)
            outer, folder = folder, os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=folder)
            os.close(outer)
        yield folder
    finally:
        os.close(folder)
