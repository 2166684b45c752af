"""Records an operation, sends it, and records how it went."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta

from bedkeeper.api.broker.v1.broker_service_pb2 import Command, ExecuteResponse, Operation
from bedkeeper.api.inventory.v1.instrument_pb2 import Instrument
from bedkeeper.durations import format_duration
from bedkeeper.errors import BedkeeperError, CommandUnknown, DeviceUnavailable
from bedkeeper_broker.journal import Journal
from bedkeeper_broker.ports import Port


async def _needs_no_lease() -> None:
    return None


@dataclass(frozen=True)
class Sending:
    instrument: Instrument
    commands: Sequence[Command]
    timeout: timedelta
    # Its line of the log.
    operation: Operation
    digest: str
    # Raises unless a command may be sent now. Gives the fencing token.
    fence: Callable[[], Awaitable[int | None]] = _needs_no_lease

    async def through(self, port: Port, journal: Journal) -> ExecuteResponse:
        """Any error but CommandUnknown means that no command was sent."""
        await self.fence()  # Before the turn, which the last holder's safe state may need.
        async with port.turn(self.instrument.resource):
            return await self._in_turn(port, journal)

    async def _in_turn(self, port: Port, journal: Journal) -> ExecuteResponse:
        name = self.instrument.names[0]
        try:
            await port.prepare(self.instrument.resource, self.timeout)
        except OSError as error:
            raise DeviceUnavailable(
                f"Cannot use {name}: {error}. Nothing was sent. The broker keeps trying to reach it.",
                key=self.instrument.key,
            ) from error
        token = await self.fence()  # Waiting for the turn, and catching up, can take long.
        self.operation.commands[:] = [command.text for command in self.commands]
        serial = await journal.begin(self.operation, digest=self.digest, key=self.instrument.key, token=token)
        answer = ExecuteResponse()
        try:
            for command in self.commands:
                answer.replies.append(await self._send(command, port, is_checked=not answer.replies))
        except (OSError, BedkeeperError) as error:
            why = f"no reply in {format_duration(self.timeout)}" if isinstance(error, TimeoutError) else str(error)
            place = f"command {len(answer.replies) + 1} of {len(self.commands)}" if self.commands[1:] else "the command"
            trouble = f"{name} did not complete {place}: {why.rstrip('.')}."
            await journal.finish(serial, None, trouble)
            raise unknown(trouble) from error
        await journal.finish(serial, answer, None)
        return answer

    async def _send(self, command: Command, port: Port, *, is_checked: bool) -> str:
        try:
            return await self._try(command, port, is_checked=is_checked)
        except OSError:
            if not command.idempotent:
                raise
        return await self._try(command, port, is_checked=False)

    async def _try(self, command: Command, port: Port, *, is_checked: bool) -> str:
        if not is_checked:
            await self.fence()
            await port.prepare(self.instrument.resource, self.timeout)
        return await port.say(command, self.instrument, self.timeout)


def unknown(trouble: str | None) -> CommandUnknown:
    what = trouble or "The broker stopped while it sent this."
    return CommandUnknown(f"{what} It may have taken effect, and is not sent again. Read the device's state.")
