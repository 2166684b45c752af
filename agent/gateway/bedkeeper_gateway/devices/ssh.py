"""SSH to a device, with its host key pinned."""

import asyncio
import re
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import asyncssh

from bedkeeper_common.terminal_escapes import without_escapes
from bedkeeper_gateway.server.excerpts import whole_lines
from bedkeeper_gateway.server.refusals import Refusal, Stage

if TYPE_CHECKING:
    from bedkeeper_gateway.config import Device

_LOGIN_TIMEOUT = timedelta(seconds=15)
_KEEPALIVE = timedelta(seconds=30)
_LONGEST_OUTPUT = 256 * 1024
# How the command lines of network devices reject a command. Some of them exit with 0 all the same.
_REJECTION = re.compile(
    r"(?i)^\s*(% ?(invalid|incomplete|ambiguous|unknown|unrecognized|bad|error|access denied|authorization failed)\b"
    r"|(error: )?(syntax error|unknown command)[,.:]|command authorization failed|line has invalid autocommand)"
)
# With no exit status the words are all that there is, so any line that looks like an error is one. A warning is not,
# and nor is a log message such as "%LINK-3-UPDOWN: ...".
_ERROR_LIKE_LINE = re.compile(
    r"(?i)^\s*(%(?! ?(warning|note|info)|[\w-]+-\d-\w+:) ?[a-z]"
    r"|(error|failed|invalid (input|command|syntax)|syntax error|unknown command|command fail(ed)?)\b(?!\s*[:=]?\s*0$))"
)


@dataclass(frozen=True)
class Reply:
    output: str
    is_truncated: bool
    # The device rejected the command.
    is_error: bool


def plain_login(device: "Device") -> dict[str, Any]:
    """All that `logged_in` needs, secrets included, in a form that JSON can carry to a change's process."""
    assert device.ssh is not None
    return device.ssh.model_dump(include={"host", "port", "username", "host_key"}) | {
        "password": device.ssh.password and device.ssh.password.get_secret_value(),
        "private_key": device.ssh.key_text.get_secret_value(),
        "error_pattern": device.error_pattern and device.error_pattern.pattern,
    }


class ErrorDetector:
    """Reads all of a command's output, also past the part that is kept, for a line that says that it failed."""

    def __init__(self, own_pattern: str | None) -> None:
        self._patterns = {re.compile(own_pattern)} if own_pattern else {_REJECTION, _ERROR_LIKE_LINE}
        self._matched: set[re.Pattern[str]] = set()
        self._open_line = b""

    def read(self, chunk: bytes) -> None:
        *lines, rest = re.split(rb"[\r\n]", self._open_line + chunk)
        self._open_line = rest[:_LONGEST_OUTPUT]
        texts = [without_escapes(line.decode(errors="replace")) for line in lines if line]
        self._matched |= {pattern for pattern in self._patterns if any(map(pattern.search, texts))}

    def has_failed(self, exit_status: int | None) -> bool:
        self.read(b"\n")
        return bool(self._matched if exit_status is None else exit_status or self._matched - {_ERROR_LIKE_LINE})


@dataclass(frozen=True)
class Session:
    name: str
    connection: asyncssh.SSHClientConnection
    error_pattern: str | None

    async def ask(self, command: str, *, timeout: timedelta | None) -> Reply:
        output, is_truncated, errors = b"", False, ErrorDetector(self.error_pattern)
        try:
            async with asyncio.timeout(timeout.total_seconds() if timeout else None):
                process: asyncssh.SSHClientProcess[bytes] = await self.connection.create_process(
                    command, encoding=None, stderr=asyncssh.STDOUT
                )
                # Read to the end even past the limit: hanging up could interrupt the command.
                while chunk := await process.stdout.read(_LONGEST_OUTPUT):
                    errors.read(chunk)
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
        return Reply(text, is_truncated, errors.has_failed(process.exit_status))


@asynccontextmanager
async def logged_in(name: str, login: Mapping[str, Any]) -> AsyncIterator[Session]:
    try:
        connection = await asyncssh.connect(
            login["host"],
            login["port"],
            username=login["username"],
            password=login["password"],
            client_keys=[asyncssh.import_private_key(login["private_key"])] if login["private_key"] else None,
            known_hosts=([asyncssh.import_public_key(login["host_key"])], [], []),
            # Nothing of the gateway user's own SSH set-up applies.
            config=None,
            agent_path=None,
            gss_host=None,
            connect_timeout=_LOGIN_TIMEOUT.total_seconds(),
            keepalive_interval=_KEEPALIVE.total_seconds(),
        )
    except asyncssh.HostKeyNotVerifiable as error:
        raise Refusal(
            Stage.DEVICE, f"{name} does not have the pinned host key, so no login was tried: {error}. Find out why."
        ) from error
    except asyncssh.KeyExchangeFailed as error:
        # Only the pinned key's own type is asked for, so a device with no key of that type ends up here.
        advice = " Check that it has a host key of the pinned type." if "host key" in error.reason else ""
        raise Refusal(
            Stage.DEVICE, f"The key exchange with {name} failed, so no login was tried: {error}.{advice}"
        ) from error
    except (OSError, asyncssh.Error) as error:
        raise Refusal(Stage.DEVICE, f"Cannot log in to {name}: {str(error) or 'no answer'}.") from error
    async with connection:
        yield Session(name, connection, login["error_pattern"])
