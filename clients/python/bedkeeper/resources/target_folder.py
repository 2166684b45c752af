"""A folder that downloads go into, reached with no link followed."""

from __future__ import annotations

import errno
import os
import re
import stat
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

# Separators, drives and streams; the endings that Windows drops; and devices.
_NOT_FOR_WINDOWS = re.compile(
    r'[\x00-\x1f\\:*?"<>|\ud800-\udfff]|[. ]$|^(con|conin\$|conout\$|prn|aux|nul|(com|lpt)[0-9¹²³]) *(\.|$)', re.I
)


@dataclass(frozen=True)
class TargetFolder:
    """`os` functions reach its entries as `path_of(name)` with `dir_fd=descriptor`. Windows has no descriptor."""

    descriptor: int | None
    prefix: str = ""

    def path_of(self, name: bytes) -> str:
        if sys.platform == "win32" and _NOT_FOR_WINDOWS.search(name.decode(errors="surrogateescape")):
            raise OSError(errno.EINVAL, "Windows does not allow its name")
        return self.prefix + os.fsdecode(name)

    def names(self) -> list[bytes]:
        with os.scandir(self.prefix if self.descriptor is None else self.descriptor) as entries:
            return [os.fsencode(each.name) for each in entries]


if sys.platform == "win32":
    READ_WITHOUT_FOLLOWING = os.O_RDONLY

    @contextmanager
    def target_folder(root: Path, names: Sequence[bytes] = ()) -> Iterator[TargetFolder]:
        """Makes root/name/name/..."""
        folder = TargetFolder(None, f"{root.absolute()}{os.sep}")
        for name in names:
            path = Path(folder.path_of(name))
            with suppress(FileExistsError):
                path.mkdir()
            found = path.lstat()
            # A junction is a link that `lstat` calls a folder.
            if not stat.S_ISDIR(found.st_mode) or found.st_reparse_tag == stat.IO_REPARSE_TAG_MOUNT_POINT:
                raise NotADirectoryError(errno.ENOTDIR, "Not a directory")
            folder = TargetFolder(None, f"{path}{os.sep}")
        yield folder

else:
    from bedkeeper.contract.folders import opened_folder

    READ_WITHOUT_FOLLOWING = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK

    @contextmanager
    def target_folder(root: Path, names: Sequence[bytes] = ()) -> Iterator[TargetFolder]:
        """Makes root/name/name/..."""
        with opened_folder(root, names, creating=True) as descriptor:
            yield TargetFolder(descriptor)
