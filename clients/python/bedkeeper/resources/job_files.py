"""Fetches a job's files into a folder: streamed, checked by digest, and never written outside it."""

import errno
import hashlib
import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from datetime import timedelta
from pathlib import Path
from typing import Optional

from bedkeeper.api.dispatch.v1 import dispatch_service_pb2 as api
from bedkeeper.api.dispatch.v1.dispatch_service_pb2 import JobFile
from bedkeeper.contract.digests import sha256_of
from bedkeeper.contract.limits import MAX_PAGE_SIZE
from bedkeeper.errors import Incomplete, InvalidArgument
from bedkeeper.resources.target_folder import READ_WITHOUT_FOLLOWING, TargetFolder, target_folder
from bedkeeper.transport.cancellation import sleep
from bedkeeper.transport.connection import Connection
from bedkeeper.transport.streams import Stream

_FIRST_PAUSE, _LONGEST_PAUSE = timedelta(milliseconds=50), timedelta(seconds=1)
# A download outlasts a restart of the hub.
_RETRY_FOR = timedelta(minutes=5)
_DAMAGED = "The hub's copy does not match its digest."


class _NotSaved(Exception):
    pass


def list_files(connection: Connection, job_id: str) -> list[JobFile]:
    """Waits until the hub has them."""
    request, pause = api.ListJobFilesRequest(job_id=job_id, page_size=MAX_PAGE_SIZE), _FIRST_PAUSE
    files: list[JobFile] = []
    while True:
        page = connection.call(request, api.ListJobFilesResponse)
        if page.problem:
            is_pending = page.state == api.FILES_STATE_PENDING
            again = f" The hub goes on trying: ask again later, with `bedkeeper job files {job_id}`."
            raise Incomplete(f"The files are not copied yet. {page.problem}{again}" if is_pending else page.problem)
        if page.state == api.FILES_STATE_PENDING:
            sleep(pause.total_seconds())
            pause = min(1.5 * pause, _LONGEST_PAUSE)
            continue
        files += page.files
        if not page.next_page_token:
            return files
        request.page_token = page.next_page_token


def read_output(connection: Connection, job_id: str, retry_for: Optional[timedelta]) -> Iterator[bytes]:
    request = api.ReadJobOutputRequest(job_id=job_id)
    retry_for = max(connection.retry_for, _RETRY_FOR) if retry_for is None else retry_for
    with closing(Stream(connection, request, retry_for=retry_for)) as stream:
        for message in stream:
            if message.problem:
                raise Incomplete(f"This is not the whole output. {message.problem}")
            request.offset += len(message.content)
            yield message.content


def read_file(connection: Connection, job_id: str, file: JobFile) -> Iterator[bytes]:
    if file.problem:
        raise Incomplete(f"The file was not copied. {file.problem}")
    request = api.ReadJobFilesRequest(job_id=job_id, offset=file.offset, length=file.size)
    digest, last = hashlib.sha256(), b""
    with closing(Stream(connection, request)) as stream:
        # A length of zero would ask for all the files that follow.
        for message in stream if file.size else ():
            digest.update(message.content)
            request.offset += len(message.content)
            request.length -= len(message.content)
            if not request.length:
                last = message.content
                break
            yield message.content
    if digest.hexdigest() != file.sha256:
        raise Incomplete(_DAMAGED)
    yield last


def make_folder(into: Path) -> None:
    try:
        into.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InvalidArgument(f"Cannot make the folder {into}: {error.strerror}.") from error
    if not os.access(into, os.R_OK | os.W_OK | os.X_OK):
        raise InvalidArgument(f"Cannot write in the folder {into}.")


