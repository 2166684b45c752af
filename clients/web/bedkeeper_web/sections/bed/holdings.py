"""The leases on a bed, and what one user may do with each."""

from dataclasses import dataclass
from ipaddress import ip_address, ip_network

from bedkeeper.api.leases.v1 import lease_pb2 as api
from bedkeeper.contract import keys
from bedkeeper.contract.acting_words import person_words
from bedkeeper.contract.lease_words import labels_of
from bedkeeper_web.lease_standing import actions_on, warnings_of
from bedkeeper_web.sections.bed.view import BedView


@dataclass(frozen=True)
class Holding:
    lease: api.Lease
    title: str
    # What it has of this bed. Empty if that is every device.
    part: list[str]
    # With their prefix lengths.
    addresses: list[str]
    other_beds: list[str]
    # What its users must know before they touch it.
    warnings: list[str]
    # The names of the actions that would work.
    offers: set[str]


def holdings_of(view: BedView) -> list[Holding]:
    every_key = {key for device in view.devices for key in device.keys}
    return [
        Holding(
            lease,
            _title(view, lease),
            [] if every_key.issubset(lease.keys) else view.names_of(lease.keys),
            _addresses(view, lease),
            [label for label in labels_of(lease) if keys.fold(label) != keys.fold(view.name)] if lease.parts else [],
            list(warnings_of(lease, view.states_of(lease.keys), view.me, view.zone)),
            actions_on(lease, view.states_of(lease.keys), view.me),
        )
        for lease in view.leases
    ]


def holder_of(lease: api.Lease) -> str:
    return person_words(lease.holder, lease.acted_by) or "another user"


def _title(view: BedView, lease: api.Lease) -> str:
    kind = "maintenance" if lease.purpose == api.PURPOSE_MAINTENANCE else "lease"
    if lease.holder == view.me.name:
        return f"Your {kind}"
    return f"{lease.holder or 'Another user'}\u2019s {kind}" + (", shared with you" if view.is_for_me(lease) else "")


def _addresses(view: BedView, lease: api.Lease) -> list[str]:
    own = next((each.keys for each in lease.parts if keys.fold(each.label) == keys.fold(view.name)), lease.keys)
    subnets = [ip_network(each.subnet) for each in view.found.facts.subnets]
    found = []
    # An address has a key in each network that its bed has been in.
    for address in dict.fromkeys(ip_address(key.rpartition("/")[2]) for key in own if key.startswith(keys.ADDRESS)):
        lengths = [subnet.prefixlen for subnet in subnets if address in subnet]
        found.append(f"{address}/{max(lengths)}" if lengths else str(address))
    return found
