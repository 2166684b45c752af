"""The tools by name: who may call each, and what happens around every call."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any

from pydantic import ValidationError
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response

from bedkeeper_common import logs
from bedkeeper_gateway.config import Config, problems_in
from bedkeeper_gateway.devices.access import DeviceAccess
from bedkeeper_gateway.journal.database import Database
from bedkeeper_gateway.server import arguments
from bedkeeper_gateway.server.auth import ADMIN, Caller
from bedkeeper_gateway.server.bed_lease import BedLease
from bedkeeper_gateway.server.device_tools import DeviceTools
from bedkeeper_gateway.server.downloads import Downloads
from bedkeeper_gateway.server.masking import Mask
from bedkeeper_gateway.server.refusals import Answer, Refusal, Stage
from bedkeeper_gateway.server.task_tools import TaskTools
from bedkeeper_gateway.state_directory import StateDirectory
from bedkeeper_gateway.tasks import staging, uploads
from bedkeeper_gateway.tasks.launching import Launcher

_LONGEST_NAME = 128


@dataclass(frozen=True)
class Tool:
    purpose: str
    arguments: type[arguments.Arguments]
    run: Callable[[Caller, Any], Awaitable[Answer]]
    is_read_only: bool = False
    is_for_admins: bool = False

    @property
    def schema(self) -> dict[str, Any]:
        return _schema_of(self.arguments)


@cache
def _schema_of(model: type[arguments.Arguments]) -> dict[str, Any]:
    return model.model_json_schema()


class GatewayState:
    """What a gateway keeps when its configuration changes. A process has one for each state directory."""

    def __init__(self, state_dir: StateDirectory, database: Database, lease_ttl: timedelta) -> None:
        self.state_dir = state_dir
        self.database = database
        self.lease = BedLease(database, state_dir, lease_ttl)
        self.launcher = Launcher(state_dir, database, self.lease)
        self.launcher.recover()


class Tools:
    def __init__(self, config: Config, access: DeviceAccess, state: GatewayState) -> None:
        self._database = state.database
        self._access = access
        tasks = TaskTools(state.state_dir, state.database, state.launcher)
        self._tools = _tools(config, access, state, tasks)
        self._downloads = Downloads(tasks.files_of, lambda: Mask(access.secrets()))

    async def download(self, caller: Caller, request: Request) -> Response:
        return await run_in_threadpool(self._downloads.answer, caller, request)

    def available_to(self, caller: Caller) -> dict[str, Tool]:
        return {name: tool for name, tool in self._tools.items() if caller.role == ADMIN or not tool.is_for_admins}

    async def call(self, caller: Caller, name: str, given: dict[str, Any], trace_id: str) -> Answer:
        started, name = time.perf_counter(), name[:_LONGEST_NAME]
        try:
            try:
                answer = {"ok": True} | await self._run(caller, name, given)
            except Refusal as refusal:
                answer = refusal.answer
                await asyncio.to_thread(self._audit, caller, name, given.get("request_id"), refusal)
        except Exception as error:  # noqa: BLE001 (the boundary: a fault is logged here, once)
            logs.fault("call_failed", error, tool=name, trace_id=trace_id)
            # With no stage and no flag, since nothing is known.
            answer = {"ok": False, "error": "The gateway hit a fault. Ask case_request what became of a submit."}
        logs.info(
            "call",
            caller=caller.subject,
            tool=name,
            outcome="ok" if answer["ok"] else answer.get("stage", "fault"),
            duration_ms=round((time.perf_counter() - started) * 1000, 2),
            trace_id=trace_id,
        )
        masked: Answer = await run_in_threadpool(lambda: Mask(self._access.secrets()).apply(answer))
        return masked

    async def _run(self, caller: Caller, name: str, given: dict[str, Any]) -> Answer:
        if (tool := self.available_to(caller).get(name)) is None:
            raise Refusal(Stage.ADMISSION, "There is no such tool for this key. tools/list shows those that there are.")
        try:
            asked = tool.arguments.model_validate(given)
        except ValidationError as error:
            raise Refusal(Stage.ADMISSION, f"Check the arguments. {problems_in(error)}."[:1000]) from error
        return await tool.run(caller, asked)

    def _audit(self, caller: Caller, tool: str, request_id: object, refusal: Refusal) -> None:
        with self._database.transaction() as transaction:
            transaction.audit(
                "refused",
                tool=tool,
                request_id=request_id[:_LONGEST_NAME] if isinstance(request_id, str) else None,
                subject=caller.subject,
                stage=refusal.stage,
                reached_device=refusal.reached_device,
            )


def _threaded(run: Callable[[Caller, Any], Answer]) -> Callable[[Caller, Any], Awaitable[Answer]]:
    """A thread also runs to its end when its caller hangs up.

    Not asyncio's few threads: a submit waits in its thread for an agent's logins, which need one of those.
    """
    return lambda caller, asked: run_in_threadpool(run, caller, asked)


def _tools(config: Config, access: DeviceAccess, state: GatewayState, tasks: TaskTools) -> dict[str, Tool]:
    lease, launcher = state.lease, state.launcher
    devices = DeviceTools(config, access, state.database, lease)

    def submit(caller: Caller, asked: arguments.Submit) -> Answer:
        submission = staging.BundleSubmission(caller.subject, asked, config, access, state.state_dir.uploads)
        return launcher.submit(caller.subject, asked, submission)

    def upload(caller: Caller, asked: arguments.Upload) -> Answer:
        lease.require(caller.subject, asked)
        return uploads.store_bundle_part(state.state_dir, asked)

    def upload_image(caller: Caller, asked: arguments.UploadImage) -> Answer:
        lease.require(caller.subject, asked)
        return uploads.store_image_part(state.state_dir, asked)

    def release(caller: Caller, asked: arguments.Leased) -> Answer:
        with suppress(Refusal):
            lease.require(caller.subject, asked)
            uploads.discard(state.state_dir)
        return lease.release(caller.subject, asked)

    def request(caller: Caller, asked: arguments.OfRequest) -> Answer:
        return tasks.request(caller, asked) | {"installs_packages": config.packages.install}

    def apply_change(caller: Caller, asked: arguments.ApplyChange) -> Answer:
        submission = staging.ChangeSubmission(asked, config, access, state.state_dir.uploads)
        return launcher.submit(caller.subject, asked, submission)

    return {
        "lease_acquire": Tool(
            "Take or renew the gateway's lease.",
            arguments.Arguments,
            _threaded(lambda c, _: lease.acquire(c.subject) | {"bed": config.bed}),
        ),
        "lease_heartbeat": Tool(
            "Renew the lease.", arguments.Leased, _threaded(lambda c, asked: lease.heartbeat(c.subject, asked))
        ),
        "lease_release": Tool(
            "End the lease. A run goes on.",
            arguments.Leased,
            _threaded(release),
        ),
        "lease_status": Tool(
            "Say who holds the lease, and whether the bed is busy.",
            arguments.Arguments,
            _threaded(lambda c, _: lease.status(c.subject)),
            is_read_only=True,
        ),
        "env_prepare": Tool("Check the runner and every device.", arguments.Prepare, devices.prepare),
        "probe_show": Tool("Send one read-only command to a device.", arguments.Probe, devices.probe),
        "bed_topology": Tool("List the bed's devices and services.", arguments.Topology, devices.topology),
        "bundle_upload": Tool("Store a part of a bundle, ahead of its submit.", arguments.Upload, _threaded(upload)),
        "image_upload": Tool(
            "Store a part of an image, ahead of its change.", arguments.UploadImage, _threaded(upload_image)
        ),
        "case_submit": Tool(
            "Run a bundle. With a request id it runs at most once.",
            arguments.Submit,
            _threaded(submit),
        ),
        "change_apply": Tool(
            "Apply a change that the configuration names. With a request id it runs at most once.",
            arguments.ApplyChange,
            _threaded(apply_change),
        ),
        "case_request": Tool("Say what became of a request.", arguments.OfRequest, _threaded(request), True),
        "case_status": Tool("Say how a task stands.", arguments.OfTask, _threaded(tasks.status), True),
        "case_results": Tool("Give a task's cases and logs.", arguments.OfResults, _threaded(tasks.results), True),
        "case_cancel": Tool("Stop a run.", arguments.OfTask, _threaded(tasks.cancel)),
        "init_device": Tool(
            "Reset the devices: prepare, then confirm.", arguments.InitDevice, devices.init, is_for_admins=True
        ),
    }
