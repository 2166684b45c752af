"""DocumentService."""

from bedkeeper.api.inventory.v1 import document_service_pb2 as api
from bedkeeper.errors import NotFound
from bedkeeper_common.callers import Caller, Load, Service, Users, allow, not_available
from bedkeeper_common.database import Database
from bedkeeper_common.paging import page_of
from bedkeeper_inventory import store
from bedkeeper_inventory.document_names import document_name, split_reference
from bedkeeper_inventory.publishing import Publisher


class DocumentServicer:
    def __init__(self, database: Database, publisher: Publisher) -> None:
        self._database = database
        self._publisher = publisher

    @allow(Users.ADMINS, services=(Service.DISPATCH,))
    async def PublishDocument(self, request: api.PublishDocumentRequest, caller: Caller) -> api.PublishDocumentResponse:
        if not caller.is_admin:
            raise not_available()
        return await self._publisher.publish(request, caller)

    @allow(Users.ADMINS, load=Load.EXPENSIVE)
    async def CheckDocument(self, request: api.CheckDocumentRequest, _: Caller) -> api.CheckDocumentResponse:
        report = await self._publisher.check(request)
        return api.CheckDocumentResponse(problems=report.problems, warnings=report.warnings)

    @allow(Users.ADMINS, services=(Service.DISPATCH,), load=Load.EXPENSIVE)
    async def GetDocument(self, request: api.GetDocumentRequest, _: Caller) -> api.GetDocumentResponse:
        name, digest = split_reference(request.reference)
        async with self._database.reading() as connection:
            version = await store.find(connection, name, digest)
            if version is None:
                raise _not_found(f"{name}@{digest}" if digest else name)
            return api.GetDocumentResponse(
                version=version, content=await store.content(connection, version.digest) or b""
            )

    @allow(Users.ADMINS, services=(Service.DISPATCH,), empty_if_denied=True)
    async def ListDocuments(self, request: api.ListDocumentsRequest, _: Caller) -> api.ListDocumentsResponse:
        page = page_of(request.page_size, request.page_token, "documents")
        async with self._database.reading() as connection:
            found = await store.current_versions(connection, page.cursor, page.size + 1)
        versions, token = page.cut(found, lambda version: version.name)
        return api.ListDocumentsResponse(versions=versions, next_page_token=token)

    @allow(Users.ADMINS, empty_if_denied=True)
    async def ListDocumentVersions(
        self, request: api.ListDocumentVersionsRequest, _: Caller
    ) -> api.ListDocumentVersionsResponse:
        name = document_name(request.name)
        page = page_of(request.page_size, request.page_token, f"versions of {name}")
        async with self._database.reading() as connection:
            found = await store.history(connection, name, int(page.cursor or 0), page.size + 1)
        if not found:
            raise _not_found(name)
        rows, token = page.cut(found, lambda row: row[0])
        return api.ListDocumentVersionsResponse(versions=[version for _, version in rows], next_page_token=token)


def _not_found(reference: str) -> NotFound:
    return NotFound(f"There is no doc:{reference}. `bedkeeper doc list` shows the documents.")
