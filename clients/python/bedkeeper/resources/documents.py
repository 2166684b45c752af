"""`Client.documents`: the manifest and other named documents. For admins."""

from collections.abc import Iterator
from datetime import timedelta

from bedkeeper.api.inventory.v1 import document_service_pb2 as api
from bedkeeper.contract import keys
from bedkeeper.contract.limits import MAX_DOCUMENT_BYTES
from bedkeeper.errors import InvalidDocument, LimitExceeded, Violation
from bedkeeper.resources.leases import Leases
from bedkeeper.transport.connection import Connection

_PUBLISH_TIMEOUT = timedelta(minutes=10)


class Documents:
    def __init__(self, connection: Connection, leases: Leases) -> None:
        self._connection = connection
        self._leases = leases

    def put(
        self, name: str, content: bytes, *, bed: str = "", expect: str = "", dry_run: bool = False, request_id: str = ""
    ) -> api.PublishDocumentResponse:
        """Publish, or with `bed` import a gateway's export. `InvalidDocument.violations` lists every problem."""
        if len(content) > MAX_DOCUMENT_BYTES:
            raise LimitExceeded("The file is over 32 MiB, which is the limit. Make it smaller.")
        request = api.PublishDocumentRequest(
            name=name, content=content, import_bed=bed, expected_digest=expect, dry_run=dry_run, request_id=request_id
        )
        if keys.fold(name).removeprefix("doc:") == "beds":
            states = self._leases.key_states(*keys.DEVICES, keys.ADDRESS)
            request.held_keys.extend(each.key for each in states if each.lease_id or each.pins or each.freezes)
        try:
            return self._connection.call(request, api.PublishDocumentResponse, timeout=_PUBLISH_TIMEOUT)
        except InvalidDocument as error:
            if len(error.violations) < int(error.metadata["problem_count"]):
                check = api.CheckDocumentRequest(name=name, content=content, import_bed=bed)
                problems = self._connection.call(check, api.CheckDocumentResponse, timeout=_PUBLISH_TIMEOUT).problems
                error.violations = tuple(Violation(each.pointer, f"{each.message} {each.fix}") for each in problems)
            raise

    def get(self, reference: str) -> api.GetDocumentResponse:
        """The reference is a name, or "doc:<name>@<digest>"."""
        return self._connection.call(api.GetDocumentRequest(reference=reference), api.GetDocumentResponse)

    def current(self) -> Iterator[api.DocumentVersion]:
        for page in self._connection.pages(api.ListDocumentsRequest(), api.ListDocumentsResponse):
            yield from page.versions

    def history(self, name: str) -> Iterator[api.DocumentVersion]:
        """Newest first."""
        for page in self._connection.pages(
            api.ListDocumentVersionsRequest(name=name), api.ListDocumentVersionsResponse
        ):
            yield from page.versions
