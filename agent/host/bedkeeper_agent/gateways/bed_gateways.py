"""Keeps a gateway for each bed that the agent serves, or has served.

A gateway's journal belongs to the bed's name, and outlasts the bed's place in the manifest. So a job is followed and
reconciled to its end, whatever has been published since it was sent.
"""

import asyncio
import hashlib
import re
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from bedkeeper.api.inventory.v1.assignment_pb2 import AssignedBed
from bedkeeper.contract.keys import fold
from bedkeeper.errors import BedkeeperError, InvalidArgument
from bedkeeper_agent.device_logins import DeviceLogins
from bedkeeper_agent.gateways.access import AgentAccess, secret_names_of
from bedkeeper_agent.gateways.configuration import config_of, read_host_settings
from bedkeeper_agent.gateways.job_logins import JobLogins
from bedkeeper_agent.hub import Hub
from bedkeeper_agent.logins.issuing import Logins
from bedkeeper_agent.secret_store import SecretStore
from bedkeeper_common import logs
from bedkeeper_gateway.journal.database import Database
from bedkeeper_gateway.journal.gc import collect
from bedkeeper_gateway.packages.cache import remove_old_environments
from bedkeeper_gateway.server.auth import Caller
from bedkeeper_gateway.server.refusals import Answer
from bedkeeper_gateway.server.tools import GatewayState, Tool, Tools
from bedkeeper_gateway.state_directory import StateDirectory

_LEASE_TTL = timedelta(minutes=5)
_JOB_POLL_PERIOD = timedelta(milliseconds=200)
_RETENTION_PERIOD = timedelta(days=30)
_FIRST_CLEANING, _CLEANING_PERIOD = timedelta(minutes=10), timedelta(days=1)
# A job must not begin, or be sent, by a manifest that has been replaced since the last poll.
_STARTING_TOOLS = ("lease_acquire", "case_submit", "change_apply")


class _Journaled:
    """One bed's folder, opened."""

    def __init__(self, folder: Path, logins: Logins, loop: asyncio.AbstractEventLoop) -> None:
        state_dir = StateDirectory(folder)
        state_dir.create()
        (database := Database(state_dir)).prepare()
        self.state = GatewayState(state_dir, database, _LEASE_TTL)
        self.job_logins = JobLogins(logins, state_dir, loop)
        # It only grows: a job may print a secret that a later manifest no longer names.
        self.secret_names: frozenset[str] = frozenset()
        self.tools: Tools | None = None
        self.tools_made_from: object = None

    async def end_logins_of_ended_jobs(self) -> None:
        await self.job_logins.end_those_of_ended_jobs(self.state.launcher.is_over)


