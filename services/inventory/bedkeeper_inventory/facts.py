"""What follows from a manifest, a bed and a lease view."""

import shlex
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from ipaddress import ip_address

from bedkeeper.api.inventory.v1 import bed_pb2 as api
from bedkeeper.contract import keys
from bedkeeper.contract.key_states import is_free
from bedkeeper.contract.labels import label_lists, label_texts
from bedkeeper.errors import InvalidArgument
from bedkeeper_inventory.addresses import (
    Address,
    AddressSet,
    Network,
    address_at,
    address_in,
    address_number,
    interval_of,
    key_prefixes,
)
from bedkeeper_inventory.manifest import model
from bedkeeper_inventory.manifest.model import Bed, Device, Interface, Manifest
from bedkeeper_inventory.manifest.report import quoted
from bedkeeper_inventory.ranking import LeaseView

_MAX_PREFIXES = 1000
_TRIGGERS = (model.CLIENT, model.ROUTER)


class _InterfaceIndex:
    """Finds the interfaces of some devices by subnet."""

    def __init__(self, devices: Iterable[Device]) -> None:
        wired = [(address_number(interface.address), d, interface) for d in devices for interface in d.interfaces]
        self._wired = sorted(wired, key=lambda each: each[0])
        self._numbers = [each[0] for each in self._wired]

    def on(self, subnet: Network) -> list[tuple[Device, Interface]]:
        first, last = interval_of(subnet)
        return [each[1:] for each in self._wired[bisect_left(self._numbers, first) : bisect_right(self._numbers, last)]]


def first_listener_subnet(bed: Bed) -> Network | None:
    triggers = _InterfaceIndex(device for device in bed.devices if device.type in _TRIGGERS)
    return next((interface.subnet for _, interface in _balancer_interfaces(bed) if triggers.on(interface.subnet)), None)


def device_scope(bed: Bed) -> list[str]:
    """Prefixes of the keys of the bed's devices, its own first."""
    return [keys.bed_prefix(bed.name), *(device.path for device in bed.devices if device.key_prefix == keys.SHARED)]


def scope(bed: Bed) -> list[str]:
    """Prefixes of the keys whose states the bed's facts read."""
    own, *shared = device_scope(bed)
    blocks = [prefix for subnet in bed.subnets for prefix in key_prefixes(subnet, bed.network)]
    prefixes = list(dict.fromkeys(shared + blocks))
    return [own, *(prefixes if len(prefixes) < _MAX_PREFIXES else [keys.SHARED, keys.ADDRESS])]


def declared_facts(bed: Bed) -> api.BedFacts:
    """The facts that need no lease view."""
    members = _InterfaceIndex(bed.devices)
    triggers = _InterfaceIndex(device for device in bed.devices if device.type in _TRIGGERS)
    management = AddressSet(map(interval_of, bed.management_subnets))
    facts = api.BedFacts(
        bed=bed.name,
        labels=label_texts(bed.labels),
        label_lists=label_lists(bed.labels),
        executor=bed.executor,
        agent=bed.serving_agent,
        devices=map(device_message, bed.devices),
        subnets=[
            api.Subnet(
                subnet=str(subnet),
                members=[_interface(*each) for each in members.on(subnet)],
                is_management=not management.gaps(interval_of(subnet)),
            )
            for subnet in bed.subnets
        ],
        network=bed.network,
        floating=map(str, bed.floating),
        links=_links(bed),
        backends=_backends(bed),
        unknowns=[_unaddressed(d) for d in bed.devices if d.type in model.NETWORK_TYPES and not d.interfaces],
    )
    facts.unknowns.extend(withheld_devices(bed.devices))
    facts.unknowns.extend(_unknown_build(bed, device) for device in bed.devices if device.build_doubt)
    for device, interface in _balancer_interfaces(bed):
        at = _interface(device, interface)
        if found := [_interface(*each) for each in triggers.on(interface.subnet)]:
            facts.listeners.add(device=at.device, address=at.address, subnet=at.subnet, triggers=found)
        else:
            facts.blind.append(at)
    return facts


