"""An outlet behind pdudaemon's HTTP listener.

It answers once its driver has run. Debian 12's answers 200 even if that failed, and cannot read an outlet. Later
versions answer 500 both for a bad request and for a driver that failed.
"""

from collections.abc import Callable

from bedkeeper.api.agent.v1.power_service_pb2 import PowerReading
from bedkeeper.api.inventory.v1.assignment_pb2 import PdudaemonPower
from bedkeeper_agent.power.http import Controller
from bedkeeper_agent.power.switch import TIME_TO_READ, TIME_TO_SWITCH, Switch, reading, unknown, word


class Pdudaemon(Switch):
    def __init__(self, power: PdudaemonPower) -> None:
        self._controller = Controller("pdudaemon", power.url)
        self._outlet = {"hostname": power.pdu, "port": power.outlet}

    async def turn(self, on: bool, require_allowed: Callable[[], None]) -> None:
        path = f"/power/control/{word(on)}"
        answer = await self._controller.ask("GET", path, TIME_TO_SWITCH, require_allowed, params=self._outlet)
        self._controller.require_accepted(answer, "It may not know this PDU or outlet. Its log says more.")

    async def read(self) -> PowerReading:
        # Not get-cached-port-state, which may be out of date.
        answer = await self._controller.ask("GET", "/power/control/get-port-state", TIME_TO_READ, params=self._outlet)
        if answer.status == 200 and (state := answer.at("state")) in ("on", "off"):
            return reading(state == "on")
        return unknown("This pdudaemon, or its driver, cannot read the outlet.")
