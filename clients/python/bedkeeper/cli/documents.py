"""`doc ...`."""

import base64
import sys
from collections.abc import Iterable
from typing import Annotated, Optional

import typer

from bedkeeper.api.inventory.v1.document_service_pb2 import DocumentVersion, PublishDocumentResponse
from bedkeeper.cli.options import Json, RequestId, connected, group, refuse_empty
from bedkeeper.cli.output import print_json, say, table, warn, when
from bedkeeper.contract.json_form import json_form
from bedkeeper.contract.limits import MAX_DOCUMENT_BYTES

app = group("Publish the manifest and other documents. For admins.")

Name = Annotated[str, typer.Argument(metavar="NAME")]


@app.command()
def put(
    name: Name,
    file: Annotated[typer.FileBinaryRead, typer.Argument(metavar="FILE", help="- reads standard input.")],
    bed: Annotated[
        Optional[str], typer.Option("--bed", metavar="BED", help="Import a gateway's export as this bed.")
    ] = None,
    expect: Annotated[str, typer.Option(metavar="DIGEST", help="Only replace this version.", show_default=False)] = "",
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check the file, and publish nothing.")] = False,
    request_id: RequestId = "",
    as_json: Json = False,
) -> None:
    """Publish a file under a name."""
    refuse_empty(bed, "bed")
    content = file.read(MAX_DOCUMENT_BYTES + 1)
    with connected() as lab:
        answer = lab.documents.put(name, content, bed=bed or "", expect=expect, dry_run=dry_run, request_id=request_id)
    if as_json:
        print_json(json_form(answer.version) | json_form(answer) | {"dry_run": dry_run})
        return
    for change in answer.changes:
        say(change)
    for warning in answer.warnings:
        warn(f"Warning{f' at {warning.pointer}' if warning.pointer else ''}: {warning.message} {warning.fix}")
    say(outcome(answer, dry_run=dry_run))


@app.command()
def get(
    reference: Annotated[str, typer.Argument(metavar="NAME[@DIGEST]")],
    as_json: Json = False,
) -> None:
    """Print a document exactly as it was published."""
    with connected() as lab:
        found = lab.documents.get(reference)
    if as_json:
        text, exact = found.content.decode(errors="replace"), base64.b64encode(found.content).decode()
        print_json(json_form(found.version) | {"content": text, "content_base64": exact})
    else:
        sys.stdout.buffer.write(found.content)
        sys.stdout.buffer.flush()


@app.command()
def history(name: Name, as_json: Json = False) -> None:
    """List a document's versions, newest first."""
    with connected() as lab:
        _show_versions(lab.documents.history(name), as_json=as_json)


@app.command("list")
def list_documents(as_json: Json = False) -> None:
    """List each document's current version."""
    with connected() as lab:
        _show_versions(lab.documents.current(), as_json=as_json)


def _reference(version: DocumentVersion) -> str:
    return f"doc:{version.name}@{version.digest[:12]}"


def outcome(answer: PublishDocumentResponse, *, dry_run: bool) -> str:
    if answer.version.digest == answer.previous_digest:
        return f"Nothing changed: this is already {_reference(answer.version)}."
    return f"{'Dry run: this would publish' if dry_run else 'Published'} {_reference(answer.version)}."


def _show_versions(versions: Iterable[DocumentVersion], *, as_json: bool) -> None:
    if as_json:
        print_json({"versions": list(versions)})
        return
    rows = [(_reference(each), f"{each.size:,}", each.published_by, when(each.published_at)) for each in versions]
    table(("document", "bytes", "by", "published"), rows, if_empty="No documents are listed for you.")
