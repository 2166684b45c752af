"""Checks and unpacks a payload. Both read it through `_members`, so what is unpacked is what was checked."""

import io
import lzma
import re
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, BinaryIO

from bedkeeper.contract.bundles import MAX_FILES, MAX_PACKED, MAX_UNPACKED
from bedkeeper_gateway.server.refusals import Refusal, Stage

_MIB = 1024 * 1024
_LONGEST_MATCH = 4096
# Python's own errors for a damaged, encrypted or unusual archive.
_UNREADABLE = (
    *(zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError),
    *(EOFError, OSError, RuntimeError, ValueError),
)


@dataclass(frozen=True)
class _Member:
    name: str
    is_folder: bool
    is_file: bool
    size: int
    mode: int
    open: Callable[[], IO[bytes] | None]

    @property
    def path(self) -> PurePosixPath:
        # Windows PowerShell writes backslashes into zip files.
        return PurePosixPath(self.name.replace("\\", "/"))


class _SizeLimitedHeader(tarfile.TarInfo):
    def _proc_member(self, archive: tarfile.TarFile) -> tarfile.TarInfo:
        # tarfile reads an extended header into memory whole, whatever size it claims.
        if not self.isreg() and self.size > _MIB:
            raise Refusal(Stage.PRECHECK, "The archive has a header of more than 1 MiB.")
        return super()._proc_member(archive)  # type: ignore[misc, no-any-return]


def precheck(payload: BinaryIO, forbidden: Sequence[re.Pattern[str]], *, is_archive: bool) -> None:
    if payload.seek(0, io.SEEK_END) > MAX_PACKED:
        raise Refusal(Stage.PRECHECK, f"The payload is over {MAX_PACKED // _MIB} MiB.")
    try:
        if not is_archive:
            payload.seek(0)
            _scan("The payload", payload, forbidden)
        # A workbook is a zip file too, and its text is inside.
        if is_archive or _is_zip(payload):
            for member in _members(payload):
                if forbidden and member.is_file and (content := member.open()):
                    _scan(member.name, content, forbidden)
    except _UNREADABLE as error:
        raise Refusal(Stage.PRECHECK, "The payload is not a zip or tar archive that can be read whole.") from error


def require_allowed(what: str, texts: Iterable[str], forbidden: Sequence[re.Pattern[str]]) -> None:
    for text in texts:
        if pattern := next((each for each in forbidden if each.search(text)), None):
            raise Refusal(Stage.PRECHECK, f"{what} holds something that this bed forbids: {pattern.pattern}")


def unpack(payload: BinaryIO, folder: Path) -> None:
    try:
        for member in _members(payload):
            target = folder / member.path
            (target if member.is_folder else target.parent).mkdir(parents=True, exist_ok=True)
            if member.is_file and (content := member.open()):
                with target.open("xb") as file:
                    shutil.copyfileobj(content, file)
                target.chmod(0o755 if member.mode & stat.S_IXUSR else 0o644)
    except _UNREADABLE as error:
        raise Refusal(Stage.STAGING, f"The bundle could not be unpacked: {error}") from error


def _scan(name: str, content: IO[bytes], forbidden: Sequence[re.Pattern[str]]) -> None:
    window = b""
    while chunk := content.read(_MIB):
        window = window[-_LONGEST_MATCH:] + chunk
        require_allowed(name, [window.decode(errors="replace")], forbidden)


def _is_zip(payload: BinaryIO) -> bool:
    """Leaves it at its start."""
    payload.seek(0)
    start = payload.read(2)
    payload.seek(0)
    return start == b"PK"


def _members(payload: BinaryIO) -> Iterator[_Member]:
    size, names = 0, set()
    for count, member in enumerate(_in_zip(payload) if _is_zip(payload) else _in_tar(payload), 1):
        size += member.size
        if member.path.is_absolute() or ".." in member.path.parts or re.match(r"[A-Za-z]:/", str(member.path)):
            raise Refusal(Stage.PRECHECK, f"The path {member.name[:200]!r} leads out of the bundle.")
        if not (member.is_file or member.is_folder):
            raise Refusal(Stage.PRECHECK, f"{member.name[:200]!r} is a link or a special file.")
        if member.is_file and member.path in names:
            raise Refusal(Stage.PRECHECK, f"{member.name[:200]!r} is in the archive twice.")
        names |= {member.path} if member.is_file else set()
        if len(names) > MAX_FILES or count > 2 * MAX_FILES or size > MAX_UNPACKED:
            raise Refusal(
                Stage.PRECHECK, f"The bundle unpacks to over {MAX_FILES:,} files or {MAX_UNPACKED // _MIB} MiB."
            )
        yield member


def _in_zip(payload: BinaryIO) -> Iterator[_Member]:
    with zipfile.ZipFile(payload) as archive:
        for info in archive.infolist():
            mode, is_folder = info.external_attr >> 16, info.filename.endswith(("/", "\\"))
            is_file = not is_folder and stat.S_IFMT(mode) in (0, stat.S_IFREG)
            # zipfile gives no more than the size that a member declares.
            yield _Member(info.filename, is_folder, is_file, info.file_size, mode, partial(archive.open, info))


def _in_tar(payload: BinaryIO) -> Iterator[_Member]:
    with tarfile.open(fileobj=payload, tarinfo=_SizeLimitedHeader) as archive:
        for info in archive:
            is_file = info.isreg() and not info.issparse() and info.size >= 0
            yield _Member(info.name, info.isdir(), is_file, info.size, info.mode, partial(archive.extractfile, info))
