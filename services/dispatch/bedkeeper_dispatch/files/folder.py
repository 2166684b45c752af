"""One job's folder on the hub. No name that a job has chosen is ever a name in it. Every method blocks."""

import errno
import hashlib
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import BinaryIO

from bedkeeper.contract import job_files as limits
from bedkeeper.contract.ids import as_id
from bedkeeper_common.durable_files import sync_folder
from bedkeeper_common.file_index import Entry, entries_in

# PostgreSQL may share the disk, and stops if that fills up. A twentieth of a small disk is kept free.
_KEPT_FREE = 2**30
_DAMAGED = "It did not match its digest. It changed on the lab host after the job's end, or was damaged on the way."


class JobFolder:
    def __init__(self, root: Path, job_id: str, attempt: int = 1) -> None:
        self._root = root
        self.of_job = root / job_id[:2] / job_id
        self.path = self.of_job / str(attempt)
        self.output = self.path / "output"
        self.contents = self.path / "contents"
        # The gateway's index as it came, and the one that is written once the contents have been checked against it.
        self.offered_index = self.path / "offered-index"
        self.index = self.path / "index"

    def create(self) -> None:
        for folder in (self._root, self.of_job.parent, self.of_job, self.path):
            folder.mkdir(0o700, parents=True, exist_ok=True)
        for earlier in range(1, int(self.path.name)):
            shutil.rmtree(self.of_job / str(earlier), ignore_errors=True)

    def remove(self) -> None:
        """Every attempt's."""
        with suppress(FileNotFoundError):
            shutil.rmtree(self.of_job)

    def stored_bytes(self) -> int:
        return sum(map(size_of, (self.output, self.contents, self.index)))

    def offered_bytes(self) -> int:
        """How long the contents must be. Raises ValueError for an index that is damaged or past the limits."""
        total = 0
        with self.offered_index.open("rb") as index:
            for count, entry in enumerate(each for each in entries_in(index) if not each.problem):
                if entry.offset != total or count >= limits.MAX_FILES or total + entry.size > limits.MAX_BYTES:
                    raise ValueError("its files overlap, or are past the limits")
                total += entry.size
        return total

    def check(self, *, accepts_damage: bool) -> Iterator[None]:
        """Writes the index, unless a file is damaged and that is not accepted. It yields between steps."""
        draft = self.index.with_name(f"index.{os.urandom(4).hex()}")
        try:
            with self.offered_index.open("rb") as offered, self.contents.open("rb") as data, draft.open("xb") as index:
                for entry in entries_in(offered):
                    digest = hashlib.sha256()
                    for piece in () if entry.problem else _range(data, entry):
                        digest.update(piece)
                        yield
                    is_damaged = not entry.problem and digest.hexdigest() != entry.sha256
                    if is_damaged and not accepts_damage:
                        return
                    index.write((replace(entry, problem=_DAMAGED) if is_damaged else entry).line)
            for written in (self.contents, draft):
                sync(written)
            draft.replace(self.index)
            sync_folder(self.path)
        finally:
            draft.unlink(missing_ok=True)

    def has_damage(self) -> bool:
        with self.index.open("rb") as index:
            return any(entry.problem == _DAMAGED for entry in entries_in(index))

    def listed(self, position: int, count: int, is_wanted: Callable[[Entry], bool]) -> tuple[list[Entry], int | None]:
        """So many entries from a position in the index, and the next position if there are more."""
        with self.index.open("rb") as index:
            index.seek(position)
            wanted = filter(is_wanted, entries_in(index))
            entries, rest = list(islice(wanted, count)), index.tell()
            return entries, rest if next(wanted, None) else None


def size_of(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def read_at(path: Path, offset: int, most: int = limits.CHUNK_BYTES) -> bytes:
    """Opened each time, since over NFS only that shows what another replica has written."""
    with path.open("rb") as file:
        return os.pread(file.fileno(), min(most, limits.CHUNK_BYTES), offset) if offset < 2**62 else b""


def open_for_writing(path: Path) -> BinaryIO:
    return os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb")


def write_at(file: BinaryIO, offset: int, content: bytes) -> None:
    """Never an append: a replica that has lost its claim and not yet noticed then only writes the same bytes again."""
    disk = os.statvfs(file.fileno())
    if disk.f_bavail * disk.f_frsize < min(_KEPT_FREE, disk.f_blocks * disk.f_frsize // 20):
        raise OSError(errno.ENOSPC, "The disk is nearly full")
    file.seek(offset)
    file.write(content)
    file.flush()


def sync(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def job_ids_unchanged_since(group: Path, cutoff: float) -> list[str]:
    """`group` is one of the folders in the root."""
    ids = []
    for each in group.iterdir():
        with suppress(FileNotFoundError):
            ids += [each.name] if as_id(each.name) == each.name and each.stat().st_mtime < cutoff else []
    return ids


def _range(data: BinaryIO, entry: Entry) -> Iterator[bytes]:
    data.seek(entry.offset)
    while piece := data.read(min(limits.CHUNK_BYTES, entry.offset + entry.size - data.tell())):
        yield piece
