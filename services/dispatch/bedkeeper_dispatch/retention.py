"""Deletes old evidence and bundles. A job's own row stays for good: it is what keeps its request from running again."""

from contextlib import suppress
from datetime import timedelta

from bedkeeper.api.dispatch.v1.dispatch_service_pb2 import PruneJobsResponse
from bedkeeper.api.inventory.v1.document_service_pb2 import GetDocumentRequest, ListDocumentsRequest
from bedkeeper.contract.ids import as_id
from bedkeeper.errors import InvalidArgument, InvalidDocument
from bedkeeper_common.callers import Caller
from bedkeeper_definitions import files
from bedkeeper_dispatch.claimed_job import definition_in
from bedkeeper_dispatch.dependencies import Collaborators

_SHORTEST = timedelta(days=7)


async def prune(others: Collaborators, age: timedelta, caller: Caller) -> PruneJobsResponse:
    if age < _SHORTEST:
        raise InvalidArgument(f"Keep at least {_SHORTEST.days} days, so that a job's owner can still see why it ended.")
    replies, bundles = await others.store.prune(age, await _certifying_jobs(others, caller))
    return PruneJobsResponse(replies_deleted=replies, bundles_deleted=bundles)


async def _certifying_jobs(others: Collaborators, caller: Caller) -> list[str]:
    """A premise holds only while its evidence is there."""
    cited: list[str] = []
    listing = ListDocumentsRequest()
    while True:
        page = await others.inventory.read(others.document_api.ListDocuments, listing, caller)
        for version in (each for each in page.versions if each.size <= files.MAX_BYTES):
            request = GetDocumentRequest(reference=version.name)
            content = (await others.inventory.read(others.document_api.GetDocument, request, caller)).content
            with suppress(InvalidDocument):
                premises = definition_in(content).premises.values() if files.looks_like_definition(content) else ()
                cited += filter(None, (as_id(certificate.evidence) for certificate in premises))
        if not page.next_page_token:
            return cited
        listing.page_token = page.next_page_token