def bed_facts(manifest: Manifest, bed: Bed, view: LeaseView) -> api.BedFacts:
    facts = declared_facts(bed)
    within = AddressSet(map(interval_of, bed.subnets))
    allocated = {key: address for key, address in _addresses_held(bed, view).items() if address in within}
    seen = _seen_in_use(manifest, bed)
    held = AddressSet((number, number) for number in map(address_number, allocated.values()))
    for message, subnet in zip(facts.subnets, bed.subnets, strict=True):
        free = manifest.pool(subnet, bed.network).without(held)
        message.in_use.extend(
            api.Interface(device=_named_from(bed, device), address=str(address), subnet=str(subnet))
            for address, device in seen.items()
            if address in subnet
        )
        message.free_count = str(free.size)
        message.first_free = str(address_at(free.intervals[0][0])) if free.intervals else ""
    prefix = keys.bed_prefix(bed.name)
    own = {key for device in bed.devices for key in device.keys} | {key for key in view if key.startswith(prefix)}
    facts.unknowns.extend(dropped_keys(manifest, (key for key in own & view.keys() if not is_free(view[key]))))
    facts.key_states.extend(view[key] for key in sorted((own | allocated.keys()) & view.keys()))
    return facts


def dropped_keys(manifest: Manifest, held: Iterable[str]) -> list[api.Unknown]:
    return [
        api.Unknown(
            kind=api.UNKNOWN_KIND_KEY_NOT_IN_MANIFEST,
            subject=key,
            missing_fact="It is still held, pinned or frozen, but the manifest no longer says which device it is.",
            next_action="Have it released or thawed, or put the device back in the manifest.",
        )
        for key in sorted(set(held) - manifest.device_keys)
        if key.startswith(keys.DEVICES)
    ]


def withheld_devices(devices: Iterable[Device]) -> list[api.Unknown]:
    return [
        api.Unknown(
            kind=api.UNKNOWN_KIND_DEVICE_WITHHELD,
            subject=device.path.removeprefix(keys.BED),
            missing_fact=f"It is withheld, so nobody can book or use it. {device.withheld}",
            next_action="An admin must publish a corrected manifest.",
        )
        for device in devices
        if device.withheld
    ]


def resolve(manifest: Manifest, bed: Bed, view: LeaseView, typed: Iterable[str]) -> Iterator[api.AddressResolution]:
    seen = _seen_in_use(manifest, bed)
    devices = {interface.address: device.name for device in bed.devices for interface in device.interfaces}
    managed = {device.management.address: device.name for device in bed.devices}
    leases = {address: view[key].lease_id for key, address in _addresses_held(bed, view).items()}
    narrowest_first = sorted(bed.subnets, key=lambda subnet: -subnet.prefixlen)
    for text in typed:
        try:
            address = ip_address(text.strip())
        except ValueError as error:
            raise InvalidArgument(f"{quoted(text)} is not an IP address. Write it like 192.0.2.10.") from error
        subnet = next((subnet for subnet in narrowest_first if address in subnet), None)
        services = [_service(service) for service in bed.services if service.address == address]
        kinds = {
            api.ADDRESS_KIND_MANAGEMENT: address in managed,
            api.ADDRESS_KIND_FLOATING: address in bed.floating,
            api.ADDRESS_KIND_UNREACHABLE: subnet is None,
            api.ADDRESS_KIND_DEVICE: address in devices,
            api.ADDRESS_KIND_SERVICE: bool(services),
            api.ADDRESS_KIND_ALLOCATION: address in leases,
            api.ADDRESS_KIND_IN_USE: address in seen,
        }
        host = services[0].device if services else _named_from(bed, seen[address]) if address in seen else ""
        yield api.AddressResolution(
            address=str(address),
            kind=next((kind for kind, holds in kinds.items() if holds), api.ADDRESS_KIND_REACHABLE),
            subnet=str(subnet or ""),
            device=managed.get(address) or devices.get(address, host),
            services=services,
            lease_id=leases.get(address, "") if subnet else "",
        )


