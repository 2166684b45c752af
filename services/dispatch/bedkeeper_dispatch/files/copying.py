"""Copies a job's output while it runs, and its files once it has ended.

This goes on beside the job's own worker and needs no lease, so it delays neither the verdict nor the bed's next holder.
Each step goes on from what is on disk, so any replica can take it over.
"""

import asyncio
import contextvars
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, suppress
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from uuid import UUID

from bedkeeper.api.adapter.v1.adapter_service_pb2 import DownloadRequest, DownloadResponse
from bedkeeper.api.dispatch.v1.record_pb2 import Record
from bedkeeper.contract.job_files import MAX_INDEX_BYTES, MAX_OUTPUT_BYTES
from bedkeeper.errors import BedkeeperError, OutcomeUnknown, Unavailable
from bedkeeper_common import logs, telemetry
from bedkeeper_common.callers import Caller
from bedkeeper_common.fairness import PerUser
from bedkeeper_common.tasks import cancel_and_wait, sleep_unless, to_completion
from bedkeeper_definitions.files import parse_definition
from bedkeeper_dispatch.claimed_job import FailureStreak, Superseded
from bedkeeper_dispatch.dependencies import Dependencies
from bedkeeper_dispatch.files.folder import JobFolder, open_for_writing, size_of, sync, write_at
from bedkeeper_dispatch.files.store import UNFINISHED, Copy, State
from bedkeeper_dispatch.gateway_client import gateway_of
from bedkeeper_dispatch.rules.actors import actor_of
from bedkeeper_dispatch.rules.replies import quote

GIVE_UP_AFTER = timedelta(days=7)
# A longer download is cut, and goes on from where it was.
_LONGEST_DOWNLOAD = timedelta(hours=6)
_MOST_POLLS_BETWEEN_TRIES = 15
_COPIES_PER_USER = 4
_RENEWALS_PER_TTL = 3
# Room for the blank lines that a gateway sends while it makes an index.
_MAX_OFFERED_INDEX_BYTES = MAX_INDEX_BYTES + 2**20


class _Failed(Exception):
    """Another try may work."""


class _Refused(Exception):
    """No other try would."""


class Copier:
    def __init__(self, deps: Dependencies, root: Path) -> None:
        self._deps = deps
        self._root = root
        self._turns = PerUser(_COPIES_PER_USER)
        self._tasks: dict[UUID, asyncio.Task[None]] = {}

    async def run(self) -> None:
        store, ttl = self._deps.store, self._deps.timing.claim_ttl
        try:
            while True:
                store.has_new_copy.clear()
                with suppress(Unavailable, OutcomeUnknown):
                    for copy in await store.copies.claim(list(self._tasks), ttl):
                        self._start(copy)
                await sleep_unless(store.has_new_copy, ttl / _RENEWALS_PER_TTL)
        finally:
            await to_completion(self._stop())

    def _start(self, copy: Copy) -> None:
        claim = copy.claim
        assert claim is not None
        task = self._tasks[claim] = asyncio.create_task(self._process(copy), context=contextvars.Context())
        task.add_done_callback(lambda _: self._tasks.pop(claim))

    async def _process(self, copy: Copy) -> None:
        try:
            # Once this task has ended the claim lapses, and the copy is taken up again.
            with telemetry.untraced(), suppress(Superseded, Unavailable, OutcomeUnknown):
                if stored := await self._deps.store.find(copy.job_id):
                    folder = JobFolder(self._root, copy.job_id, copy.attempt)
                    turn = self._turns(stored.record.job.owner)
                    await _Copying(self._deps, stored.record, copy, folder, turn).run()
        except Exception as error:  # noqa: BLE001 (the boundary)
            logs.fault("copy_failed", error, job_id=copy.job_id)

    async def _stop(self) -> None:
        tasks = dict(self._tasks)
        await cancel_and_wait(*tasks.values())
        with suppress(Unavailable, OutcomeUnknown):
            await self._deps.store.copies.release_claims(list(tasks))


