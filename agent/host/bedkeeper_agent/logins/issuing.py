"""Gives out logins, and finds the one that a connection names. A login proves who is asking; the guard decides."""

import json
import re
import secrets
from collections.abc import Callable
from contextlib import suppress
from dataclasses import astuple, dataclass, field, fields

import asyncssh

from bedkeeper.api.agent.v1.login_service_pb2 import GetLoginsResponse, Login
from bedkeeper.api.inventory.v1.assignment_pb2 import AssignedDevice, Assignment
from bedkeeper.api.leases.v1.lease_pb2 import Lease
from bedkeeper.api.orchestrator.v1.lab_host_service_pb2 import ReadLeasesRequest
from bedkeeper.contract.keys import fold
from bedkeeper.errors import FencingStale, NotFound
from bedkeeper_agent.guard import DeviceGuard
from bedkeeper_agent.hub import Hub
from bedkeeper_agent.logins.database import LoginDatabase
from bedkeeper_agent.logins.destinations import is_held

_PASSWORD_PREFIX = "bkl_"
_PASSWORD_BYTES = 20
# Finds any login's password in a text.
PASSWORD = re.compile(f"{_PASSWORD_PREFIX}[0-9a-f]{{{2 * _PASSWORD_BYTES}}}")


@dataclass(frozen=True)
class Account:
    username: str
    password: str = field(repr=False)
    private_key: str = field(repr=False)
    lease_id: str
    user: str
    # A person's has the first, and a job's the second.
    token_id: str
    task_id: str
    # Folded.
    bed: str
    path: str
    is_console: bool
    # What `_given_at` said when the login was made.
    transferred_at: int

    def require_no_transfer(self, lease: Lease) -> None:
        """A lease that has been transferred away and back, or shared anew, has the same id and users as before."""
        if _given_at(lease, self.user) != self.transferred_at:
            how = "transferred" if lease.holder == self.user else "shared anew"
            raise FencingStale(f"The lease has been {how} since this login was made. Ask for a new login.")


def _given_at(lease: Lease, user: str) -> int:
    """When it was shared with the user or transferred to them, in microseconds. 0 for its first holder."""
    return next((each.shared_at for each in lease.shares if each.user == user), lease.transferred_at).ToMicroseconds()


_COLUMNS = ", ".join(each.name for each in fields(Account))
_ADD = f"INSERT OR IGNORE INTO accounts ({_COLUMNS}) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"
_DELETE = "DELETE FROM accounts WHERE lease_id IN (SELECT value FROM json_each(?))"
_BY_USERNAME = f"SELECT {_COLUMNS} FROM accounts WHERE username = ?"
_BY_PURPOSE = f"""
    SELECT {_COLUMNS} FROM accounts
    WHERE (lease_id, user, token_id, task_id, bed, path, is_console, transferred_at) = (?, ?, ?, ?, ?, ?, ?, ?)
"""


def devices_of(assignment: Assignment, bed: str) -> list[AssignedDevice]:
    """A shared device is given with all its channels, since a login to it reaches them all."""
    shared = {each.path: each for each in assignment.shared}
    listed = next((each.devices for each in assignment.beds if fold(each.name) == bed), ())
    # The bed of a shared device may be another agent's, and so not be listed.
    return [*({each.path: each for each in listed} | shared).values()]


def _with_logins(assignment: Assignment, bed: str) -> list[AssignedDevice]:
    return [each for each in devices_of(assignment, bed) if each.HasField("ssh") or each.HasField("console")]


class Logins:
    def __init__(self, database: LoginDatabase, hub: Hub, guard: DeviceGuard, server: Login) -> None:
        """`server` has what all logins share: the host, the port and the host key."""
        self._database, self._hub, self._guard, self._server = database, hub, guard, server
        self.on_job_ended: Callable[[str], None] = lambda _: None

    async def for_user(self, lease_id: str, user: str, token_id: str, bed: str) -> GetLoginsResponse:
        return await self._issue((lease_id, user, token_id, ""), fold(bed))

    async def for_job(self, task_id: str, lease_id: str, user: str, bed: str) -> dict[str, Login]:
        return dict((await self._issue((lease_id, user, "", task_id), fold(bed))).logins)

    async def end_job(self, task_id: str) -> None:
        await self._database.run("DELETE FROM accounts WHERE task_id = ? AND task_id != ''", task_id)
        self.on_job_ended(task_id)

    async def find(self, username: str) -> Account | None:
        rows = await self._database.run(_BY_USERNAME, username)
        return Account(*rows[0]) if rows else None

    def device_of(self, account: Account) -> AssignedDevice:
        for device in devices_of(self._hub.assignment, account.bed):
            if device.path == account.path and device.HasField("console" if account.is_console else "ssh"):
                return device
        raise NotFound(f"The manifest no longer gives this agent a way onto {account.path}.")

    async def delete_those_of_ended_leases(self) -> None:
        """The guard's refusals would not do: that of a lease which may yet resume is the same as an ended one's."""
        assignment, ended = await self._hub.refresh(), []
        for lease_id, bed in await self._database.run("SELECT DISTINCT lease_id, bed FROM accounts"):
            own = [key for device in _with_logins(assignment, bed) for key in device.facts.keys]
            seen = await self._hub.peer.read(self._hub.api.ReadLeases, ReadLeasesRequest(keys=own, lease_id=lease_id))
            if all(each.HasField("ending") for each in seen.leases if each.lease_id == lease_id):
                ended.append(lease_id)
        await self._database.run(_DELETE, json.dumps(ended))

    async def _lease(self, lease_id: str, user: str, token_id: str, bed: str) -> Lease:
        """The hub tells an agent of a lease only by a key of that agent's, and the lease may hold any of the bed's."""
        for device in _with_logins(await self._hub.refresh(), bed):
            with suppress(NotFound):
                return await self._guard.check(lease_id, user, token_id, device.facts.keys[:1])
        raise NotFound(f"No lease with this id holds a device of {bed} to which {self._hub.name} has a login.")

    async def _issue(self, owner: tuple[str, str, str, str], bed: str) -> GetLoginsResponse:
        lease_id, user, token_id, _ = owner
        lease = await self._lease(lease_id, user, token_id, bed)
        owner = (lease.lease_id, *owner[1:])  # As the hub spells it.
        answer = GetLoginsResponse()
        for device in devices_of(self._hub.assignment, bed):
            for way, logins in (("ssh", answer.logins), ("console", answer.consoles)):
                if device.HasField(way) and is_held(device, lease.keys):  # type: ignore[arg-type]
                    purpose = (*owner, bed, device.path, way == "console", _given_at(lease, user))
                    account = await self._account(device, purpose)
                    own = Login(username=account.username, password=account.password, private_key=account.private_key)
                    logins[device.facts.name].MergeFrom(self._server)
                    logins[device.facts.name].MergeFrom(own)
        return answer

    async def _account(
        self, device: AssignedDevice, purpose: tuple[str, str, str, str, str, str, bool, int]
    ) -> Account:
        while not (rows := await self._database.run(_BY_PURPOSE, *purpose)):
            # Only letters that every tool takes in a user's name, in a URL and on a command line.
            username = f"{re.sub('[^a-z0-9]', '', fold(device.facts.name))[:15] or 'device'}-{secrets.token_hex(8)}"
            key = asyncssh.generate_private_key("ssh-ed25519").export_private_key().decode()
            password = _PASSWORD_PREFIX + secrets.token_hex(_PASSWORD_BYTES)
            await self._database.run(_ADD, *astuple(Account(username, password, key, *purpose)))
        return Account(*rows[0])
