"""A manifest that has passed every check, or a stored one in which the devices that fail a check are withheld."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from difflib import get_close_matches
from functools import cached_property, lru_cache
from ipaddress import ip_interface, ip_network
from operator import attrgetter

from bedkeeper.api.inventory.v1.assignment_pb2 import ApprovedChange, AssignedDevice, RunnerSettings
from bedkeeper.api.inventory.v1.bed_pb2 import Access, Observation, Protocol
from bedkeeper.api.inventory.v1.instrument_pb2 import Instrument
from bedkeeper.contract import device_types, keys
from bedkeeper.contract.agent_gateways import agent_executor
from bedkeeper.contract.device_types import SPELLINGS, squeezed
from bedkeeper.contract.instrument_resources import endpoint_of
from bedkeeper.contract.labels import Labels
from bedkeeper.errors import NotFound
from bedkeeper_inventory.addresses import (
    Address,
    AddressSet,
    Interval,
    Network,
    address_number,
    interval_of,
    network_and_broadcast,
)
from bedkeeper_inventory.manifest.builds import Builds
from bedkeeper_inventory.manifest.nodes import nearest
from bedkeeper_inventory.manifest.report import quoted
from bedkeeper_inventory.policy.model import Pool

LOAD_BALANCER, ROUTER, CLIENT, SERVER, CONSOLE = NETWORK_TYPES = device_types.NETWORK_TYPES
_LINK_LOCAL_PREFIX = 16
# The change that an upgrade applies, as in the definition of an agent's gateways.
UPGRADE_CHANGE = "install-build"


@lru_cache(maxsize=1024)
def network_type_near(kind: str) -> str:
    """The network type that another type may be a slip for, as "loadbalancers" is and "servo" is not. Else empty."""
    close = [] if kind in NETWORK_TYPES else get_close_matches(squeezed(kind), SPELLINGS, n=1, cutoff=0.82)
    return SPELLINGS[close[0]] if close else ""


def place_of(instrument: Instrument) -> str:
    """What its broker opens, the same however the manifest spells it. With the broker, unless any could reach it."""
    endpoint = endpoint_of(instrument.resource)
    return f"{instrument.broker} {endpoint}" if endpoint.is_local else str(endpoint)


def normalised_resource(instrument: Instrument) -> str:
    """Its place and, on CAN, its frame ids."""
    ids = f" {instrument.first_frame_id:#x}-{instrument.last_frame_id:#x}" if instrument.resource.can else ""
    return place_of(instrument) + ids


@dataclass(frozen=True, slots=True)
class Interface:
    address: Address
    subnet: Network


@dataclass(frozen=True, slots=True)
class Port:
    """An entry of a device's `interfaces` that has a name."""

    name: str
    interfaces: tuple[Interface, ...]
    link: str = ""
    vlan: int = 0


@dataclass(frozen=True, slots=True)
class Management:
    # A host name, or the address as text.
    host: str = ""
    address: Address | None = None
    # If the manifest gives a prefix length.
    subnet: Network | None = None


