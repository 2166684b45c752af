"""Streams a task's output and its files as plain HTTP bodies, which an MCP answer is too small for."""

import asyncio
import os
import pwd
import time
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Literal

from pydantic import Field, ValidationError
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse

from bedkeeper.contract.job_files import CHUNK_BYTES, COMPLETE_HEADER
from bedkeeper_gateway.config import problems_in
from bedkeeper_gateway.server.arguments import OfTask
from bedkeeper_gateway.server.auth import Caller
from bedkeeper_gateway.server.masking import Mask
from bedkeeper_gateway.server.refusals import Refusal, Stage
from bedkeeper_gateway.state_directory import TaskFiles
from bedkeeper_gateway.tasks.out_folder import OutFolder
from bedkeeper_gateway.tasks.spec_and_status import RunState, Status, TaskSpec

# Short, so that an open answer never holds up the gateway's shutdown.
_FOLLOW_FOR_S, _POLL_INTERVAL_S = 1, 0.2


class _Download(OfTask):
    part: Literal["output", "index", "contents"]
    offset: int = Field(default=0, ge=0, lt=2**62)


class Downloads:
    def __init__(self, own_task: Callable[[Caller, OfTask], TaskFiles], mask: Callable[[], Mask]) -> None:
        self._own_task = own_task
        self._mask = mask

    def answer(self, caller: Caller, request: Request) -> Response:
        """Blocks. It needs no lease, and does not use the bed."""
        try:
            asked = _Download.model_validate(dict(request.query_params))
            return self._answer(self._own_task(caller, asked), asked, removes=request.method == "DELETE")
        except ValidationError as error:
            refusal = Refusal(Stage.ADMISSION, f"Check the query. {problems_in(error)}."[:1000])
        except Refusal as error:
            refusal = error
        return JSONResponse(refusal.answer, 422)

    def _answer(self, files: TaskFiles, asked: _Download, *, removes: bool) -> Response:
        has_ended = Status.of(files).state != RunState.RUNNING
        if asked.part == "output" and not removes:
            if has_ended and files.output.stat().st_size < asked.offset:
                raise Refusal(Stage.PRECHECK, "The job has truncated its own output.")
            return _streamed(_output(files, self._mask(), asked.offset, has_ended=has_ended), is_complete=has_ended)
        if not has_ended:
            return _streamed(iter(()), is_complete=False)
        user = TaskSpec.of(files).user
        folder = OutFolder(files, pwd.getpwnam(user).pw_uid if user else os.getuid())
        if asked.part == "index" and not removes:
            return _streamed(folder.index())
        if not files.file_index.exists():
            raise Refusal(Stage.PRECHECK, "Download the index first.")
        if removes:
            folder.remove_indexed()
            return _streamed(iter(()))
        if files.files_removed.exists():
            raise Refusal(Stage.PRECHECK, "The lab host has deleted the files, since they were copied once already.")
        return _streamed(folder.contents(asked.offset))


async def _output(files: TaskFiles, mask: Mask, offset: int, *, has_ended: bool) -> AsyncIterator[bytes]:
    """It waits in no thread, since an agent's running jobs would then take them all."""
    deadline = time.monotonic() + _FOLLOW_FOR_S
    while has_ended or time.monotonic() < deadline:
        if chunk := await run_in_threadpool(mask.read, files.output, offset, CHUNK_BYTES, may_grow=not has_ended):
            offset += len(chunk)
            yield chunk
        elif has_ended or files.ending.exists():
            return
        else:
            await asyncio.sleep(_POLL_INTERVAL_S)


def _streamed(body: Iterator[bytes] | AsyncIterator[bytes], *, is_complete: bool = True) -> Response:
    headers = {COMPLETE_HEADER: str(is_complete).lower(), "Cache-Control": "no-store"}
    return StreamingResponse(body, headers=headers, media_type="application/octet-stream")
