"""Passes on one download from a gateway, a chunk at a time."""

import json
from collections.abc import AsyncGenerator
from contextlib import suppress

import httpx2

from bedkeeper.api.adapter.v1.adapter_service_pb2 import DownloadRequest, DownloadResponse
from bedkeeper.contract.job_files import CHUNK_BYTES, COMPLETE_HEADER
from bedkeeper_gateway_adapter.secrets import NotSent
from bedkeeper_gateway_adapter.session import describe_status

_TIMEOUT = httpx2.Timeout(60, connect=5)
_REFUSED = 422
# What an MCP endpoint that knows no downloads answers.
_UNSUPPORTED = (405, 406)


async def download(
    http: httpx2.AsyncClient, url: str, request: DownloadRequest
) -> AsyncGenerator[DownloadResponse, None]:
    target = httpx2.URL(url).copy_merge_params(
        {"task_id": request.task_id, "part": request.part, "offset": request.offset}
    )
    method, headers = "DELETE" if request.removes else "GET", {"Accept": "application/octet-stream"}
    try:
        async with http.stream(method, target, headers=headers, timeout=_TIMEOUT) as response:
            if not response.is_success or COMPLETE_HEADER not in response.headers:
                yield DownloadResponse(refusal=await _refusal_in(response))
                return
            # The output is passed on as it comes.
            async for chunk in response.aiter_raw(None if request.part == "output" else CHUNK_BYTES):
                yield DownloadResponse(content=chunk)
            yield DownloadResponse(is_complete=response.headers[COMPLETE_HEADER] == "true")
    except httpx2.HTTPError as error:
        raise NotSent(f"The connection to the gateway failed ({type(error).__name__}).") from error


async def _refusal_in(response: httpx2.Response) -> str:
    if response.is_success or response.status_code in _UNSUPPORTED:
        return "The gateway offers no downloads. An admin upgrades it, for the jobs that follow."
    if response.status_code == _REFUSED:
        with suppress(ValueError, LookupError, TypeError, RecursionError):
            said = json.loads(await anext(response.aiter_raw(CHUNK_BYTES), b""))["error"]
            return f"The gateway says: {said}".encode(errors="replace").decode()
    raise NotSent(f"The gateway gave no download: {describe_status(response)}.")
