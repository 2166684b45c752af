"""Reads what a job has left under BEDKEEPER_OUT.

The job chose every name in it, and a process of a lost runner may still be changing it. So no link is followed, and a
file is judged by its open descriptor, never by its name.
"""

import errno
import hashlib
import os
import stat
import tempfile
import time
from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from itertools import islice
from typing import BinaryIO

from bedkeeper.contract import job_files as limits
from bedkeeper.contract.folders import opened_folder
from bedkeeper_common.file_index import Entry, entries_in
from bedkeeper_gateway.state_directory import TaskFiles

_LINK = "It is a symbolic link, which is never followed."
_SPECIAL = "It is not a regular file."
_TOO_MANY_TO_NAME = Entry(".", problem="More files are past the limits than can be named.")
_SIGN_OF_LIFE_EVERY_S = 1
# More than an index has room for.
_MOST_NAMES = limits.MAX_INDEX_BYTES // 100


class _NotCopied(Exception):
    pass


class OutFolder:
    def __init__(self, files: TaskFiles, owner: int) -> None:
        self._files = files
        self._owner = owner

    def index(self) -> Iterator[bytes]:
        """It is made once. Blank lines come first while that takes, since every file is read for its digest."""
        if not self._files.file_index.exists():
            yield from self._make_index()
        with self._files.file_index.open("rb") as index:
            yield from iter(lambda: index.read(limits.CHUNK_BYTES), b"")

    def contents(self, offset: int) -> Iterator[bytes]:
        chunk = bytearray()
        for entry in self._indexed():
            if entry.offset + entry.size > offset:
                for piece in self._padded(entry, max(offset - entry.offset, 0)):
                    chunk += piece
                    if len(chunk) >= limits.CHUNK_BYTES:
                        yield bytes(chunk)
                        chunk.clear()
        yield bytes(chunk)

    def remove_indexed(self) -> None:
        """What is past a limit stays, for an admin to fetch."""
        self._files.files_removed.touch()
        for entry in self._indexed():
            *folders, name = entry.raw_path.split(b"/")
            with suppress(OSError), self._folder(folders) as folder:
                os.unlink(name, dir_fd=folder)

    def _indexed(self) -> Iterator[Entry]:
        with self._files.file_index.open("rb") as index:
            yield from (entry for entry in entries_in(index) if not entry.problem)

    def _make_index(self) -> Iterator[bytes]:
        with tempfile.NamedTemporaryFile(dir=self._files.private) as draft:
            last_sign = time.monotonic()
            for entry in self._entries():
                if entry and draft.tell() + len(entry.line) + len(_TOO_MANY_TO_NAME.line) > limits.MAX_INDEX_BYTES:
                    draft.write(_TOO_MANY_TO_NAME.line)
                    break
                draft.write(entry.line if entry else b"")
                if time.monotonic() - last_sign > _SIGN_OF_LIFE_EVERY_S:
                    yield b"\n"
                    last_sign = time.monotonic()
            draft.flush()
            os.fsync(draft.fileno())
            with suppress(FileExistsError):  # Of two that are made at once, both callers get the first.
                os.link(draft.name, self._files.file_index)

    def _entries(self) -> Iterator[Entry | None]:
        """None stands for work in progress."""
        count = offset = 0
        for entry in self._walk():
            if not entry.problem:
                entry = yield from self._measured(replace(entry, offset=offset), count)
            if not entry.problem:
                count, offset = count + 1, offset + entry.size
            yield entry

    def _measured(self, entry: Entry, count: int) -> Generator[None, None, Entry]:
        digest = hashlib.sha256()
        try:
            with self._open(entry) as file:
                entry = replace(entry, size=os.fstat(file.fileno()).st_size)
                if count >= limits.MAX_FILES:
                    raise _NotCopied(f"It is past the limit of {limits.MAX_FILES:,} files for a job.")
                if entry.offset + entry.size > limits.MAX_BYTES:
                    raise _NotCopied(f"It is past the limit of {limits.MAX_BYTES // 2**30} GiB for a job's files.")
                while piece := file.read(min(limits.CHUNK_BYTES, entry.size - file.tell())):
                    digest.update(piece)
                    yield
        except _NotCopied as why:
            return replace(entry, problem=str(why))
        return replace(entry, sha256=digest.hexdigest())

    def _walk(self) -> Iterator[Entry]:
        waiting: list[list[bytes]] = [[]]
        while waiting:
            names = waiting.pop()
            try:
                with self._folder(names) as folder, os.scandir(folder) as listing:
                    found = sorted(
                        (os.fsencode(each.name), each.is_dir(follow_symlinks=False))
                        for each in islice(listing, _MOST_NAMES)
                    )
            except OSError as error:
                yield Entry(_path(names) or ".", problem=f"The folder cannot be read: {error.strerror}.")
                continue
            for name, is_folder in found:
                path = [*names, name]
                if len(b"/".join(path)) > limits.MAX_PATH_BYTES:
                    yield Entry(_path(path), problem=f"Its path is past the limit of {limits.MAX_PATH_BYTES:,} bytes.")
                elif is_folder:
                    waiting.append(path)
                else:
                    yield Entry(_path(path))
            if len(found) == _MOST_NAMES:
                yield _TOO_MANY_TO_NAME

    def _padded(self, entry: Entry, start: int) -> Iterator[bytes]:
        """Always its indexed size, so that a file that has shrunk or gone fails its own digest and no other's."""
        left = entry.size - start
        with suppress(_NotCopied), self._open(entry) as file:
            file.seek(start)
            while piece := file.read(min(limits.CHUNK_BYTES, left)):
                left -= len(piece)
                yield piece
        for sent in range(0, left, limits.CHUNK_BYTES):
            yield bytes(min(limits.CHUNK_BYTES, left - sent))

    @contextmanager
    def _open(self, entry: Entry) -> Iterator[BinaryIO]:
        *folders, name = entry.raw_path.split(b"/")
        try:
            with self._folder(folders) as folder:
                # Without O_NONBLOCK, opening a FIFO would wait for good.
                descriptor = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY, dir_fd=folder)
            try:
                found = os.fstat(descriptor)
                if not stat.S_ISREG(found.st_mode):
                    raise _NotCopied(_SPECIAL)
                if found.st_uid != self._owner:  # A hard link to a file that the job itself could not read.
                    raise _NotCopied("It belongs to another user than the job's.")
                with open(descriptor, "rb", closefd=False) as file:
                    yield file
            finally:
                os.close(descriptor)
        except OSError as error:
            why = {errno.ELOOP: _LINK, errno.ENXIO: _SPECIAL}.get(error.errno or 0)
            raise _NotCopied(why or f"It cannot be read: {error.strerror}.") from error

    def _folder(self, names: list[bytes]) -> AbstractContextManager[int]:
        return opened_folder(self._files.work, [os.fsencode(self._files.report.parent.name), *names])


def _path(names: list[bytes]) -> str:
    return b"/".join(names).decode(errors="surrogateescape")
