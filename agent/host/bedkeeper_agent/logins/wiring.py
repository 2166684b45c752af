"""Starts the SSH server and what it needs."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, suppress
from datetime import timedelta

import asyncssh

from bedkeeper.api.agent.v1.login_service_pb2 import Login
from bedkeeper.errors import BedkeeperError
from bedkeeper_agent.device_logins import DeviceLogins
from bedkeeper_agent.guard import DeviceGuard
from bedkeeper_agent.hub import Hub
from bedkeeper_agent.lab_host import LabHost
from bedkeeper_agent.logins.database import LoginDatabase
from bedkeeper_agent.logins.issuing import Logins
from bedkeeper_agent.logins.record import SessionRecord
from bedkeeper_agent.logins.server import LoginServer
from bedkeeper_agent.logins.session import Console, Dependencies
from bedkeeper_common.tasks import background

_CLEANING_PERIOD = timedelta(hours=1)


@asynccontextmanager
async def serving_logins(
    host: LabHost, hub: Hub, guard: DeviceGuard, *, console: Console | None = None
) -> AsyncIterator[tuple[Logins, SessionRecord]]:
    state, at = host.state.path, host.endpoint
    with closing(LoginDatabase(state)) as database:
        logins = Logins(database, hub, guard, Login(host=at.host, port=at.ssh_port, host_key=at.ssh_host_key))
        record = SessionRecord(database)
        server = LoginServer(logins, Dependencies(hub, guard, record, DeviceLogins(state), console))
        host_key = asyncssh.read_private_key(host.state.ssh_host_key)
        async with server.listening(host.listen, at.ssh_port, host_key), background(_clean_forever(logins, record)):
            yield logins, record


async def _clean_forever(logins: Logins, record: SessionRecord) -> None:
    while True:
        with suppress(BedkeeperError):  # The hub is down or the disk is full. The next round tries again.
            await record.delete_old()
            await logins.delete_those_of_ended_leases()
        await asyncio.sleep(_CLEANING_PERIOD.total_seconds())
