"""Logins to devices, and the record of their use. Both come from the devices' agents."""

import heapq
from collections.abc import Iterable, Iterator, Mapping
from datetime import timedelta
from typing import TYPE_CHECKING

from bedkeeper.api.agent.v1 import login_service_pb2 as api
from bedkeeper.api.inventory.v1.bed_pb2 import BedFacts, Device
from bedkeeper.api.leases.v1.lease_pb2 import Lease
from bedkeeper.api.orchestrator.v1.orchestrator_service_pb2 import GetBedRequest, GetBedResponse
from bedkeeper.contract.keys import fold
from bedkeeper.contract.lease_words import is_on, label_on
from bedkeeper.errors import InvalidArgument, NotFound
from bedkeeper.transport.connection import Connection

if TYPE_CHECKING:
    from bedkeeper.resources.leases import Leases

_ONE_TRY = timedelta(seconds=5)


def logins_from(
    connection: Connection, lease_id: str, bed: str, agent: str, is_urgent: bool
) -> Mapping[str, api.Login]:
    """If `is_urgent`, it tries only once."""
    request = api.GetLoginsRequest(lease_id=lease_id, bed=bed)
    if is_urgent:
        answer: api.GetLoginsResponse = connection.once(request, _ONE_TRY, agent=agent)
        return answer.logins
    return connection.call(request, api.GetLoginsResponse, agent=agent).logins


class Logins:
    """For the beds that the caller holds now, or that are shared with them."""

    def __init__(self, connection: Connection, leases: "Leases") -> None:
        self._connection, self._leases = connection, leases

    def leases_on(self, bed: str) -> list[Lease]:
        """Several, if the caller has booked its devices separately."""
        if not fold(bed):
            raise InvalidArgument("The bed's name is empty.")
        if not (found := [each for each in self._leases.live(mine=True, with_shared=True) if is_on(each, bed)]):
            raise NotFound(f"You hold no lease on {bed!r}. Book it first, with `bedkeeper book`.")
        return found

    def on_bed(self, bed: str) -> Iterator[tuple[Lease, api.GetLoginsResponse]]:
        """What each of the bed's agents gives for each of the caller's leases."""
        devices = [each for each in self.facts(bed).devices if each.agent and (each.has_ssh or each.has_console)]
        if not devices:
            raise NotFound(f"No device of {bed} has a login. An admin gives it `agent` and `ssh` in the manifest.")
        for lease in self.leases_on(bed):
            for agent in sorted({each.agent for each in devices if _holds(lease, each)}):
                yield lease, self._ask(lease, bed, agent)

    def ssh(self, device: str) -> api.Login:
        """For BED/DEVICE."""
        return self._one(device, "ssh")

    def console(self, device: str) -> api.Login:
        return self._one(device, "console")

    def find(self, device: str) -> tuple[str, Device]:
        """The bed of BED/DEVICE, and what the manifest says of the device."""
        bed, _, name = device.partition("/")
        if not fold(bed) or not fold(name):
            raise InvalidArgument(f"{device!r} is not BED/DEVICE, such as bed-a/lb0.")
        return bed, _named(self.facts(bed).devices, name, bed)

    def holding(self, device: str) -> tuple[Lease, Device]:
        """The caller's lease on BED/DEVICE, and the device."""
        bed, found = self.find(device)
        if not (lease := next((each for each in self.leases_on(bed) if _holds(each, found)), None)):
            raise NotFound(f"Your lease on {bed} does not hold {found.name}.")
        return lease, found

    def facts(self, bed: str) -> BedFacts:
        return self._connection.call(GetBedRequest(bed=bed), GetBedResponse).facts

    def events(self, subject: str) -> Iterator[api.SessionEvent]:
        """What was done on BED or BED/DEVICE, newest first: your own, or for an admin everyone's."""
        bed, _, device = subject.partition("/")
        facts = self.facts(bed)

        def from_agent(agent: str) -> Iterator[api.SessionEvent]:
            request = api.ListSessionEventsRequest(bed=bed, device=device)
            for page in self._connection.pages(request, api.ListSessionEventsResponse, agent=agent):
                yield from page.events

        agents = {facts.agent, *(each.agent for each in facts.devices)} - {""}
        return heapq.merge(*map(from_agent, agents), key=lambda event: -event.at.ToMicroseconds())

    def _one(self, name: str, way: str) -> api.Login:
        lease, device = self.holding(name)
        if not device.agent or not getattr(device, f"has_{way}"):
            raise NotFound(f"{name} has no such login. An admin gives it `agent` and `{way}` in the manifest.")
        answer = self._ask(lease, name.partition("/")[0], device.agent)
        if device.name not in (logins := answer.logins if way == "ssh" else answer.consoles):
            raise NotFound(f"The agent gives no login to {name}. That of a shared device needs all its channels.")
        return logins[device.name]

    def _ask(self, lease: Lease, bed: str, agent: str) -> api.GetLoginsResponse:
        request = api.GetLoginsRequest(lease_id=lease.lease_id, bed=label_on(lease, bed))
        return self._connection.call(request, api.GetLoginsResponse, agent=agent)


def _holds(lease: Lease, device: Device) -> bool:
    return any(key in lease.keys for key in device.keys)


def _named(devices: Iterable[Device], name: str, bed: str) -> Device:
    by_name = {fold(each.name): each for each in devices}
    if fold(name) not in by_name:
        raise NotFound(f"{bed} has no device {name!r}. It has {', '.join(each.name for each in by_name.values())}.")
    return by_name[fold(name)]