def device_message(device: Device) -> api.Device:
    return api.Device(
        name=device.name,
        type=device.type,
        product=device.product,
        build=device.build,
        base=device.base,
        build_source=api.BUILD_SOURCE_DECLARED if device.build else api.BUILD_SOURCE_UNSPECIFIED,
        addresses=_with_prefixes(device.interfaces),
        interfaces=[
            api.NamedInterface(
                name=port.name, addresses=_with_prefixes(port.interfaces), link=port.link, vlan=port.vlan
            )
            for port in device.ports
        ],
        management=device.management.host,
        floating=map(str, device.floating),
        channels=device.channels,
        access=device.access,
        shared=device.key_prefix == keys.SHARED,
        labels=label_texts(device.labels),
        label_lists=label_lists(device.labels),
        keys=device.keys,
        observed_build=device.observed_build,
        observed_addresses=device.observed_addresses,
        upgraded_to=device.upgraded_to,
        build_doubt=device.build_doubt,
        agent=device.agent,
        has_ssh=bool(device.served and device.served.HasField("ssh")),
        has_console=bool(device.served and device.served.HasField("console")),
        has_power=bool(device.served and device.served.HasField("power")),
        has_connection=bool(device.instruments),
    )


def _with_prefixes(interfaces: Iterable[Interface]) -> list[str]:
    return [f"{each.address}/{each.subnet.prefixlen}" for each in interfaces]


def _links(bed: Bed) -> Iterable[api.Link]:
    links: dict[str, api.Link] = {}
    for device in bed.devices:
        for port in (port for port in device.ports if port.link):
            link = links.setdefault(keys.fold(port.link), api.Link(name=port.link))
            link.ends.add(device=device.name, interface=port.name, vlan=port.vlan)
    return links.values()


def _addresses_held(bed: Bed, view: LeaseView) -> dict[str, Address]:
    return {key: address for key in view if (address := address_in(key)) and keys.network_of(key) == bed.network}


def _seen_in_use(manifest: Manifest, bed: Bed) -> dict[Address, Device]:
    """In order. On any device of the bed's network, as beds may share wires."""
    within = AddressSet(map(interval_of, bed.subnets))
    is_any_seen = any(map(manifest.in_use_on(bed.network).overlaps, within.intervals))
    devices = manifest.devices_on(bed.network) if is_any_seen else ()
    seen = [(address, device) for device in devices for address in device.undeclared_addresses if address in within]
    return dict(sorted(seen, key=lambda each: address_number(each[0])))


def _named_from(bed: Bed, device: Device) -> str:
    return device.name if device.key_prefix == keys.bed_prefix(bed.name) else device.path.removeprefix(keys.BED)


def _unknown_build(bed: Bed, device: Device) -> api.Unknown:
    return api.Unknown(
        kind=api.UNKNOWN_KIND_BUILD,
        subject=device.name,
        missing_fact=f"Its build is unknown, and matches none that is asked for. {device.build_doubt}",
        next_action=f"Read it with `bedkeeper observe {shlex.quote(bed.name)}`, or publish another `installed` for it.",
    )


def _balancer_interfaces(bed: Bed) -> Iterator[tuple[Device, Interface]]:
    return _traffic_interfaces(bed, model.LOAD_BALANCER)


def _traffic_interfaces(bed: Bed, device_type: str) -> Iterator[tuple[Device, Interface]]:
    """Not those for management, or with an address that means something on one link only."""
    subnets, management = set(bed.subnets), AddressSet(map(interval_of, bed.management_subnets))
    wired = ((device, each) for device in bed.devices if device.type == device_type for each in device.interfaces)
    return ((device, each) for device, each in wired if each.subnet in subnets and each.address not in management)


def _interface(device: Device, interface: Interface) -> api.Interface:
    return api.Interface(device=device.name, address=str(interface.address), subnet=str(interface.subnet))


def _service(service: model.Service) -> api.Backend:
    return api.Backend(device=service.host, address=str(service.address), protocol=service.protocol, port=service.port)


def _backends(bed: Bed) -> list[api.Backend]:
    served = {service.address for service in bed.services}
    return [*map(_service, bed.services)] + [
        api.Backend(device=device.name, address=str(interface.address))
        for device, interface in _traffic_interfaces(bed, model.SERVER)
        if interface.address not in served
    ]


def _unaddressed(device: Device) -> api.Unknown:
    return api.Unknown(
        kind=api.UNKNOWN_KIND_DEVICE_WITHOUT_ADDRESS,
        subject=device.name,
        missing_fact=f"The manifest gives this {device.type} no address.",
        next_action="Add its ipv4 or ipv6 addresses to the manifest.",
    )
