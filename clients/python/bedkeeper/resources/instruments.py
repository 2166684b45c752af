"""An instrument, through its broker."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from bedkeeper.api.broker.v1 import broker_service_pb2 as api
from bedkeeper.api.broker.v1.broker_service_pb2 import Command
from bedkeeper.contract.limits import DEFAULT_REPLY_TIMEOUT
from bedkeeper.errors import CommandUnknown
from bedkeeper.resources.options import DurationLike, duration_of, timedelta_of
from bedkeeper.transport.connection import CALL_TIMEOUT, Connection

# A command may have to catch up, time out, and do both again.
_WAITS_PER_COMMAND = 4


class Instrument:
    """`CommandUnknown` means that a command may have taken effect. After a `Refused`, none was sent."""

    def __init__(self, connection: Connection, device: str, lease_id: str = "", station: str = "") -> None:
        self._connection = connection
        self._request = api.ExecuteRequest(device=device, lease_id=lease_id, station=station)

    def query(
        self, command: str, *, idempotent: bool = False, timeout: DurationLike | None = None, request_id: str = ""
    ) -> str:
        asked = Command(text=command, expects_reply=True, idempotent=idempotent)
        return self.sequence([asked], timeout=timeout, request_id=request_id)[0]

    def query_bytes(
        self, command: str, *, idempotent: bool = False, timeout: DurationLike | None = None, request_id: str = ""
    ) -> bytes:
        """The data of a binary block or of a CAN frame. Any other reply is given whole, without its terminator."""
        asked = Command(text=command, expects_reply=True, idempotent=idempotent, wants_bytes=True)
        if not (data := self._execute([asked], timeout, request_id).data):
            raise CommandUnknown("The command was sent, but this broker gives no bytes. Ask an admin to upgrade it.")
        return data[0]

    def write(self, command: str, *, idempotent: bool = False, request_id: str = "") -> str:
        """Being sent does not show that the device obeyed. Gives its answer, if the manifest says that it has one."""
        return self.sequence([Command(text=command, idempotent=idempotent)], request_id=request_id)[0]

    def sequence(
        self, commands: Sequence[str | Command], *, timeout: DurationLike | None = None, request_id: str = ""
    ) -> list[str]:
        """With nobody else's command between them. Text with a question mark is a query."""
        return list(self._execute(commands, timeout, request_id).replies)

    def _execute(
        self, commands: Sequence[str | Command], timeout: DurationLike | None, request_id: str
    ) -> api.ExecuteResponse:
        request = api.ExecuteRequest(
            commands=[
                Command(text=each, expects_reply="?" in each) if isinstance(each, str) else each for each in commands
            ],
            timeout=duration_of(timeout),
            request_id=request_id,
        )
        request.MergeFrom(self._request)
        call_timeout = CALL_TIMEOUT + _WAITS_PER_COMMAND * len(commands) * timedelta_of(
            timeout or DEFAULT_REPLY_TIMEOUT
        )
        return self._connection.call(request, api.ExecuteResponse, timeout=call_timeout)

    def operations(self) -> Iterator[api.Operation]:
        """What was sent to it, newest first: your own, or for an admin everyone's."""
        for page in self._connection.pages(
            api.ListOperationsRequest(device=self._request.device), api.ListOperationsResponse
        ):
            yield from page.operations
