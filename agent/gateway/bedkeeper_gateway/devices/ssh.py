"""Sends commands to a device, in the way that its platform needs."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING

import asyncssh

from bedkeeper_gateway.devices.login import DeviceLogin, connect
from bedkeeper_gateway.devices.replies import Reply, ReplyReader
from bedkeeper_gateway.devices.shells import PosixShell, SeparateCommands, Shell
from bedkeeper_gateway.devices.vendor_shell import NETMIKO_DRIVERS, VendorShell, vendor_shell
from bedkeeper_gateway.server.refusals import Refusal, Stage

if TYPE_CHECKING:
    from bedkeeper_gateway.config import Device

_PROMPT_TIMEOUT = timedelta(seconds=30)
_STOP_TIMEOUT = timedelta(seconds=2)
_KEEPALIVE_BEFORE_REBOOT = timedelta(seconds=10)


def plain_login(device: "Device") -> DeviceLogin:
    assert device.ssh is not None
    login = device.ssh.plain()
    login["platform"] = device.platform
    login["error_pattern"] = device.error_pattern.pattern if device.error_pattern else None
    return login


@dataclass(frozen=True)
class Session:
    name: str
    # The device's address that this session reaches.
    address: str
    shell: Shell
    platform: str
    error_pattern: str | None
    connection: asyncssh.SSHClientConnection

    def expect_reboot(self) -> None:
        """The next command reboots the device, which may ask first, and may go down without closing the connection."""
        self.connection.set_keepalive(_KEEPALIVE_BEFORE_REBOOT.total_seconds())
        if isinstance(self.shell, VendorShell):
            self.shell.confirms_reboot = True

    async def stop_command(self) -> None:
        """Where the platform allows it. The session is of no use afterwards."""
        if isinstance(self.shell, PosixShell):
            with suppress(OSError, asyncssh.Error):
                await asyncio.wait_for(self.shell.kill(self.connection), _STOP_TIMEOUT.total_seconds())

    async def ask(self, command: str, *, timeout: timedelta | None) -> Reply:
        reader = ReplyReader(self.error_pattern, self.platform)
        try:
            async with asyncio.timeout(timeout.total_seconds() if timeout else None):
                return reader.reply(await self.shell.run(command, reader.read), self.address)
        except (OSError, asyncssh.Error) as error:
            why = str(error) or "it took too long"
            raise Refusal(Stage.DEVICE, f"{self.name} did not answer: {why}.", reached_device=True) from error


@asynccontextmanager
async def logged_in(name: str, login: DeviceLogin) -> AsyncIterator[Session]:
    """With a platform, all the commands share one shell."""
    platform = login.get("platform", "")
    async with await connect(name, login) as connection, AsyncExitStack() as stack:
        address = (connection.get_extra_info("peername") or [""])[0]
        shell: Shell = SeparateCommands(connection)
        try:
            async with asyncio.timeout(_PROMPT_TIMEOUT.total_seconds()):
                if platform in NETMIKO_DRIVERS:
                    opening = vendor_shell(connection, platform, login.get("enable_password"))
                    shell = await stack.enter_async_context(opening)
                elif platform:
                    shell = await PosixShell.open(connection)
        except (OSError, asyncssh.Error) as error:
            why = str(error) or f"it showed no prompt of {platform}"
            raise Refusal(Stage.DEVICE, f"Cannot start a session on {name}: {why}.") from error
        yield Session(name, address, shell, platform, login.get("error_pattern"), connection)