class _Copying:
    def __init__(
        self, deps: Dependencies, record: Record, copy: Copy, folder: JobFolder, turn: asyncio.Semaphore
    ) -> None:
        self._deps, self._copy, self._folder, self._turn = deps, copy, folder, turn
        job, definition = record.job, parse_definition(record.definition)
        self._owner, self._caller = job.owner, Caller(record.user)
        task_id = job.attempts[copy.attempt - 1].task_id
        self._request = DownloadRequest(
            gateway=gateway_of(definition), actor=actor_of(job, definition.actor.per), task_id=task_id
        )
        self._failures = FailureStreak()

    async def run(self) -> None:
        steps = {State.OUTPUT: self._copy_output, State.FILES: self._copy_files, State.CLEANING: self._clean_lab_host}
        while self._copy.state in UNFINISHED:
            try:
                await asyncio.to_thread(self._folder.create)
                await self._move_to(await steps[State(self._copy.state)]())
                self._failures = FailureStreak()
            except _Refused as refusal:
                await self._give_up(str(refusal))
            except OSError as error:
                await self._try_later(f"The hub cannot write to its folder for jobs' files: {error.strerror}.")
            except (_Failed, BedkeeperError) as error:
                await self._try_later(str(error))

    async def _copy_output(self) -> State:
        output = self._folder.output
        try:
            while not await self._download("output", output, MAX_OUTPUT_BYTES):
                if (found := await self._deps.store.copies.find(self._copy.job_id)) is None or (
                    found.claim != self._copy.claim
                ):
                    raise Superseded
        except _Refused as refusal:
            self._copy.output_problem = str(refusal)
        await asyncio.to_thread(sync, output)
        return State.FILES

    async def _copy_files(self) -> State:
        folder = self._folder
        if not await asyncio.to_thread(folder.index.exists):
            await asyncio.to_thread(folder.offered_index.unlink, missing_ok=True)
            if not await self._download("index", folder.offered_index, _MAX_OFFERED_INDEX_BYTES):
                # The output was given up on, and the runner has not ended.
                await asyncio.sleep(self._deps.timing.poll_interval.total_seconds())
                return State.FILES
            async with self._turn:
                await self._copy_contents()
        await asyncio.to_thread(folder.offered_index.unlink, missing_ok=True)
        # The lab host keeps the only good copy of a damaged file.
        return State.STORED if await asyncio.to_thread(folder.has_damage) else State.CLEANING

    async def _copy_contents(self) -> None:
        folder = self._folder
        try:
            size = await asyncio.to_thread(folder.offered_bytes)
        except ValueError as error:
            raise _Failed(f"The gateway's index of the files cannot be read: {quote(str(error))}.") from error
        await self._download("contents", folder.contents, size)
        await _in_steps(folder.check(accepts_damage=False))
        if not await asyncio.to_thread(folder.index.exists):
            # A crash may have left damage in what was on disk, so all is copied afresh, once.
            await asyncio.to_thread(folder.contents.unlink)
            await self._download("contents", folder.contents, size)
            await _in_steps(folder.check(accepts_damage=True))

    async def _clean_lab_host(self) -> State:
        async with aclosing(self._answers(DownloadRequest(part="contents", removes=True))) as answers:
            await anext(answers)
        return State.STORED

    async def _download(self, part: str, into: Path, limit: int) -> bool:
        """Adds to what the file has. True if the part is complete."""
        offset, is_complete = await asyncio.to_thread(size_of, into), False
        with await asyncio.to_thread(open_for_writing, into) as file:
            async with aclosing(self._answers(DownloadRequest(part=part, offset=offset))) as answers:
                async for answer in answers:
                    if content := answer.content[: max(limit - offset, 0)]:
                        await to_completion(asyncio.to_thread(write_at, file, offset, content))
                    if (offset := offset + len(answer.content)) > limit:
                        raise _Refused(f"The {part} is past the limit of {limit:,} bytes. The rest is on the lab host.")
                    if not (is_complete := answer.is_complete):
                        await self._note_progress(part)
        return is_complete

    async def _answers(self, request: DownloadRequest) -> AsyncGenerator[DownloadResponse, None]:
        request.MergeFrom(self._request)
        deps = self._deps
        stream = deps.adapter.follow(deps.adapter_api.Download, request, self._caller, lasting=_LONGEST_DOWNLOAD)
        async with aclosing(stream):
            async for answer in stream:
                if answer.HasField("failure"):
                    raise _Failed(quote(answer.failure))
                if answer.HasField("refusal"):
                    raise _Refused(quote(answer.refusal))
                yield answer

    async def _note_progress(self, part: str) -> None:
        # The index comes again at each try, so it shows nothing.
        if part != "index":
            self._failures = FailureStreak()
            if self._copy.problem:
                await self._move_to(State(self._copy.state))

    async def _try_later(self, problem: str) -> None:
        timing = self._deps.timing
        self._failures.add()
        if self._failures.count == 1:
            logs.warning("copy_held_up", job_id=self._copy.job_id, problem=problem)
        if self._failures.has_lasted(timing.unknown_after) and (
            await self._move_to(State(self._copy.state), problem) > GIVE_UP_AFTER
        ):
            await self._give_up(f"Copying failed for {GIVE_UP_AFTER.days} days. {problem}")
        else:
            polls = min(self._failures.count, _MOST_POLLS_BETWEEN_TRIES)
            await asyncio.sleep((polls * timing.poll_interval).total_seconds())

    async def _give_up(self, problem: str) -> None:
        if self._copy.state == State.CLEANING:  # The gateway's own clean-up removes them later.
            await self._move_to(State.STORED)
            return
        if self._copy.state == State.OUTPUT:
            self._copy.output_problem = problem
        await self._move_to(State.FAILED, problem)

    async def _move_to(self, state: State, problem: str = "") -> timedelta:
        """For how long it has had a problem."""
        copy, store = self._copy, self._deps.store
        size = copy.stored_bytes
        with suppress(OSError):
            size = await asyncio.to_thread(self._folder.stored_bytes)
        changed = replace(copy, state=state, problem=problem, stored_bytes=size)
        if (failing_for := await store.copies.save(changed)) is None:
            raise Superseded
        store.storage.add(self._owner, size - copy.stored_bytes)
        self._copy = changed
        return failing_for


async def _in_steps(work: Iterator[None]) -> None:
    """In a thread, a moment at a time, so that it can be cancelled."""

    def for_a_moment() -> bool:
        deadline = time.monotonic() + 0.2
        return any(time.monotonic() > deadline for _ in work)

    while await to_completion(asyncio.to_thread(for_a_moment)):
        pass
