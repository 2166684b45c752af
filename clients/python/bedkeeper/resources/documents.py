"""`Client.documents`: the manifest and other named documents. For admins."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from bedkeeper.api.inventory.v1 import document_service_pb2 as api
from bedkeeper.contract import import_formats, keys
from bedkeeper.contract.limits import MAX_DOCUMENT_BYTES
from bedkeeper.errors import InvalidDocument, LimitExceeded, Violation
from bedkeeper.resources.leases import Leases
from bedkeeper.transport.connection import Connection

_PUBLISH_TIMEOUT = timedelta(minutes=10)


@dataclass(frozen=True)
class Import:
    # With the new version and the `changes`.
    published: api.PublishDocumentResponse
    # The format that each file or sheet was read as.
    formats: dict[str, str]
    # The places, such as "lab.csv, row 7", for each thing that was left out and each warning.
    left_out: dict[str, list[str]]
    warnings: dict[str, list[str]]


def _is_manifest(name: str) -> bool:
    return keys.fold(name).removeprefix("doc:") == "beds"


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
        # The hub would say the same, but by then it would have been sent the file's passwords.
        if _is_manifest(name) and (found := import_formats.format_for_import(content)):
            advice = " ".join(import_formats.advice(found))
            raise InvalidDocument(f"Nothing was published. {advice}", [Violation("", advice)], problem_count="1")
        request = api.PublishDocumentRequest(
            name=name, content=content, import_bed=bed, expected_digest=expect, dry_run=dry_run, request_id=request_id
        )
        return self._publish(request)

    def import_files(
        self,
        paths: Sequence[str | Path],
        *,
        bed: str = "",
        columns: Mapping[str, str] | None = None,
        dry_run: bool = False,
        request_id: str = "",
    ) -> Import:
        """Merge tables, NetBox exports, pyATS testbeds or labgrid files into the manifest, all or nothing.

        `columns` maps our fields to a table's own names, as in {"bed": "Rack"}. The files are read here, and their
        passwords are not sent.
        """
        from bedkeeper.importing.collected import refusal
        from bedkeeper.importing.files import read_files

        collected = read_files([paths] if isinstance(paths, (str, Path)) else paths, bed, columns)
        if len(content := collected.content()) > MAX_DOCUMENT_BYTES:
            raise LimitExceeded("These beds would make a manifest of over 32 MiB, which is the limit. Drop columns.")
        request = api.PublishDocumentRequest(
            name="beds", content=content, merge=True, dry_run=dry_run, request_id=request_id
        )
        try:
            published = self._publish(request)
        except InvalidDocument as error:
            raise refusal(collected.locate(error.violations)) from None
        for each in collected.locate([Violation(w.pointer, f"{w.message} {w.fix}") for w in published.warnings]):
            collected.warnings.setdefault(each.description, []).extend(filter(None, [each.pointer]))
        published.ClearField("warnings")
        return Import(published, collected.formats, collected.left_out, collected.warnings)

    def _publish(self, request: api.PublishDocumentRequest) -> api.PublishDocumentResponse:
        if _is_manifest(request.name):
            states = self._leases.key_states(*keys.DEVICES, keys.ADDRESS)
            request.held_keys.extend(each.key for each in states if each.lease_id or each.pins or each.freezes)
        try:
            return self._connection.call(request, api.PublishDocumentResponse, timeout=_PUBLISH_TIMEOUT)
        except InvalidDocument as error:
            if len(error.violations) < int(error.metadata["problem_count"]):
                check = api.CheckDocumentRequest(
                    name=request.name, content=request.content, import_bed=request.import_bed, merge=request.merge
                )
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