@dataclass(frozen=True, slots=True)
class Device:
    name: str
    type: str
    product: str
    build: str
    base: str
    interfaces: tuple[Interface, ...]
    channels: tuple[str, ...]
    access: Access.ValueType
    labels: Labels
    # "bed/<bed>/" or "shared/".
    key_prefix: str
    # By folded channel, or under "" if it has none.
    instruments: Mapping[str, Instrument]
    # Addresses under its `interfaces` that are not in `interfaces` here, such as a gateway's or one with no prefix.
    mentioned: tuple[Address, ...] = ()
    ports: tuple[Port, ...] = ()
    management: Management = Management()
    # Those of its bed, or of every bed that uses it. Any of them may be on it, or not.
    floating: tuple[Address, ...] = ()
    observed_build: Observation | None = None
    observed_addresses: Observation | None = None
    # The build of a successful upgrade, until a publish changes `installed`.
    upgraded_to: str = ""
    # Why nobody knows its build, whatever is declared or was observed. Usually empty.
    build_doubt: str = ""
    # Why no booking takes it and no broker serves it, in whole sentences. Empty for a device that is in use as usual.
    withheld: str = ""
    # The agent that serves it, and how that agent reaches it.
    agent: str = ""
    served: AssignedDevice | None = None

    @property
    def is_observed(self) -> bool:
        return self.observed_build is not None and not self.observed_build.stale

    @property
    def known_builds(self) -> tuple[str, ...]:
        """An observation outranks the declaration. A probe may read several, as on a device with two boards."""
        if self.observed_build and self.is_observed:
            return tuple(self.observed_build.values)
        return (self.build,) if self.build and not self.build_doubt else ()

    @property
    def undeclared_addresses(self) -> frozenset[Address]:
        """Seen on it, and not seen gone since. A stale observation counts too."""
        if self.observed_addresses is None:
            return frozenset()
        seen = frozenset(ip_interface(value).ip for value in self.observed_addresses.values)
        return seen.difference((each.address for each in self.interfaces), self.floating, [self.management.address])

    @property
    def kind(self) -> str:
        """The type as needs compare it."""
        return keys.fold(self.type)

    @property
    def path(self) -> str:
        """Its key, or what the keys of its channels begin with."""
        return self.key_prefix + keys.fold(self.name)

    @property
    def keys(self) -> tuple[str, ...]:
        return tuple(f"{self.path}/{keys.fold(channel)}" for channel in self.channels) or (self.path,)

    @property
    def resources(self) -> frozenset[str]:
        """The normalised resources of its connection. They stay the same when the device is renamed or moved."""
        return frozenset(map(normalised_resource, self.instruments.values()))


@dataclass(frozen=True, slots=True)
class Service:
    host: str
    address: Address
    protocol: Protocol.ValueType
    port: int


@dataclass(frozen=True, slots=True)
class Probed:
    """What the last probes through a gateway that runs alone showed."""

    at: datetime
    # Why one could not reach a device, and when the first of the failures in a row was.
    failure: str = ""
    failing_since: datetime | None = None
    # The bed has been passed over for long enough since.
    is_retry_due: bool = False


@dataclass(frozen=True, slots=True)
class Bed:
    name: str
    # Its own, and then the shared ones that it uses, each with only the channels that it uses.
    devices: tuple[Device, ...]
    services: tuple[Service, ...]
    reserved: tuple[Interval, ...]
    labels: Labels
    executor: str
    # The agent that it names, even one that has nothing to reach there.
    agent: str = ""
    changes: Mapping[str, ApprovedChange] = field(default_factory=dict)
    runner: RunnerSettings | None = None
    # When its agent was last seen, if that is absent.
    agent_absent_since: datetime | None = None
    probed: Probed | None = None
    # Folded. Empty for the network of all the beds that name none.
    network: str = ""
    floating: tuple[Address, ...] = ()

    @property
    def is_in_doubt(self) -> bool:
        """Whether a request by need passes it over."""
        return bool(self.agent_absent_since or (self.probed and self.probed.failure and not self.probed.is_retry_due))

    @property
    def serving_agent(self) -> str:
        return self.agent if any(device.agent == self.agent for device in self.devices) else ""

    @property
    def job_executor(self) -> str:
        """The folded name of what runs its jobs: the executor that it names, or else its agent's. Empty if neither."""
        if self.executor:
            return keys.fold(self.executor).removeprefix("doc:")
        return agent_executor(self.agent) if self.agent and self.serving_agent else ""

    @property
    def may_be_upgraded(self) -> bool:
        """The changes of a gateway that runs alone are not in the manifest, so it may have one."""
        return bool(self.executor) or UPGRADE_CHANGE in self.changes

    @property
    def subnets(self) -> list[Network]:
        """Without a link-local one that stands for several links: its addresses are on ports, or repeat."""
        subnets = dict.fromkeys(interface.subnet for device in self.devices for interface in device.interfaces)
        return [each for each in subnets if not (each.network_address.is_link_local and self._is_per_link(each))]

    def _is_per_link(self, subnet: Network) -> bool:
        addresses = [each.address for device in self.devices for each in device.interfaces if each.subnet == subnet]
        on_ports = (each.subnet for device in self.devices for port in device.ports for each in port.interfaces)
        # An IPv4 link that is numbered from 169.254.0.0/16, as tunnels are, has a narrower subnet of its own.
        is_general = subnet.version == 6 or subnet.prefixlen == _LINK_LOCAL_PREFIX
        return len(set(addresses)) < len(addresses) or (is_general and subnet in on_ports)

    @property
    def management_subnets(self) -> list[Network]:
        """An address with no prefix length is in the narrowest of the bed's subnets that has it, or else by itself."""
        found = []
        for each in (device.management for device in self.devices):
            if each.address is not None:
                around = (subnet for subnet in self.subnets if each.address in subnet)
                found.append(each.subnet or max(around, key=attrgetter("prefixlen"), default=ip_network(each.address)))
        return found


