"""A bench supply of the agent's broker, which checks the lease on the supply itself."""

from collections.abc import Awaitable, Callable

from bedkeeper.api.agent.v1.power_service_pb2 import PowerReading
from bedkeeper.api.broker.v1.broker_service_pb2 import Command, ExecuteRequest, ExecuteResponse
from bedkeeper.api.inventory.v1.assignment_pb2 import SupplyPower
from bedkeeper_agent.power.switch import Switch, reading, unknown

_STATES = {"1": True, "+1": True, "ON": True, "0": False, "+0": False, "OFF": False}


class Supply(Switch):
    def __init__(
        self,
        power: SupplyPower,
        address: ExecuteRequest,
        execute: Callable[[ExecuteRequest], Awaitable[ExecuteResponse]],
    ) -> None:
        """`address` has the instrument's name and the lease."""
        self._power, self._address, self._execute = power, address, execute

    async def turn(self, on: bool, require_allowed: Callable[[], None]) -> None:
        commands = self._power.on_commands if on else self._power.off_commands
        require_allowed()
        await self._send(*(Command(text=each, expects_reply=each.endswith("?")) for each in commands))

    async def read(self) -> PowerReading:
        if not self._power.status_query:
            return unknown("The manifest gives this supply no `status` query.")
        [reply] = (await self._send(Command(text=self._power.status_query, expects_reply=True))).replies
        if (is_on := _STATES.get(reply.strip().upper())) is None:
            return unknown(f"The supply answered {reply[:40]!r}.")
        return reading(is_on)

    async def _send(self, *commands: Command) -> ExecuteResponse:
        request = ExecuteRequest(commands=commands)
        request.MergeFrom(self._address)
        return await self._execute(request)
