"""Deletes old evidence, files and bundles. A job's own row stays for good: it keeps its request from running again."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from datetime import timedelta
from uuid import UUID

from bedkeeper.api.dispatch.v1.dispatch_service_pb2 import PruneJobsResponse
from bedkeeper.api.identity.v1.identity_service_pb2 import User
from bedkeeper.api.inventory.v1.document_service_pb2 import GetDocumentRequest, ListDocumentsRequest
from bedkeeper.contract.ids import as_id
from bedkeeper.contract.limits import REQUEST_IDS_LAST
from bedkeeper.errors import InvalidArgument, InvalidDocument
from bedkeeper_common.callers import Caller, Service
from bedkeeper_common.cleaning import run_chore
from bedkeeper_definitions import files
from bedkeeper_definitions.files import parse_definition
from bedkeeper_dispatch.dependencies import Dependencies
from bedkeeper_dispatch.files.folder import JobFolder, job_ids_unchanged_since

# Few, since one reply or bundle may have tens of megabytes.
_JOBS_PER_STEP, _BUNDLES_PER_STEP = 20, 10
# Deletes all of a job's replies or none of them.
_DELETE_EVIDENCE = """
    DELETE FROM dispatch.evidence WHERE job_id = ANY (ARRAY(
        SELECT e.job_id FROM dispatch.evidence e JOIN dispatch.jobs j USING (job_id)
        WHERE e.job_id > $2 AND NOT j.is_open AND j.job_id <> ALL ($3::uuid[])
        GROUP BY e.job_id HAVING max(e.stored_at) < now() - $1::interval ORDER BY e.job_id LIMIT $4
    ))
    RETURNING job_id
"""
_DELETE_BUNDLES = """
    DELETE FROM dispatch.bundles WHERE digest = ANY (ARRAY(
        SELECT digest FROM dispatch.bundles b
        WHERE digest > $2 AND stored_at < now() - $1::interval AND NOT EXISTS (
            SELECT FROM dispatch.jobs j WHERE j.is_open AND (
                j.bundle_digest = b.digest OR position(b.digest::bytea IN j.record) > 0  -- The run after an upgrade.
            )
        )
        ORDER BY digest LIMIT $3 FOR UPDATE SKIP LOCKED
    ))
    RETURNING digest
"""


class JobCleaner:
    def __init__(self, deps: Dependencies, retention_period: timedelta) -> None:
        self._deps = deps
        self._retention_period = retention_period

    async def clean(self) -> AsyncIterator[int]:
        for chore in (self.delete_evidence, self.delete_bundles, self.delete_files):
            async for deleted in chore():
                yield deleted

    async def delete_evidence(self) -> AsyncIterator[int]:
        keeping = await _certifying_jobs(self._deps, Caller(User(), Service.DISPATCH))
        async for deleted in self._steps(_DELETE_EVIDENCE, UUID(int=0), keeping, _JOBS_PER_STEP):
            yield deleted

    def delete_bundles(self) -> AsyncIterator[int]:
        return self._steps(_DELETE_BUNDLES, "", _BUNDLES_PER_STEP)

    async def delete_files(self) -> AsyncIterator[int]:
        root, copies = self._deps.store.files_folder, self._deps.store.copies
        if root is None:
            return
        while job_id := await copies.expired(self._retention_period):
            # The folder first, so that a crash between the two leaves the job for the next pass.
            await asyncio.to_thread(JobFolder(root, job_id).remove)
            await copies.mark_pruned(job_id)
            yield 1
        # A restored database has forgotten the jobs that came after its backup.
        cutoff = time.time() - self._retention_period.total_seconds()
        for group in await asyncio.to_thread(list, root.glob("[0-9a-f][0-9a-f]")):
            for job_id in await copies.unknown_among(await asyncio.to_thread(job_ids_unchanged_since, group, cutoff)):
                await asyncio.to_thread(JobFolder(root, job_id).remove)
                yield 1

    async def _steps(self, statement: str, after: UUID | str, *arguments: object) -> AsyncIterator[int]:
        while True:
            async with self._deps.store.database.writing() as connection:
                rows = await connection.fetch(statement, self._retention_period, after, *arguments)
            if not rows:
                return
            after = max(row[0] for row in rows)
            yield len(rows)


async def prune(deps: Dependencies, age: timedelta) -> PruneJobsResponse:
    if age < REQUEST_IDS_LAST:
        raise InvalidArgument(
            f"Keep at least {REQUEST_IDS_LAST.days} days, so that a job's owner can still see why it ended."
        )
    cleaner = JobCleaner(deps, age)
    return PruneJobsResponse(
        replies_deleted=await run_chore(cleaner.delete_evidence),
        bundles_deleted=await run_chore(cleaner.delete_bundles),
        job_folders_deleted=await run_chore(cleaner.delete_files),
    )


async def _certifying_jobs(deps: Dependencies, caller: Caller) -> list[str]:
    """A premise holds only while its evidence is there."""
    cited: list[str] = []
    listing = ListDocumentsRequest()
    while True:
        page = await deps.inventory.read(deps.document_api.ListDocuments, listing, caller)
        for version in (each for each in page.versions if each.size <= files.MAX_BYTES):
            request = GetDocumentRequest(reference=version.name)
            content = (await deps.inventory.read(deps.document_api.GetDocument, request, caller)).content
            with suppress(InvalidDocument):
                premises = parse_definition(content).premises.values() if files.looks_like_definition(content) else ()
                cited += filter(None, (as_id(certificate.evidence) for certificate in premises))
        if not page.next_page_token:
            return cited
        listing.page_token = page.next_page_token
