"""A bed's present state as one user sees it. The rest of this package decides from it."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, tzinfo
from functools import cached_property

from google.protobuf.timestamp_pb2 import Timestamp

from bedkeeper.api.identity.v1.identity_service_pb2 import FEATURE_MAINTENANCE, ROLE_ADMIN, Feature, User
from bedkeeper.api.inventory.v1.bed_pb2 import Device
from bedkeeper.api.leases.v1.lease_pb2 import LEASE_STATE_SUSPENDED, KeyState, Lease
from bedkeeper.api.leases.v1.reservation_pb2 import Reservation
from bedkeeper.api.orchestrator.v1.orchestrator_service_pb2 import GetBedResponse
from bedkeeper.api.orchestrator.v1.wait_pb2 import DetachedWait
from bedkeeper.contract import keys
from bedkeeper.contract.lease_words import is_on
from bedkeeper.contract.shares import is_for
from bedkeeper_web.sentences import clock, for_the_board
from bedkeeper_web.user_request import UserRequest


@dataclass(frozen=True)
class BedView:
    found: GetBedResponse
    me: User
    zone: tzinfo = UTC
    # Those that were granted for this bed. One that has yielded holds no key, so `found` lacks it.
    booked: Sequence[Lease] = ()
    # The user's own, for any bed.
    all_waits: Sequence[DetachedWait] = ()
    # The next ones that have not started.
    reservations: Sequence[Reservation] = ()

    @property
    def name(self) -> str:
        return self.found.facts.bed

    @property
    def devices(self) -> Sequence[Device]:
        return self.found.facts.devices

    @property
    def is_admin(self) -> bool:
        return self.me.role == ROLE_ADMIN

    @property
    def may_maintain(self) -> bool:
        return self.may(FEATURE_MAINTENANCE)

    @cached_property
    def states(self) -> list[KeyState]:
        """Of its devices, its own first."""
        states = (each for each in self.found.facts.key_states if each.key.startswith(keys.DEVICES))
        return sorted(states, key=lambda each: not each.key.startswith(keys.BED))

    @cached_property
    def leases(self) -> list[Lease]:
        """This bed's, with those that have yielded. The user's come first."""
        newest = {each.lease_id: each for each in self.found.leases if self._is_here(each)}
        for lease in self.booked:
            if lease.state == LEASE_STATE_SUSPENDED and lease.version >= newest.get(lease.lease_id, lease).version:
                newest[lease.lease_id] = lease
        return sorted(newest.values(), key=lambda each: not self.is_for_me(each))

    @property
    def leases_elsewhere(self) -> list[Lease]:
        """Other beds', which hold a device that this one shares."""
        return [each for each in self.found.leases if not self._is_here(each)]

    @cached_property
    def waits(self) -> list[DetachedWait]:
        """The user's own that name this bed, or that want any bed and are nearest to this one."""

        def names(wait: DetachedWait) -> list[str]:
            booking = wait.acquire.booking
            return [booking.bed or wait.waiter.label, *booking.other_beds]

        return [each for each in self.all_waits if keys.fold(self.name) in map(keys.fold, names(each))]

    def may(self, feature: Feature.ValueType) -> bool:
        return self.is_admin or feature in self.me.features

    def is_for_me(self, lease: Lease) -> bool:
        return is_for(lease, self.me.name)

    def states_of(self, wanted: Iterable[str]) -> list[KeyState]:
        wanted = set(wanted)
        return [each for each in self.states if each.key in wanted]

    def names_of(self, wanted: Collection[str]) -> list[str]:
        """The devices with these keys. A channel is named with its device."""
        return [name for device in self.devices for key, name in parts_of(device) if key in wanted]

    def holders_of(self, device: Device) -> list[str]:
        holders = (each.holder or "another user" for each in self.states_of(device.keys) if each.lease_id)
        return ["you" if each == self.me.name else each for each in dict.fromkeys(holders)]

    def clock(self, time: Timestamp) -> str:
        return clock(time.ToDatetime(UTC), self.zone)

    def sentence(self, from_the_hub: str) -> str:
        return for_the_board(from_the_hub, self.zone, {})

    def _is_here(self, lease: Lease) -> bool:
        # A maintenance lease keeps its label when the bed is renamed under it.
        return is_on(lease, self.name) or any(key.startswith(keys.bed_prefix(self.name)) for key in lease.keys)


def parts_of(device: Device) -> list[tuple[str, str]]:
    """Each of its keys, with a name such as "psu/CH1"."""
    names = [f"{device.name}/{channel}" for channel in device.channels] or [device.name]
    return list(zip(device.keys, names, strict=True))


def view_for(user_request: UserRequest, bed: str) -> BedView:
    """For an action, which needs neither the leases that have yielded nor the user's waits."""
    return BedView(user_request.lab.bed(bed), user_request.me, user_request.zone)