@dataclass(frozen=True)
class Manifest:
    # By folded name, in that order.
    beds: Mapping[str, Bed]
    shared: tuple[Device, ...]
    # The folded names of the executors whose definitions claim that results belong to their dispatch.
    certified: frozenset[str] = frozenset()
    # When each absent agent was last seen.
    absent_agents: Mapping[str, datetime] = field(default_factory=dict)
    # By network: addresses that a probe has seen on a device, where the manifest does not give them to it.
    in_use: Mapping[str, AddressSet] = field(default_factory=dict, compare=False)
    # The policy's pools, by the folded name of each bed that is in one.
    pools_by_bed: Mapping[str, Sequence[Pool]] = field(default_factory=dict)
    _pools: dict[tuple[str, Network], AddressSet] = field(default_factory=dict, compare=False, repr=False)
    _never_handed_out: dict[str, AddressSet] = field(default_factory=dict, compare=False, repr=False)

    def bed(self, name: str) -> Bed:
        if bed := self.beds.get(keys.fold(name)):
            return bed
        suggestion = nearest(keys.fold(name), self.beds)
        raise NotFound(f"There is no bed {quoted(name)}. {suggestion}`bedkeeper bed list` shows them all.")

    @property
    def devices(self) -> Iterable[Device]:
        yield from self.shared
        for bed in self.beds.values():
            yield from (device for device in bed.devices if device.key_prefix != keys.SHARED)

    def observed(
        self,
        beds: Mapping[str, Bed],
        shared: tuple[Device, ...],
        certified: frozenset[str],
        absent_agents: Mapping[str, datetime],
    ) -> "Manifest":
        """A copy with these beds replaced. It keeps what has been worked out from the declarations alone."""
        copy = replace(
            self, beds={**self.beds, **beds}, shared=shared, certified=certified, absent_agents=absent_agents
        )
        return copy._with_declared_facts_of(self)

    def with_in_use(self, in_use: Mapping[str, AddressSet]) -> "Manifest":
        return replace(self, in_use=in_use)._with_declared_facts_of(self)

    def _with_declared_facts_of(self, other: "Manifest") -> "Manifest":
        known = vars(other)
        vars(self).update(
            {
                name: known[name]
                for name in ("device_keys", "builds", "_beds_by_network", "_networks_of_shared")
                if name in known
            }
        )
        return self

    def withholding(self, reasons: Mapping[str, str]) -> "Manifest":
        """A copy in which the devices with these paths are withheld, each for its reason."""

        def marked(devices: tuple[Device, ...]) -> tuple[Device, ...]:
            return tuple(replace(d, withheld=reasons[d.path]) if d.path in reasons else d for d in devices)

        if not reasons:
            return self
        beds = {name: replace(bed, devices=marked(bed.devices)) for name, bed in self.beds.items()}
        return replace(self, beds=beds, shared=marked(self.shared))

    @cached_property
    def withheld(self) -> Mapping[str, Device]:
        """The devices that are withheld, under each of their keys."""
        return {key: device for device in self.devices if device.withheld for key in device.keys}

    @cached_property
    def device_keys(self) -> frozenset[str]:
        return frozenset(key for device in self.devices for key in device.keys)

    @cached_property
    def instruments(self) -> Mapping[str, Instrument]:
        """Under each of their names. A channel needs no naming where a bed has or uses only that one."""
        by_key: dict[str, Instrument] = {}
        owners = [*((name, bed.devices) for name, bed in self.beds.items()), ("shared", self.shared)]
        for owner, device in ((owner, each) for owner, devices in owners for each in devices if each.instruments):
            name = f"{owner}/{keys.fold(device.name)}"
            for key, channel in zip(device.keys, map(keys.fold, device.channels or ("",)), strict=True):
                if key not in by_key:
                    by_key[key] = Instrument(key=key, access=device.access, names=[key.removeprefix(keys.BED)])
                    by_key[key].MergeFrom(device.instruments[channel])
                names = [f"{name}/{channel}"] * bool(channel) + [name] * (len(device.channels) < 2)
                by_key[key].names.extend(each for each in names if each != by_key[key].names[0])
        return {name: instrument for instrument in by_key.values() for name in instrument.names}

    @cached_property
    def builds(self) -> Builds:
        return Builds((keys.fold(d.build), keys.fold(d.base)) for d in self.devices if d.build and d.base)

    @cached_property
    def _beds_by_network(self) -> Mapping[str, list[str]]:
        found = defaultdict(list)
        for name, bed in self.beds.items():
            found[bed.network].append(name)
        return dict(found)

    @cached_property
    def _networks_of_shared(self) -> Mapping[str, set[str]]:
        found = defaultdict(set)
        for bed in self.beds.values():
            for device in bed.devices:
                if device.key_prefix == keys.SHARED:
                    found[device.path].add(bed.network)
        return dict(found)

    def networks_of(self, device: Device) -> Collection[str]:
        """A shared device is on those of the beds that use it. One that no bed uses could be on any."""
        if device.key_prefix == keys.SHARED:
            return self._networks_of_shared.get(device.path, self._beds_by_network.keys())
        return (self.beds[keys.bed_of(device.key_prefix)].network,)

    def devices_on(self, network: str) -> Iterable[Device]:
        yield from (device for device in self.shared if network in self.networks_of(device))
        for name in self._beds_by_network.get(network, ()):
            yield from (device for device in self.beds[name].devices if device.key_prefix != keys.SHARED)

    def never_handed_out(self, network: str = "") -> AddressSet:
        """All that the beds of a network use or reserve, as they may share wires."""
        if network not in self._never_handed_out:
            beds = [self.beds[name] for name in self._beds_by_network.get(network, ())]
            self._never_handed_out[network] = _declared_addresses(beds, list(self.devices_on(network)))
        return self._never_handed_out[network]

    def in_use_on(self, network: str) -> AddressSet:
        return self.in_use.get(network) or AddressSet()

    def pool(self, subnet: Network, network: str = "") -> AddressSet:
        """The subnet's addresses that may be leased."""
        if (network, subnet) not in self._pools:
            self._pools[network, subnet] = AddressSet(self.never_handed_out(network).gaps(interval_of(subnet)))
        pool, in_use = self._pools[network, subnet], self.in_use_on(network)
        return pool.without(in_use) if in_use.overlaps(interval_of(subnet)) else pool


def _declared_addresses(beds: Collection[Bed], devices: Collection[Device]) -> AddressSet:
    interfaces = [interface for device in devices for interface in device.interfaces]
    used = [interface.address for interface in interfaces]
    used += [address for device in devices for address in device.mentioned]
    used += [device.management.address for device in devices if device.management.address is not None]
    used += [service.address for bed in beds for service in bed.services]
    used += [address for bed in beds for address in bed.floating]
    intervals = [(number, number) for number in map(address_number, used)]
    intervals += [edge for subnet in {each.subnet for each in interfaces} for edge in network_and_broadcast(subnet)]
    intervals += [interval_of(device.management.subnet) for device in devices if device.management.subnet]
    intervals += [interval_of(subnet) for bed in beds for subnet in bed.management_subnets]
    return AddressSet(intervals + [interval for bed in beds for interval in bed.reserved])