def save_files(connection: Connection, job_id: str, files: Sequence[JobFile], into: Path) -> None:
    """Gives a `problem` to each file that it cannot save, and goes on with the others."""
    draft_prefix = f".bedkeeper-{job_id[:8]}-".encode()
    saved: set[tuple[int, int]] = set()
    with target_folder(into) as root, closing(_Contents(connection, job_id)) as contents:
        for left_by_a_crash in (name for name in root.names() if name.startswith(draft_prefix)):
            with suppress(OSError):
                os.unlink(root.path_of(left_by_a_crash), dir_fd=root.descriptor)
        for file in (each for each in files if not each.problem):
            try:
                _save(file, contents, into, draft_prefix + os.urandom(4).hex().encode(), saved)
            except _NotSaved as why:
                file.problem = str(why)
            except OSError as error:
                is_in_the_way = error.errno in (errno.ELOOP, errno.ENOTDIR)
                why_not = "a link or a file stands where its folder should be" if is_in_the_way else error.strerror
                file.problem = f"It cannot be saved: {why_not}."


def _save(file: JobFile, contents: "_Contents", into: Path, draft_name: bytes, saved: set[tuple[int, int]]) -> None:
    *folders, file_name = names = (file.raw_path or file.path.encode()).split(b"/")
    if any(each in (b"", b".", b"..") or b"\0" in each for each in names):
        raise _NotSaved("Its path could lead out of the folder.")
    with target_folder(into) as root, target_folder(into, folders) as folder:
        draft, name = root.path_of(draft_name), folder.path_of(file_name)
        if not _is_there_already(file, name, folder, saved):
            try:
                with os.fdopen(
                    os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666, dir_fd=root.descriptor), "wb"
                ) as written:
                    digest = hashlib.sha256()
                    for piece in contents.read(file.offset, file.size):
                        digest.update(piece)
                        written.write(piece)
                if digest.hexdigest() != file.sha256:
                    raise _NotSaved(_DAMAGED)
                # This replaces a link of that name, and does not write through it.
                os.replace(draft, name, src_dir_fd=root.descriptor, dst_dir_fd=folder.descriptor)
            finally:
                with suppress(FileNotFoundError):
                    os.unlink(draft, dir_fd=root.descriptor)
        found = os.stat(name, dir_fd=folder.descriptor, follow_symlinks=False)
        saved.add((found.st_dev, found.st_ino))


def _is_there_already(file: JobFile, name: str, folder: TargetFolder, saved: set[tuple[int, int]]) -> bool:
    try:
        found = os.stat(name, dir_fd=folder.descriptor, follow_symlinks=False)
    except FileNotFoundError:
        return False
    if (found.st_dev, found.st_ino) in saved and found.st_nlink == 1:
        raise _NotSaved("This file system takes its name for another file's, as one that ignores case does.")
    if not stat.S_ISREG(found.st_mode) or found.st_size != file.size:
        return False
    with os.fdopen(os.open(name, READ_WITHOUT_FOLLOWING, dir_fd=folder.descriptor), "rb") as there:
        return sha256_of(there) == file.sha256


class _Contents:
    """The job's files end to end. Files that follow each other come in one call, which resumes after a break."""

    def __init__(self, connection: Connection, job_id: str) -> None:
        self._connection = connection
        self._request = api.ReadJobFilesRequest(job_id=job_id)
        self._stream: Stream | None = None
        self._messages: Iterator[api.ReadJobFilesResponse] = iter(())
        self._unread = memoryview(b"")

    def read(self, offset: int, size: int) -> Iterator[memoryview]:
        if size and (self._stream is None or offset != self._request.offset - len(self._unread)):
            self.close()
            self._request.offset, self._unread = offset, memoryview(b"")
            retry_for = max(self._connection.retry_for, _RETRY_FOR)
            self._stream = Stream(self._connection, self._request, retry_for=retry_for)
            self._messages = iter(self._stream)
        while size:
            if not self._unread:
                if (message := next(self._messages, None)) is None:
                    return
                self._unread = memoryview(message.content)
                self._request.offset += len(self._unread)
            piece, self._unread = self._unread[:size], self._unread[size:]
            size -= len(piece)
            yield piece

    def close(self) -> None:
        if self._stream:
            self._stream.close()
