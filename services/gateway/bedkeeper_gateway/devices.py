"""SSH to a device, with its host key pinned."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import asyncssh

from bedkeeper_gateway.excerpts import whole_lines
from bedkeeper_gateway.refusals import Refusal, Stage

if TYPE_CHECKING:
    from bedkeeper_gateway.config import Login

_LOGIN_TIMEOUT = timedelta(seconds=15)
_KEEPALIVE = timedelta(seconds=30)
_LONGEST_OUTPUT = 256 * 1024


@dataclass(frozen=True)
class Reply:
    output: str
    is_truncated: bool
    # The device rejected the command.
    is_error: bool


def plain_login(login: "Login") -> dict[str, object]:
    return login.model_dump() | {"password": login.password.get_secret_value()}


@dataclass(frozen=True)
class Session:
    name: str
    connection: asyncssh.SSHClientConnection

    async def ask(self, command: str, *, timeout: timedelta | None) -> Reply:
        output, is_truncated = b"", False
        try:
            async with asyncio.timeout(timeout.total_seconds() if timeout else None):
                process: asyncssh.SSHClientProcess[bytes] = await self.connection.create_process(
                    command, encoding=None, stderr=asyncssh.STDOUT
                )
                # Read to the end even past the limit: hanging up could interrupt the command.
                while chunk := await process.stdout.read(_LONGEST_OUTPUT):
                    is_truncated |= len(output) + len(chunk) > _LONGEST_OUTPUT
                    output = (output + chunk)[:_LONGEST_OUTPUT]
                await process.wait_closed()
            # Many devices send no exit status. One that has hung up without it may not have finished.
            if process.exit_signal or (process.exit_status is None and self.connection.is_closed()):
                raise ConnectionError("it hung up")
        except (OSError, asyncssh.Error) as error:
            why = str(error) or "it took too long"
            raise Refusal(Stage.DEVICE, f"{self.name} did not answer: {why}.", reached_device=True) from error
        text = (whole_lines(output) if is_truncated else output).decode(errors="replace")
        return Reply(text, is_truncated, bool(process.exit_status))


@asynccontextmanager
async def logged_in(name: str, login: Mapping[str, Any]) -> AsyncIterator[Session]:
    try:
        connection = await asyncssh.connect(
            login["host"],
            login["port"],
            username=login["username"],
            password=login["password"],
            known_hosts=([asyncssh.import_public_key(login["host_key"])], [], []),
            # Nothing of the gateway user's own SSH set-up applies.
            config=None,
            client_keys=None,
            agent_path=None,
            gss_host=None,
            connect_timeout=_LOGIN_TIMEOUT.total_seconds(),
            keepalive_interval=_KEEPALIVE.total_seconds(),
        )
    except (asyncssh.HostKeyNotVerifiable, asyncssh.KeyExchangeFailed) as error:
        raise Refusal(
            Stage.DEVICE, f"{name} does not have the pinned host key, so no password was sent: {error}. Find out why."
        ) from error
    except (OSError, asyncssh.Error) as error:
        raise Refusal(Stage.DEVICE, f"Cannot log in to {name}: {str(error) or 'no answer'}.") from error
    async with connection:
        yield Session(name, connection)