class BedGateways:
    def __init__(self, agent_state: Path, hub: Hub, logins: Logins) -> None:
        self._agent_state = agent_state
        self._folder = agent_state / "gateways"
        self._hub = hub
        self._logins = logins
        self._opened: dict[Path, _Journaled] = {}
        self._opening = asyncio.Lock()

    async def find(self, name: str) -> "BedGateway | None":
        """None for a bed that this host has never served."""
        folder = self._folder_of(name)
        if not folder.exists() and self._assigned(name) is None:
            await self.refresh()
            if self._assigned(name) is None:
                return None
        return BedGateway(self, name, await self._open(folder))

    async def refresh(self) -> None:
        with suppress(BedkeeperError):
            await self._hub.refresh()

    def tools_of(self, name: str, journaled: _Journaled) -> Tools:
        """By the manifest and the lab host's settings as they are now."""
        bed, why_unserved = self._assigned(name), ""
        try:
            settings = read_host_settings(self._agent_state)
        except InvalidArgument as error:
            settings, why_unserved = {}, error.message
        made_from = (bed, settings, why_unserved)
        if journaled.tools is None or journaled.tools_made_from != made_from:
            journaled.tools = self._new_tools(name, bed, settings, why_unserved, journaled)
            journaled.tools_made_from = made_from
        return journaled.tools

    async def end_job_logins_forever(self) -> None:
        for folder in self._folders():
            if any(JobLogins.markers_in(StateDirectory(folder)).glob("*")):
                with _logging_failure("gateway_not_opened", folder):
                    await self._open(folder)
        while True:
            for journaled in list(self._opened.values()):
                await journaled.end_logins_of_ended_jobs()
            await asyncio.sleep(_JOB_POLL_PERIOD.total_seconds())

    async def delete_old_tasks_forever(self) -> None:
        await asyncio.sleep(_FIRST_CLEANING.total_seconds())
        while True:
            for folder in self._folders():
                with _logging_failure("old_tasks_not_deleted", folder):
                    state = (await self._open(folder)).state
                    await asyncio.to_thread(collect, state.state_dir, state.database, _RETENTION_PERIOD)
            with _logging_failure("old_environments_not_deleted", cache := StateDirectory(self._agent_state).packages):
                await asyncio.to_thread(remove_old_environments, cache)
            await asyncio.sleep(_CLEANING_PERIOD.total_seconds())

    def _new_tools(
        self,
        name: str,
        assigned: AssignedBed | None,
        settings: dict[str, object],
        why_unserved: str,
        journaled: _Journaled,
    ) -> Tools:
        bed = assigned or AssignedBed(name=name)
        if assigned is None:
            why_unserved = f"The agent {self._hub.name} no longer runs the jobs of {name}."
        journaled.secret_names |= secret_names_of(bed)
        try:
            config = config_of(bed, settings, self._agent_state)
        except InvalidArgument as error:
            bed, why_unserved = AssignedBed(name=bed.name), error.message
            config = config_of(bed, {}, self._agent_state)
        access = AgentAccess(
            bed,
            why_unserved,
            journaled.secret_names if assigned else None,
            SecretStore(self._agent_state),
            DeviceLogins(self._agent_state),
            journaled.job_logins,
        )
        return Tools(config, access, journaled.state)

    def _assigned(self, name: str) -> AssignedBed | None:
        """A bed that names an executor has a gateway elsewhere, and must not have two."""
        beds = self._hub.assignment.beds
        return next((bed for bed in beds if fold(bed.name) == fold(name) and not bed.executor), None)

    def _folder_of(self, name: str) -> Path:
        """Short, since a job's Unix sockets go inside it."""
        digest = hashlib.sha256(fold(name).encode()).hexdigest()[:12]
        return self._folder / f"{re.sub('[^a-z0-9-]', '', fold(name))[:12]}-{digest}"

    def _folders(self) -> list[Path]:
        return sorted(self._folder.glob("*"))

    async def _open(self, folder: Path) -> _Journaled:
        if folder not in self._opened:
            async with self._opening:
                if folder not in self._opened:
                    loop = asyncio.get_running_loop()
                    self._opened[folder] = await asyncio.to_thread(_Journaled, folder, self._logins, loop)
        return self._opened[folder]


class BedGateway:
    def __init__(self, gateways: BedGateways, name: str, journaled: _Journaled) -> None:
        self._gateways = gateways
        self._name = name
        self._journaled = journaled

    def available_to(self, caller: Caller) -> dict[str, Tool]:
        return self._gateways.tools_of(self._name, self._journaled).available_to(caller)

    async def download(self, caller: Caller, request: Request) -> Response:
        return await self._gateways.tools_of(self._name, self._journaled).download(caller, request)

    async def call(self, caller: Caller, name: str, given: dict[str, Any], trace_id: str) -> Answer:
        if name in _STARTING_TOOLS:
            await self._gateways.refresh()
        answer = await self._gateways.tools_of(self._name, self._journaled).call(caller, name, given, trace_id)
        # Whoever hears that a job has ended finds its logins dead.
        await self._journaled.end_logins_of_ended_jobs()
        return answer


@contextmanager
def _logging_failure(event: str, folder: Path) -> Iterator[None]:
    """One bed's damaged folder must not stop the agent."""
    try:
        yield
    except (OSError, sqlite3.Error, BedkeeperError) as error:
        logs.fault(event, error, folder=str(folder))
