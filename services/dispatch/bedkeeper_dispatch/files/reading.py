"""Serves a job's output and files, or says why there are none. The caller's right to the job is checked before."""

import asyncio
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from datetime import timedelta
from functools import partial

from bedkeeper.api.dispatch.v1 import dispatch_service_pb2 as rpc
from bedkeeper.api.dispatch.v1 import job_pb2 as api
from bedkeeper.api.dispatch.v1.record_pb2 import Record
from bedkeeper.contract.job_files import CHUNK_BYTES
from bedkeeper.contract.job_retries import NEVER_RAN
from bedkeeper.errors import NotFound
from bedkeeper_common.file_index import Entry
from bedkeeper_common.paging import page_of
from bedkeeper_common.telemetry import untraced
from bedkeeper_definitions.files import parse_definition
from bedkeeper_dispatch.dependencies import Dependencies
from bedkeeper_dispatch.files.folder import JobFolder, read_at
from bedkeeper_dispatch.files.store import Copy, State
from bedkeeper_dispatch.rules.lifecycle import needs_worker

_POLL_INTERVAL = timedelta(milliseconds=250)
_CASE_LOG = re.compile(rb"logs/[0-9a-f]{32}\.log")
_NO_FOLDER = "This hub keeps no files and no whole output. An admin sets BEDKEEPER_JOB_FILES for dispatch."
_PRUNED = "The job's files and output have been pruned."
_MISSING = (
    "The job's files and output are missing from the hub's folder. An admin checks that all replicas of dispatch share "
    "BEDKEEPER_JOB_FILES, and that it was restored with the database."
)


class JobFiles:
    def __init__(self, deps: Dependencies) -> None:
        self._root = deps.store.files_folder
        self._copies = deps.store.copies

    async def listed(self, record: Record, request: rpc.ListJobFilesRequest) -> rpc.ListJobFilesResponse:
        scope = f"files of {record.job.job_id} {request.without_case_logs} {request.path_contains}"
        page = page_of(request.page_size, request.page_token, scope)
        listing = rpc.ListJobFilesResponse(state=rpc.FILES_STATE_PENDING)
        try:
            if (copy := await self._copy_of(record)) is None:
                return listing if needs_worker(record.job) else rpc.ListJobFilesResponse(state=rpc.FILES_STATE_READY)
            if copy.state != State.OUTPUT:
                listing.output_problem = copy.output_problem
                with suppress(FileNotFoundError):
                    listing.output_size = (await asyncio.to_thread(self._folder(copy).output.stat)).st_size
            if copy.state in (State.OUTPUT, State.FILES):
                listing.problem = copy.problem
                return listing
            if copy.state == State.FAILED:
                raise NotFound(f"The job's files were not copied. {copy.problem}")
            entries, rest = await asyncio.to_thread(
                self._folder(copy).listed, int(page.cursor or 0), page.size, partial(_is_wanted, request)
            )
        except (NotFound, FileNotFoundError) as error:
            listing.state = rpc.FILES_STATE_UNAVAILABLE
            listing.problem = error.message if isinstance(error, NotFound) else _MISSING
            return listing
        listing.state, listing.next_page_token = rpc.FILES_STATE_READY, page.token(str(rest)) if rest else ""
        listing.files.extend(map(_file, entries))
        return listing

    async def contents(self, record: Record, offset: int, length: int) -> AsyncIterator[bytes]:
        if (copy := await self._copy_of(record)) is None or copy.state not in (State.CLEANING, State.STORED):
            raise NotFound("The job's files have not been copied. List them to see why.")
        path, end = self._folder(copy).contents, offset + (length or 2**63)
        try:
            while chunk := await asyncio.to_thread(read_at, path, offset, min(end - offset, CHUNK_BYTES)):
                offset += len(chunk)
                yield chunk
        except FileNotFoundError as error:
            raise NotFound(_MISSING) from error

    async def output(
        self, read_job: Callable[[], Awaitable[Record]], offset: int
    ) -> AsyncIterator[rpc.ReadJobOutputResponse]:
        record = await read_job()
        while True:
            # The state first: once it is past OUTPUT, the file has all that it ever will.
            with untraced():
                copy = await self._copy_of(record)
                if copy is None and needs_worker(record.job):
                    await asyncio.sleep(_POLL_INTERVAL.total_seconds())
                    record = await read_job()
                    continue
            if copy is None:
                return
            try:
                while chunk := await asyncio.to_thread(read_at, self._folder(copy).output, offset):
                    offset += len(chunk)
                    yield rpc.ReadJobOutputResponse(content=chunk)
            except FileNotFoundError as error:
                if copy.state != State.OUTPUT and not copy.output_problem:
                    raise NotFound(_MISSING) from error
            if copy.state == State.OUTPUT and not copy.problem:
                await asyncio.sleep(_POLL_INTERVAL.total_seconds())
                continue
            problem = f"{copy.problem} The hub goes on trying." if copy.state == State.OUTPUT else copy.output_problem
            if problem:
                yield rpc.ReadJobOutputResponse(problem=problem)
            return

    async def _copy_of(self, record: Record) -> Copy | None:
        """None if no runner has started. Raises NotFound if there is nothing to be had, and never will be."""
        job = record.job
        if self._root is None:
            raise NotFound(_NO_FOLDER)
        if job.order.kind == api.JOB_KIND_RUN and job.state in (api.JOB_STATE_WAITING, api.JOB_STATE_PREPARING):
            return None  # Or a retry would show its earlier attempt's.
        if (copy := await self._copies.find(job.job_id)) and copy.attempt >= len(job.attempts):
            if copy.state == State.PRUNED:
                raise NotFound(_PRUNED)
            return copy
        if job.order.kind != api.JOB_KIND_RUN:
            raise NotFound("Only a job that runs a bundle has files and a whole output.")
        if job.attempts and job.attempts[-1].task_id:
            if parse_definition(record.definition).downloads:
                raise NotFound("The job ran while dispatch had no BEDKEEPER_JOB_FILES, so its files were not copied.")
            raise NotFound(
                f"The definition doc:{job.executor} that the job ran with has no downloads, so its files and its whole "
                "output stay on the lab host. If the gateway is Bedkeeper's own, an admin adds `downloads: true`."
            )
        may_have_run = job.outcome == api.OUTCOME_UNKNOWN or any(each.outcome not in NEVER_RAN for each in job.attempts)
        if may_have_run and (job.frozen or not needs_worker(job)):
            raise NotFound("Nobody knows whether a runner started, so there is no task whose files could be copied.")
        return None

    def _folder(self, copy: Copy) -> JobFolder:
        assert self._root is not None
        return JobFolder(self._root, copy.job_id, copy.attempt)


def _is_wanted(request: rpc.ListJobFilesRequest, entry: Entry) -> bool:
    if request.without_case_logs and _CASE_LOG.fullmatch(entry.raw_path):
        return False
    return request.path_contains.casefold() in _path(entry).casefold()


def _path(entry: Entry) -> str:
    return entry.raw_path.decode(errors="backslashreplace")


def _file(entry: Entry) -> rpc.JobFile:
    path = _path(entry)
    raw_path = b"" if path.encode() == entry.raw_path else entry.raw_path
    return rpc.JobFile(
        path=path, raw_path=raw_path, size=entry.size, sha256=entry.sha256, offset=entry.offset, problem=entry.problem
    )
