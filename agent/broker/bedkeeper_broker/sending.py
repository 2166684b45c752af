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
from bedkeeper_broker.open_resources import OpenResource
from bedkeeper_broker.protocol import Exchange

# More could not reach the caller.
_LONGEST_ANSWER = MAX_MESSAGE_BYTES // 2


async def _needs_no_lease() -> None:
    return None


@dataclass(frozen=True)
class PreparedOperation:
    instrument: Instrument
    commands: Sequence[Command]
    timeout: timedelta
    # Its entry in the journal.
    operation: Operation
    digest: str
    # Raises unless a command may be sent now. Gives the fencing token.
    fence: Callable[[], Awaitable[int | None]] = _needs_no_lease
    # A device that is out of sync may still obey, so a safe state is sent anyway, but does not count as done.
    is_safe_state: bool = False

    async def send_to(self, open_resource: OpenResource, journal: Journal) -> ExecuteResponse:
        """Any error but CommandUnknown means that no command was sent."""
        await self.fence()  # First, since the last holder's safe state may need the resource.
        async with open_resource.exclusive_use(self.instrument.resource):
            return await self._send_all(open_resource, journal)

    async def _send_all(self, open_resource: OpenResource, journal: Journal) -> ExecuteResponse:
        name, sync_error = self.instrument.names[0], ""
        try:
            await open_resource.prepare(self._exchange(self.commands[0]))
        except OSError as error:
            if not (self.is_safe_state and isinstance(error, TimeoutError)):
                raise DeviceUnavailable(
                    f"Cannot use {name}: {error}. Nothing was sent. The broker keeps trying to reach it.",
                    key=self.instrument.key,
                ) from error
            sync_error = str(error)
        token = await self.fence()  # Waiting for the resource, and resynchronising, can take long.
        self.operation.commands[:] = [command.text for command in self.commands]
        serial = await journal.begin(self.operation, digest=self.digest, key=self.instrument.key, token=token)
        answer = ExecuteResponse()
        try:
            if sync_error:
                for command in self.commands:
                    with suppress(TimeoutError):
                        await open_resource.send(self._exchange(command))
                raise OSError(sync_error)
            for command in self.commands:
                reply = await self._send(command, open_resource, is_checked=not answer.replies)
                if answer.ByteSize() + len(reply) > _LONGEST_ANSWER:
                    raise OSError(f"its replies are over {_LONGEST_ANSWER:,} bytes in all")
                answer.replies.append("" if command.wants_bytes else reply.decode(errors="backslashreplace"))
                if command.wants_bytes:
                    answer.data.append(reply)
        except (OSError, BedkeeperError) as error:
            why = f"no reply in {format_duration(self.timeout)}" if isinstance(error, TimeoutError) else str(error)
            which = f"command {len(answer.replies) + 1} of {len(self.commands)}" if self.commands[1:] else "the command"
            trouble = f"{name} did not complete {which}: {why.rstrip('.')}."
            await journal.finish(serial, None, trouble)
            raise command_unknown(trouble) from error
        await journal.finish(serial, answer, None)
        return answer

    async def _send(self, command: Command, open_resource: OpenResource, *, is_checked: bool) -> bytes:
        try:
            return await self._try(command, open_resource, is_checked=is_checked)
        except OSError:
            if not command.idempotent:
                raise
        return await self._try(command, open_resource, is_checked=False)

    async def _try(self, command: Command, open_resource: OpenResource, *, is_checked: bool) -> bytes:
        if not is_checked:
            await open_resource.prepare(self._exchange(command))
            await self.fence()
        return await open_resource.send(self._exchange(command))

    def _exchange(self, command: Command) -> Exchange:
        return Exchange(command, self.instrument, self.timeout.total_seconds(), self.operation.user)


def command_unknown(trouble: str | None) -> CommandUnknown:
    what = trouble or "The broker stopped while it sent this."
    return CommandUnknown(f"{what} It may have taken effect, and is not sent again. Read the device's state.")
