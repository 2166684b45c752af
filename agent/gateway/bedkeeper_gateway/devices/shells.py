"""Ways to run a command over a connection. Each raises OSError or asyncssh.Error if the command's end is not seen."""

import re
import secrets
import shlex
from collections.abc import Callable
from typing import Protocol, Self, TypeAlias

import asyncssh

from bedkeeper_gateway.devices.replies import LONGEST_OUTPUT

OnOutput: TypeAlias = Callable[[bytes], None]


class Shell(Protocol):
    async def run(self, command: str, on_output: OnOutput) -> int | None:
        """Gives the exit status, if the device has such a thing."""


class SeparateCommands:
    """Each command is an SSH session of its own, which needs nothing to be known of the device."""

    def __init__(self, connection: asyncssh.SSHClientConnection) -> None:
        self._connection = connection

    async def run(self, command: str, on_output: OnOutput) -> int | None:
        process: asyncssh.SSHClientProcess[bytes] = await self._connection.create_process(
            command, encoding=None, stderr=asyncssh.STDOUT
        )
        # Read to the end even past the limit: hanging up could interrupt the command.
        while chunk := await process.stdout.read(LONGEST_OUTPUT):
            on_output(chunk)
        await process.wait_closed()
        # Many devices send no exit status. One that has hung up without it may not have finished.
        if process.exit_signal or (process.exit_status is None and self._connection.is_closed()):
            raise ConnectionError("it hung up")
        return process.exit_status


class PosixShell:
    """One login shell with no terminal, so that `cd` and `export` last from one command to the next."""

    def __init__(self, process: asyncssh.SSHClientProcess[bytes]) -> None:
        self._process = process
        # An SSH server makes the shell the leader of a process group.
        self._pid = b""

    @classmethod
    async def open(cls, connection: asyncssh.SSHClientConnection) -> Self:
        shell = cls(await connection.create_process(encoding=None, stderr=asyncssh.STDOUT))
        # What a login prints is no command's output.
        printed = bytearray()
        if await shell.run("printf ' %s' $$", printed.extend):
            raise ConnectionError("its login shell is not a POSIX shell")
        shell._pid = bytes(printed.rpartition(b" ")[2])
        return shell

    async def kill(self, connection: asyncssh.SSHClientConnection) -> None:
        """Hanging up would leave the running command at work, and OpenSSH passes no signal to root's sessions."""
        if self._pid.isdigit() and int(self._pid) > 1:  # The group -1 would be every process.
            await connection.run(f"kill -s KILL -- -{self._pid.decode()}")
            await self._process.wait_closed()

    async def run(self, command: str, on_output: OnOutput) -> int | None:
        mark = secrets.token_hex(16)
        # `command` keeps a syntax error from ending the shell, and a command that read its input would eat the next
        # one. The mark is sent in halves, so that an echo or a trace of this line is not taken for it.
        line = f"command eval {shlex.quote(command)} </dev/null 2>&1; printf '%s%s %d;' {mark[:16]} {mark[16:]} $?\n"
        self._process.stdin.write(line.encode())
        ending, longest_ending, held = re.compile(mark.encode() + rb" (\d+);"), len(mark) + len(" 255;"), b""
        while chunk := await self._process.stdout.read(LONGEST_OUTPUT):
            held += chunk
            if found := ending.search(held):
                on_output(held[: found.start()])
                return int(found[1])
            on_output(held[:-longest_ending])
            held = held[-longest_ending:]
        # The command was `exit` or `exec`, or the device has gone.
        on_output(held)
        await self._process.wait_closed()
        if self._process.exit_signal or self._process.exit_status is None:
            raise ConnectionError("it hung up")
        return self._process.exit_status
