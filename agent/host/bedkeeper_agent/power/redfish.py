"""A computer system behind a Redfish controller, switched by its ComputerSystem.Reset action."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import timedelta

from bedkeeper.api.agent.v1.power_service_pb2 import PowerReading
from bedkeeper.api.inventory.v1.assignment_pb2 import RedfishPower
from bedkeeper.errors import BedkeeperError, CommandUnknown, DeviceUnavailable
from bedkeeper_agent.power.http import Answer, Controller
from bedkeeper_agent.power.switch import TIME_TO_READ, TIME_TO_SWITCH, Switch, reading, unknown, word

_SYSTEMS = "/redfish/v1/Systems"
_RESET = ("Actions", "#ComputerSystem.Reset")
# In order of preference. A graceful shutdown would need the device's help.
_RESET_TYPES = {True: ("On", "ForceOn"), False: ("ForceOff",)}
_POLL_PERIOD = timedelta(seconds=1)


class Redfish(Switch):
    def __init__(self, power: RedfishPower, password: str, on_logged_in: Callable[[], Awaitable[None]]) -> None:
        login = (power.user, password) if power.user else None
        self._controller = Controller("the Redfish controller", power.url, power.certificate_sha256, login)
        self._system_path = f"{_SYSTEMS}/{power.system}" if power.system else ""
        self._on_logged_in = on_logged_in

    async def turn(self, on: bool, require_allowed: Callable[[], None]) -> None:
        system = await self._system()
        # Many controllers answer a request for the present state with an error.
        if system.at("PowerState") == word(on).title():
            return
        target = self._own_path(system.at(*_RESET, "target"), "reset action")
        body = {"ResetType": await self._reset_type(system, on)}
        try:
            answer = await self._controller.ask("POST", target, TIME_TO_SWITCH, require_allowed, json=body)
        except CommandUnknown:
            if await self._reaches(on):
                return
            raise
        self._controller.require_accepted(answer, _message_in(answer))
        # It answers first, and acts afterwards.
        if not await self._reaches(on):
            raise CommandUnknown(f"It was accepted by {self._controller.name}, which has not reported it done.")

    async def read(self) -> PowerReading:
        if (state := (await self._system()).at("PowerState")) in ("On", "Off"):
            return reading(state == "On")
        return unknown(f"The controller reports the state {str(state)[:40]!r}.")

    async def _reaches(self, on: bool) -> bool:
        give_up_at = time.monotonic() + TIME_TO_SWITCH.total_seconds()
        while time.monotonic() < give_up_at:
            with suppress(BedkeeperError):
                if await self.read() == reading(on):
                    return True
            await asyncio.sleep(_POLL_PERIOD.total_seconds())
        return False

    async def _system(self) -> Answer:
        if not self._system_path:
            members = (await self._get(_SYSTEMS)).at("Members")
            if not (isinstance(members, list) and len(members) == 1 and isinstance(members[0], dict)):
                raise DeviceUnavailable(
                    f"There is not exactly one system in {self._controller.name}. An admin names it as `system`."
                )
            self._system_path = self._own_path(members[0].get("@odata.id"), "system")
        return await self._get(self._system_path)

    async def _reset_type(self, system: Answer, on: bool) -> str:
        allowed = system.at(*_RESET, "ResetType@Redfish.AllowableValues")
        if allowed is None and (path := system.at(*_RESET, "@Redfish.ActionInfo")):
            parameters = (await self._get(self._own_path(path, "list of reset types"))).at("Parameters")
            for each in parameters if isinstance(parameters, list) else ():
                if isinstance(each, dict) and each.get("Name") == "ResetType":
                    allowed = each.get("AllowableValues")
        for each in _RESET_TYPES[on]:
            if not isinstance(allowed, list) or each in allowed:  # A controller need not list them.
                return each
        raise DeviceUnavailable(
            f"The reset type {_RESET_TYPES[on][0]} is not among those of {self._controller.name}: {str(allowed)[:200]}."
        )

    async def _get(self, path: str) -> Answer:
        try:
            answer = await self._controller.ask("GET", path, TIME_TO_READ, headers={"Accept": "application/json"})
            self._controller.require_accepted(answer, _message_in(answer))
        except CommandUnknown as error:
            raise DeviceUnavailable(error.message) from error  # Reading switches nothing.
        await self._on_logged_in()
        return answer

    def _own_path(self, link: object, what: str) -> str:
        """Anything else could lead the password to another host."""
        if not (isinstance(link, str) and link.startswith("/redfish/")):
            raise DeviceUnavailable(f"No {what} is offered by {self._controller.name}.")
        return link


def _message_in(answer: Answer) -> str:
    if answer.status == 401:
        return "It refused the manifest's user or secret."
    return str(answer.at("error", "message") or "")[:300]
