"""What a booking gave."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from datetime import datetime, timezone

from bedkeeper.api.agent.v1 import login_service_pb2
from bedkeeper.api.agent.v1.power_service_pb2 import PowerReading, PowerState
from bedkeeper.api.inventory.v1.bed_pb2 import BedFacts, BuildJudgement, Device
from bedkeeper.api.leases.v1.lease_pb2 import Lease
from bedkeeper.api.orchestrator.v1.run_pb2 import Run
from bedkeeper.contract.enums import word_for
from bedkeeper.contract.keys import fold
from bedkeeper.contract.logins_file import read_logins
from bedkeeper.errors import NotAvailableToYou, NotFound
from bedkeeper.logins import Login

# Takes a lease's id, a bed, an agent, and whether to try only once.
AskAgent = Callable[[str, str, str, bool], Mapping[str, login_service_pb2.Login]]
# Takes a lease's id, a bed, a device, an action and a request id.
SendPower = Callable[[str, str, Device, str, str], PowerReading]


class Booking:
    def __init__(
        self,
        run: Run,
        lease: Lease,
        parameters: Mapping[str, str] | None = None,
        build_names: Mapping[str, Sequence[str]] | None = None,
        ask_agent: AskAgent | None = None,
        send_power: SendPower | None = None,
    ) -> None:
        self.run = run
        # As it was when the lab answered.
        self.lease = lease
        # The devices, the addresses with their prefixes, and the facts.
        self.granted = run.result.booking
        # What `--param` gave the command or the job.
        self.parameters = parameters or {}
        # In a job, which cannot ask the lab: for each build on the bed, the folded names that stand for it.
        self.build_names = build_names or {}
        # None for a booking that was read from a file, whose logins are in another.
        self.ask_agent = ask_agent
        self._send_power = send_power
        # In the logins file, the devices of a lease's further beds are BED/DEVICE.
        self._login_prefix = ""

    def __getstate__(self) -> dict[str, object]:
        """A connection cannot go to another process."""
        return vars(self) | {"ask_agent": None, "_send_power": None}

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {', '.join(self.beds)}, lease {self.lease_id}>"

    @property
    def run_id(self) -> str:
        return self.run.run_id

    @property
    def lease_id(self) -> str:
        return self.lease.lease_id

    @property
    def bed(self) -> str:
        return self.granted.bed

    @property
    def beds(self) -> list[str]:
        """The names of all its beds. The first is `bed`, which the other attributes describe."""
        return [each.bed for each in (self.granted, *self.granted.other_beds)]

    def on(self, bed: str) -> Booking:
        """One bed of a lease that has several, with that bed's devices, addresses, facts, logins and power."""
        for number, each in enumerate((self.granted, *self.granted.other_beds)):
            if fold(each.bed) == fold(bed):
                part = Booking(
                    self.run, self.lease, self.parameters, self.build_names, self.ask_agent, self._send_power
                )
                part.granted, part._login_prefix = deepcopy(each), f"{each.bed}/" if number else self._login_prefix
                part.granted.ClearField("other_beds")
                return part
        raise NotFound(f"This lease has no bed {bed!r}. It has {', '.join(self.beds)}.")

    @property
    def expires_at(self) -> datetime:
        return self.lease.expires_at.ToDatetime(timezone.utc)

    @property
    def addresses(self) -> list[str]:
        return [each.address for each in self.granted.addresses]

    @property
    def devices(self) -> list[Device]:
        return list(self.granted.devices)

    @property
    def build(self) -> BuildJudgement:
        return self.granted.build

    @property
    def facts(self) -> BedFacts:
        return self.granted.facts

    def login(self, device: str) -> Login:
        """An SSH login to one of the bed's devices, such as "lb0". It works while the lease lasts."""
        logins: Mapping[str, login_service_pb2.Login]
        if self.ask_agent is None:
            logins = {
                name.removeprefix(self._login_prefix): found
                for name, found in read_logins().items()
                if name.startswith(self._login_prefix)
            }
        else:
            agents = [each.agent for each in self.devices if fold(each.name) == fold(device) and each.agent]
            logins = self.ask_agent(self.lease_id, self.bed, agents[0], False) if agents else {}
        for name, found in logins.items():
            if fold(name) == fold(device):
                return Login(found.host, found.port, found.username, found.password, found.host_key)
        raise NotFound(
            f"There is no login to {device!r} of {self.bed}. The lease must hold it, the manifest must give it `ssh`, "
            "and its agent must be running."
        )

    def power(self, device: str, action: str, *, request_id: str = "") -> str:
        """The action is "on", "off", "cycle" or "status". Gives what the controller reports: "on", "off" or "unknown".

        Raises `CommandUnknown` if the device may have been switched, or a cycle has left it off.
        """
        if self._send_power is None:
            raise NotAvailableToYou(
                f"A job has no token, so it cannot switch {device}. Run this with `bedkeeper exec`."
            )
        for each in self.devices:
            if fold(each.name) == fold(device):
                return word_for(PowerState, self._send_power(self.lease_id, self.bed, each, action, request_id).state)
        raise NotFound(f"This lease holds no device {device!r} of {self.bed}.")
