"""A job's files and its whole output. Whoever submits a job writes them, so none may act as the board."""

import hmac
from collections.abc import Iterator
from datetime import timedelta
from pathlib import PurePosixPath

from starlette.responses import RedirectResponse, Response

from bedkeeper import Client
from bedkeeper.api.dispatch.v1.dispatch_service_pb2 import FILES_STATE_READY, JobFile
from bedkeeper.contract.limits import MAX_PAGE_SIZE
from bedkeeper.errors import NotFound
from bedkeeper_web.auth import csrf_token_of
from bedkeeper_web.downloads import Download, attachment
from bedkeeper_web.output_text import LONGEST_SHOWN
from bedkeeper_web.rendering import link, page
from bedkeeper_web.user_request import UserRequest

_HTML = "text/html; charset=utf-8"
_DOCUMENTS = {".html": _HTML, ".htm": _HTML, ".svg": "image/svg+xml"}
_PICTURES = {
    ".png": "image/png",
    ".jpg": "image/jpeg",
    ".jpeg": "image/jpeg",
    ".gif": "image/gif",
    ".webp": "image/webp",
}
_LARGEST_DRAWN = 64 * 10**6
# A download that waits for the hub takes one of the threads that draw the pages.
_RETRY_FOR = timedelta(seconds=3)
# The file gets an origin of its own, so it has none of the board's cookies. It may draw itself, and ask for nothing.
_SANDBOX = (
    "sandbox allow-scripts; default-src 'none'; script-src 'unsafe-inline' 'unsafe-eval' data: blob:; "
    "style-src 'unsafe-inline' data:; img-src data: blob:; font-src data:; media-src data: blob:; "
    "form-action 'none'; base-uri 'none'; frame-ancestors 'self'"
)


def view(user_request: UserRequest) -> Response:
    file, query = _file(user_request), _query(user_request)
    suffix, text, kind = _suffix(file), "", "text"
    if suffix in _DOCUMENTS | _PICTURES:
        kind = "too large" if file.size > _LARGEST_DRAWN else "document" if suffix in _DOCUMENTS else "picture"
    else:
        start = next(user_request.lab.jobs.read_file(user_request["job"], file))[:LONGEST_SHOWN]
        kind, text = ("binary", "") if b"\0" in start else ("text", start.decode(errors="replace"))
    shown = {
        "job_id": user_request["job"],
        "file": file,
        "kind": kind,
        "text": text,
        "is_cut": file.size > LONGEST_SHOWN,
        "download": link("/download", **query),
        "content": link("/file-content", **query, key=_key(user_request, file)),
    }
    return page("file", user_request, shown)


def content(user_request: UserRequest) -> Response:
    """For the frame or the picture on the file's page."""
    file = _file(user_request)
    media_type = (_DOCUMENTS | _PICTURES).get(_suffix(file))
    # Opened by itself from someone's link, a file could pose as the sign-in page, at the board's own address.
    if not (media_type and hmac.compare_digest(user_request["key"].encode(), _key(user_request, file).encode())):
        return RedirectResponse(link("/file", **_query(user_request)), 303)
    return _sent(user_request, file, {"Content-Type": media_type, "Content-Security-Policy": _SANDBOX})


def download(user_request: UserRequest) -> Response:
    file = _file(user_request)
    return _sent(user_request, file, attachment(file.path))


def output(user_request: UserRequest) -> Response:
    job_id = user_request["job"]
    listing = user_request.lab.jobs.page_of_files(job_id, 1)
    if not listing.HasField("output_size"):
        raise NotFound(listing.problem or listing.output_problem or "The hub does not have the whole output now.")

    def read(lab: Client) -> Iterator[bytes]:
        return lab.jobs.output(job_id, retry_for=_RETRY_FOR) if listing.output_size else iter(())

    name = f"{job_id[:8]}-output{'-incomplete' * bool(listing.output_problem)}.txt"
    return Download(user_request, read, listing.output_size, f"output-{listing.output_size}", attachment(name))


def _sent(user_request: UserRequest, file: JobFile, headers: dict[str, str]) -> Response:
    return Download(
        user_request, lambda lab: lab.jobs.read_file(user_request["job"], file), file.size, file.sha256, headers
    )


def _file(user_request: UserRequest) -> JobFile:
    """By `path`. A `digest` tells apart names that read the same because one is not UTF-8."""
    path, token = user_request.fields.get("path", ""), ""
    while True:
        listing = user_request.lab.jobs.page_of_files(user_request["job"], MAX_PAGE_SIZE, token, containing=path)
        if listing.state != FILES_STATE_READY:
            raise NotFound(listing.problem or "The job's files are not copied yet.")
        for file in listing.files:
            if file.path == path and file.sha256.startswith(user_request["digest"]):
                if file.problem:
                    raise NotFound(f"The file was not copied. {file.problem}")
                return file
        if not (token := listing.next_page_token):
            raise NotFound("The job has no such file.")


def _query(user_request: UserRequest) -> dict[str, str]:
    return {name: value for name, value in user_request.fields.items() if name in ("job", "path", "digest")}


def _suffix(file: JobFile) -> str:
    return PurePosixPath(file.path).suffix.lower()


def _key(user_request: UserRequest, file: JobFile) -> str:
    """Only the board can make it, for this user and this file. The file can read it, so it must not be the seal."""
    return hmac.new(csrf_token_of(user_request.credentials).encode(), file.sha256.encode(), "sha256").hexdigest()
