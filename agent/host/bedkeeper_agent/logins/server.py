"""The SSH server: who may log in, and the sessions that are open."""

import asyncio
import hmac
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import timedelta
from typing import Any

import asyncssh

from bedkeeper.api.inventory.v1.assignment_pb2 import AssignedDevice
from bedkeeper.errors import BedkeeperError, LimitExceeded, NotFound
from bedkeeper_agent.logins.flow import PACKET_SIZE, WINDOW
from bedkeeper_agent.logins.issuing import Account, Logins
from bedkeeper_agent.logins.session import Dependencies, LoginSession
from bedkeeper_common.tasks import background
from bedkeeper_common.telemetry import untraced

MOST_STRANGERS = 200
MOST_CONNECTIONS_PER_LEASE = 200
_OPTIONS: dict[str, Any] = {
    # The client chooses. ChaCha20, which OpenSSH would, is several times slower in asyncssh. Older paramiko lacks GCM.
    "encryption_algs": ["aes128-gcm@openssh.com", "aes256-gcm@openssh.com", "aes128-ctr", "aes256-ctr"],
    "compression_algs": ["none"],
    "encoding": None,
    "line_editor": False,
    "window": WINDOW,
    "max_pktsize": PACKET_SIZE,
    "agent_forwarding": False,
    "x11_forwarding": False,
    "gss_host": None,
    "config": None,
    "login_timeout": 60,
    # asyncssh's own limit turns newcomers away, so idle connections could keep holders out. See `arrived`.
    "max_startups": None,
    # A client may offer each key of its user's before the password. Nothing here can be guessed.
    "max_auth_tries": 30,
    "max_sessions": 64,
    # A holder whose network has gone would keep one of the device's few sessions.
    "keepalive_interval": timedelta(minutes=1).total_seconds(),
    "keepalive_count_max": 10,
}


class LoginServer:
    def __init__(self, logins: Logins, using: Dependencies) -> None:
        self.logins, self.using = logins, using
        # The connections that have not logged in, oldest first, and where each came from.
        self._strangers: dict[asyncssh.SSHServerConnection, str] = {}
        self._sessions: dict[LoginSession, asyncio.Task[None]] = {}
        logins.on_job_ended = self._cut_job

    @asynccontextmanager
    async def listening(self, host: str, port: int, host_key: asyncssh.SSHKey) -> AsyncIterator[None]:
        with untraced():
            listener = await asyncssh.listen(
                host, port, server_factory=lambda: _Visitor(self), server_host_keys=[host_key], backlog=1024, **_OPTIONS
            )
        try:
            async with background(self._follow_manifest()):
                yield
        finally:
            listener.close()
            for stranger in list(self._strangers):
                stranger.abort()
            for session in self._sessions:
                session.cut("The agent is stopping. Your login will work again when it is back.")
            await asyncio.gather(*self._sessions.values())

    def arrived(self, connection: asyncssh.SSHServerConnection) -> None:
        """When there are too many, the oldest of the busiest address makes room. Nobody is locked out."""
        self._strangers[connection] = connection.get_extra_info("peername", ("",))[0]
        if len(self._strangers) > MOST_STRANGERS:
            [(busiest, _)] = Counter(self._strangers.values()).most_common(1)
            oldest = next(each for each, address in self._strangers.items() if address == busiest)
            self.left(oldest)
            oldest.abort()

    def left(self, connection: asyncssh.SSHServerConnection) -> None:
        self._strangers.pop(connection, None)

    async def check(self, account: Account) -> AssignedDevice:
        if not self.using.hub.assignment.digest:
            await self.using.hub.refresh()  # The agent has only just started.
        device = self.logins.device_of(account)
        lease = await self.using.guard.check(account.lease_id, account.user, account.token_id, device.facts.keys)
        account.require_no_transfer(lease)
        if sum(each.account.lease_id == account.lease_id for each in self._sessions) >= MOST_CONNECTIONS_PER_LEASE:
            raise LimitExceeded(f"A lease may have {MOST_CONNECTIONS_PER_LEASE} connections at once. Close some.")
        return device

    def admit(self, connection: asyncssh.SSHServerConnection, account: Account, device: AssignedDevice) -> LoginSession:
        self.left(connection)
        session = LoginSession(connection, account, device, self.using)
        self._sessions[session] = asyncio.create_task(self._run(session))
        return session

    async def _run(self, session: LoginSession) -> None:
        try:
            # Either may have changed while the client was proving its key.
            self._cut_if_changed(session)
            try:
                if session.account.task_id and not await self.logins.find(session.account.username):
                    self._cut_job(session.account.task_id)
            except BedkeeperError as error:
                session.cut(error.message)
            await session.run()
        finally:
            del self._sessions[session]

    def _cut_job(self, task_id: str) -> None:
        for session in self._sessions:
            if task_id and session.account.task_id == task_id:
                session.cut("The job that this login was made for has ended.")

    async def _follow_manifest(self) -> None:
        async for _ in self.using.hub.watch_assignment():
            for session in self._sessions:
                self._cut_if_changed(session)

    def _cut_if_changed(self, session: LoginSession) -> None:
        def way(device: AssignedDevice) -> object:
            ssh = device.ssh.host, device.ssh.port, device.ssh.user
            return device.console.url if session.account.is_console else ssh, list(device.facts.keys)

        try:
            if way(self.logins.device_of(session.account)) != way(session.device):
                session.cut(f"The manifest has changed how {session.device.facts.name} is reached. Log in again.")
        except NotFound as error:
            session.cut(error.message)


class _Visitor(asyncssh.SSHServer):
    """One connection. What it does not override, such as remote forwarding, asyncssh refuses."""

    def __init__(self, server: LoginServer) -> None:
        self._server = server
        # By username, since a client may change it between tries. None for a login that the lease does not allow.
        self._checked: dict[str, tuple[Account, AssignedDevice] | None] = {}
        self._session: LoginSession | None = None

    def connection_made(self, conn: asyncssh.SSHServerConnection) -> None:
        self._connection = conn
        self._server.arrived(conn)

    def connection_lost(self, exc: Exception | None) -> None:
        self._server.left(self._connection)
        if self._session:
            self._session.hang_up()

    def password_auth_supported(self) -> bool:
        return True

    def public_key_auth_supported(self) -> bool:
        return True

    async def validate_password(self, username: str, password: str) -> bool:
        account = await self._server.logins.find(username)
        if not account or not hmac.compare_digest(account.password.encode(), password.encode()):
            return False
        return await self._is_allowed(account)

    async def validate_public_key(self, username: str, key: asyncssh.SSHKey) -> bool:
        account = await self._server.logins.find(username)
        if not account or asyncssh.import_private_key(account.private_key).public_data != key.public_data:
            return False
        return await self._is_allowed(account)

    def auth_completed(self) -> None:
        checked = self._checked[self._connection.get_extra_info("username")]
        assert checked
        self._session = self._server.admit(self._connection, *checked)

    def session_requested(self) -> Any:
        return self._session and self._session.session_requested()

    def connection_requested(self, dest_host: str, dest_port: int, orig_host: str, orig_port: int) -> Any:
        return self._session and self._session.connection_requested(dest_host, dest_port)

    async def _is_allowed(self, account: Account) -> bool:
        """Only someone who has the login makes the agent ask the hub, or learns why it is refused."""
        if account.username not in self._checked:
            try:
                self._checked[account.username] = account, await self._server.check(account)
            except BedkeeperError as error:
                self._checked[account.username] = None
                self._connection.send_auth_banner(f"bedkeeper: {error.message}\n")
        return self._checked[account.username] is not None
