"""Simulated network devices: real SSH servers on loopback, with a small command line.

Each is a JSON file, which is read for every command. Editing it changes the device, as someone at its console would.
"""

import asyncio
import json
from collections.abc import AsyncIterator, Iterable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self

import asyncssh

from bedkeeper_common.durable_files import write_durably
from bedkeeper_common.ports import LOOPBACK

USERNAME = "admin"


@dataclass(frozen=True)
class Device:
    port: int
    password: str = field(repr=False)
    host_key: str = field(repr=False)
    build: str
    addresses: list[str]
    # What `install` does. One that lies reports success and keeps the old build.
    install: Literal["works", "lies", "fails", "is invalid", "hangs up", "waits"] = "works"
    # Many network devices send none, and say only in words that a command has failed.
    sends_exit_status: bool = True

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls(**json.loads(path.read_bytes()))

    def save(self, path: Path) -> None:
        write_durably(path, json.dumps(asdict(self), indent=2))

    @property
    def public_key(self) -> str:
        return asyncssh.import_private_key(self.host_key).export_public_key().decode().strip()


def new_host_key() -> str:
    return asyncssh.generate_private_key("ssh-ed25519").export_private_key().decode()


def edit(path: Path, **changes: Any) -> None:
    replace(Device.read(path), **changes).save(path)


def commands_heard(path: Path) -> list[str]:
    log = path.with_suffix(".log")
    return [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []


def respond(device: Device, command: str) -> tuple[Device, str, int]:
    """The device afterwards, its output, and the exit status."""
    match command.split():
        case ["show", "version"]:
            return device, f"Simulated device\nBuild: {device.build}\n", 0
        case ["show", "ip", "address"]:
            return device, "".join(f"port{n}  {each}  up\n" for n, each in enumerate(device.addresses)), 0
        case ["show", "running-config"]:
            return device, f"user {USERNAME} password {device.password}\n", 0
        case ["ip", "address", "add" | "remove" as verb, address]:
            remaining = [each for each in device.addresses if each != address]
            return replace(device, addresses=[*remaining, address] if verb == "add" else remaining), "", 0
        case ["ip", "address", "set", *addresses]:
            return replace(device, addresses=addresses), "", 0
        case ["install", _] if device.install == "fails":
            return device, "% The image is damaged\n", 1
        case ["install", _] if device.install == "is invalid":
            return device, "        ^\r\n% Invalid input detected at '^' marker.\r\n", 1
        case ["install", build]:
            return device if device.install == "lies" else replace(device, build=build), f"Installed {build}\n", 0
        case ["clear", "sessions"]:
            return device, "Cleared\n", 0
        case _:
            return device, "% Unknown command\n", 1


@asynccontextmanager
async def serving(paths: Iterable[Path]) -> AsyncIterator[None]:
    async with AsyncExitStack() as stack:
        for path in paths:
            device = Device.read(path)
            server = await asyncssh.listen(
                LOOPBACK,
                device.port,
                server_factory=partial(_Logins, path),
                server_host_keys=[asyncssh.import_private_key(device.host_key)],
                process_factory=partial(_serve_session, path),
                reuse_address=True,
                gss_host=None,
                config=None,
            )
            stack.callback(server.close)
        yield


class _Logins(asyncssh.SSHServer):
    def __init__(self, path: Path) -> None:
        self._path = path

    def password_auth_supported(self) -> bool:
        return True

    def validate_password(self, username: str, password: str) -> bool:
        _log_command(self._path, "(password)")
        return (username, password) == (USERNAME, Device.read(self._path).password)


async def _serve_session(path: Path, process: "asyncssh.SSHServerProcess[str]") -> None:
    if process.command is None:
        await _serve_shell(path, process)
    elif (status := await _run(path, process, process.command)) is not None:
        if Device.read(path).sends_exit_status:
            process.exit(status)
        else:
            process.close()


async def _serve_shell(path: Path, process: "asyncssh.SSHServerProcess[str]") -> None:
    with suppress(OSError, asyncssh.Error):
        while True:
            process.stdout.write(f"{path.stem}> ")
            try:
                line = await process.stdin.readline()
            except (asyncssh.BreakReceived, asyncssh.SignalReceived, asyncssh.TerminalSizeChanged):
                process.stdout.write("\n")
                continue
            if not line or line.strip() == "exit":
                process.exit(0)
                return
            if line.strip() and await _run(path, process, line.strip()) is None:
                return


async def _run(path: Path, process: "asyncssh.SSHServerProcess[str]", command: str) -> int | None:
    """Gives the exit status, or None if the device has hung up."""
    _log_command(path, command)
    while command.startswith("install") and Device.read(path).install == "waits":  # noqa: ASYNC110 (a file is polled)
        await asyncio.sleep(0.05)
    before = Device.read(path)
    after, output, status = respond(before, command)
    if after != before:
        after.save(path)
    if command.startswith("install") and before.install == "hangs up":
        process.get_extra_info("connection").abort()
        return None
    process.stdout.write(output)
    return status


def _log_command(path: Path, command: str) -> None:
    with path.with_suffix(".log").open("a") as log:
        print(json.dumps(command), file=log)
