"""The command lines of network devices. netmiko drives each, over a terminal of our own connection."""

import asyncio
import codecs
import math
import re
from collections import deque
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Any, TypeVar

import asyncssh

from bedkeeper_gateway.devices.replies import ReplyReader
from bedkeeper_gateway.devices.shells import OnOutput, SeparateCommands

if TYPE_CHECKING:
    from netmiko import BaseConnection

_Result = TypeVar("_Result")

# netmiko has no driver for FRR, whose vtysh has the prompts and the `terminal length` of IOS.
NETMIKO_DRIVERS = {
    "frr": "cisco_ios",
    "cisco_ios": "cisco_ios",
    "arista_eos": "arista_eos",
    "juniper_junos": "juniper_junos",
}
_TERMINAL_SIZE = (511, 1000)
# netmiko keeps all of a reply in memory.
_LONGEST_REPLY = 16 * 1024 * 1024
_QUESTION = r"\[confirm\]|\]\?|\[(?:yes/no|y/n|y/N|Y/n)\]:?|\(y/n\)[:?]?|\[yes,no\] \(\w+\)|[Pp]assword:"
# As "Proceed with reload? [confirm]" and "Reboot the system ? [yes,no] (no)", and no question about saving.
_REBOOT_QUESTION = re.compile(r"(?i)\s*(?:proceed with reload|reboot the system) ?\? ?\[(confirm|yes,no)\]")
# After these the prompt may have another name in it.
_MAY_RENAME = re.compile(r"\s*(?:(?:no|default)\s+)?(?:host|commit)", re.IGNORECASE)
# IOS shortens a long name in its configuration modes.
_NAME_KEPT = 16


class _Terminal(asyncssh.SSHClientSession[bytes]):
    """A session of the event loop's, and a channel for netmiko's thread."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._unread: deque[str] = deque()
        self._size = 0
        self._why_ended = ""

    def connection_made(self, chan: asyncssh.SSHClientChannel[bytes]) -> None:
        self._channel = chan

    def data_received(self, data: bytes, datatype: asyncssh.DataType) -> None:
        self._size += len(data)
        if self._size > _LONGEST_REPLY:
            self.end("it printed more than 16 MiB")
        else:
            self._unread.append(self._decoder.decode(data))

    def eof_received(self) -> bool:
        self.end("it hung up")
        return False

    def connection_lost(self, exc: Exception | None) -> None:
        self.end("it hung up")

    def end(self, why: str) -> None:
        self._why_ended = self._why_ended or why

    def read_channel(self) -> str:
        why_ended = self._why_ended
        text = "".join(self._unread.popleft() for _ in range(len(self._unread)))
        if why_ended and not text:
            raise ConnectionError(why_ended)
        return text

    def write_channel(self, out_data: str) -> None:
        if self._why_ended:
            raise ConnectionError(self._why_ended)
        self._loop.call_soon_threadsafe(self._write, out_data.encode())

    def _write(self, data: bytes) -> None:
        if not (self._why_ended or self._channel.is_closing()):
            self._size = 0
            self._channel.write(data)


class VendorShell:
    """Its mode lasts from one command to the next. A command has ended when the device shows its prompt again."""

    def __init__(self, terminal: _Terminal) -> None:
        self._terminal = terminal
        # Its own, as a long command must not keep other work from the shared threads.
        self._thread = ThreadPoolExecutor(1, "vendor-shell")
        self._driver: BaseConnection | None = None
        self.confirms_reboot = False

    async def prepare(self, platform: str, enable_password: str | None) -> None:
        await self._in_thread(self._prepare, platform, enable_password)

    async def run(self, command: str, on_output: OnOutput) -> None:
        on_output((await self._in_thread(self._send, command)).encode())

    def close(self) -> None:
        """Sends nothing more, and makes any call that is under way raise."""
        self._terminal.end("the session was closed")
        self._thread.submit(self._disconnect)
        self._thread.shutdown(wait=False)

    def _disconnect(self) -> None:
        """netmiko keeps the password of `enable` in a filter of its log until this."""
        if self._driver:
            self._driver.disconnect()

    async def _in_thread(self, work: Callable[..., _Result], *arguments: Any) -> _Result:
        return await asyncio.get_running_loop().run_in_executor(self._thread, work, *arguments)

    def _prepare(self, platform: str, enable_password: str | None) -> None:
        # It is slow to import and large, and many labs have no such device.
        import netmiko

        self._driver = driver = netmiko.ConnectHandler(
            device_type=NETMIKO_DRIVERS[platform], host="-", secret=enable_password or "", auto_connect=False
        )
        driver.channel = self._terminal  # type: ignore[assignment]
        driver.ansi_escape_codes = True
        failure = f"its command line is not that of {platform}"
        try:
            driver.write_channel(driver.RETURN)
            driver.session_preparation()
            failure = "it refused the password for enable"
            if enable_password:
                driver.enable()
        except (netmiko.NetmikoBaseException, netmiko.NetmikoTimeoutException, ValueError):
            # netmiko's own words may quote what was typed.
            raise ConnectionError(failure) from None

    def _send(self, command: str) -> str:
        import netmiko

        driver = self._driver
        assert driver
        name = r"\w[\w.@:/-]*" if _MAY_RENAME.match(command) else re.escape(driver.base_prompt[:_NAME_KEPT])
        prompt = rf"\n{name}[\w.@:/-]*(?:\([^\n]*\))?[>#]"
        try:
            output = driver.send_command(
                command, expect_string=rf"(?:{prompt}|{_QUESTION}) ?\Z", read_timeout=math.inf, strip_prompt=False
            )
        except netmiko.NetmikoBaseException:
            raise ConnectionError("it did not echo the command") from None
        said, _, last_line = str(output).rpartition("\n")
        if self.confirms_reboot and (question := _REBOOT_QUESTION.match(last_line)):
            driver.write_channel(("" if question[1] == "confirm" else "yes") + driver.RETURN)
            return f"{output}\n"
        if not re.fullmatch(rf"{prompt} ?", f"\n{last_line}"):
            # The next command would be taken for the answer.
            raise ConnectionError(f"it asked {last_line.strip()!r}, and a command here must ask nothing")
        driver.base_prompt = re.split(r"[(>#]", last_line)[0]
        return f"{said}\n" if said else ""


@asynccontextmanager
async def vendor_shell(
    connection: asyncssh.SSHClientConnection, platform: str, enable_password: str | None
) -> AsyncIterator[VendorShell]:
    command = "vtysh" if platform == "frr" and not await _logs_in_to_vtysh(connection) else None
    _, terminal = await connection.create_session(
        _Terminal, command, term_type="vt100", term_size=_TERMINAL_SIZE, encoding=None
    )
    assert isinstance(terminal, _Terminal)
    shell = VendorShell(terminal)
    try:
        await shell.prepare(platform, enable_password)
        yield shell
    finally:
        shell.close()


async def _logs_in_to_vtysh(connection: asyncssh.SSHClientConnection) -> bool:
    """If it does not, vtysh is started in place of the login shell, which must never be sent a router's commands."""
    reader = ReplyReader(None, "frr")
    status = await SeparateCommands(connection).run("show version", reader.read)
    return "FRRouting" in reader.reply(status, "").output
