"""Records an operation, sends it, and records how it went."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta

from bedkeeper.api.broker.v1.broker_service_pb2 import Command, ExecuteResponse, Operation
from bedkeeper.api.inventory.v1.instrument_pb2 import Instrument
from bedkeeper.contract.durations import format_duration
from bedkeeper.contract.limits import MAX_MESSAGE_BYTES
from bedkeeper.errors import BedkeeperError, CommandUnknown, DeviceUnavailable
from bedkeeper_broker.journal import Journal
from bedkeeper_broker.open_resources import Port
from bedkeeper_broker.protocols import Exchange

# More could not reach the caller.
_LONGEST_ANSWER = MAX_MESSAGE_BYTES // 2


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
    # A safe state. A device that is behind may still obey, so it is sent all the same, though not counted as done.
    is_urgent: bool = False

    async def through(self, port: Port, journal: Journal) -> ExecuteResponse:
        """Any error but CommandUnknown means that no command was sent."""
        await self.fence()  # Before the turn, which the last holder's safe state may need.
        async with port.turn(self.instrument.resource):
            return await self._in_turn(port, journal)

    async def _in_turn(self, port: Port, journal: Journal) -> ExecuteResponse:
        name, behind = self.instrument.names[0], ""
        try:
            await port.prepare(self._exchange(self.commands[0]))
        except OSError as error:
            if not (self.is_urgent and isinstance(error, TimeoutError)):
                raise DeviceUnavailable(
                    f"Cannot use {name}: {error}. Nothing was sent. The broker keeps trying to reach it.",
                    key=self.instrument.key,
                ) from error
            behind = str(error)
        token = await self.fence()  # Waiting for the turn, and catching up, can take long.
        self.operation.commands[:] = [command.text for command in self.commands]
        serial = await journal.begin(self.operation, digest=self.digest, key=self.instrument.key, token=token)
        answer = ExecuteResponse()
        try:
            if behind:
                for command in self.commands:
                    with suppress(TimeoutError):
                        await port.say(self._exchange(command))
                raise OSError(behind)
            for command in self.commands:
                reply = await self._send(command, port, is_checked=not answer.replies)
                if answer.ByteSize() + len(reply) > _LONGEST_ANSWER:
                    raise OSError(f"its replies are over {_LONGEST_ANSWER:,} bytes in all")
                answer.replies.append("" if command.wants_bytes else reply.decode(errors="backslashreplace"))
                if command.wants_bytes:
                    answer.data.append(reply)
        except (OSError, BedkeeperError) as error:
            why = f"no reply in {format_duration(self.timeout)}" if isinstance(error, TimeoutError) else str(error)
            place = f"command {len(answer.replies) + 1} of {len(self.commands)}" if self.commands[1:] else "the command"
            trouble = f"{name} did not complete {place}: {why.rstrip('.')}."
            await journal.finish(serial, None, trouble)
            raise unknown(trouble) from error
        await journal.finish(serial, answer, None)
        return answer

    async def _send(self, command: Command, port: Port, *, is_checked: bool) -> bytes:
        try:
            return await self._try(command, port, is_checked=is_checked)
        except OSError:
            if not command.idempotent:
                raise
        return await self._try(command, port, is_checked=False)

    async def _try(self, command: Command, port: Port, *, is_checked: bool) -> bytes:
        if not is_checked:
            await port.prepare(self._exchange(command))
            await self.fence()
        return await port.say(self._exchange(command))

    def _exchange(self, command: Command) -> Exchange:
        return Exchange(command, self.instrument, self.timeout.total_seconds(), self.operation.user)


def unknown(trouble: str | None) -> CommandUnknown:
    what = trouble or "The broker stopped while it sent this."
    return CommandUnknown(f"{what} It may have taken effect, and is not sent again. Read the device's state.")
