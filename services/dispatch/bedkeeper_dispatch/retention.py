"""Deletes old evidence and bundles. A job's own row stays for good: it is what keeps its request from running again."""

from contextlib import suppress
from datetime import timedelta

from bedkeeper.api.dispatch.v1.dispatch_service_pb2 import PruneJobsResponse
from bedkeeper.api.inventory.v1.document_service_pb2 import GetDocumentRequest, ListDocumentsRequest
from bedkeeper.contract.ids import as_id
from bedkeeper.errors import InvalidArgument, InvalidDocument
from bedkeeper_common.callers import Caller
from bedkeeper_definitions import files
from bedkeeper_dispatch.claimed_job import parse_definition
from bedkeeper_dispatch.dependencies import Dependencies

_MIN_RETENTION = timedelta(days=7)


async def prune(deps: Dependencies, age: timedelta, caller: Caller) -> PruneJobsResponse:
    if age < _MIN_RETENTION:
        raise InvalidArgument(
            f"Keep at least {_MIN_RETENTION.days} days, so that a job's owner can still see why it ended."
        )
    replies, bundles = await deps.store.prune(age, await _certifying_jobs(deps, caller))
    return PruneJobsResponse(replies_deleted=replies, bundles_deleted=bundles)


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
