"""Reads and checks a whole manifest."""

from collections.abc import Container, Mapping, Sequence

from bedkeeper.api.inventory.v1.bed_pb2 import Protocol
from bedkeeper.contract import keys
from bedkeeper.contract.enums import words_of
from bedkeeper_inventory.addresses import Address, AddressSet, Interval, interval_of
from bedkeeper_inventory.manifest import files, trees, typed_secrets
from bedkeeper_inventory.manifest.address_fields import read_address, read_range
from bedkeeper_inventory.manifest.agents import BED_AGENT_KEYS, DeclaredBed, with_agents
from bedkeeper_inventory.manifest.connections import require_own_resources
from bedkeeper_inventory.manifest.devices import DeclaredDevice, read_devices, read_labels, read_uses
from bedkeeper_inventory.manifest.executors import require_own_executors
from bedkeeper_inventory.manifest.model import Bed, Manifest, Service
from bedkeeper_inventory.manifest.networks import read_floating, read_network, with_floating
from bedkeeper_inventory.manifest.nodes import Names, Node, field_name, nearest
from bedkeeper_inventory.manifest.report import Report, quoted

SCHEMA = "test-bed-manifest@1"
BED_KEYS = ("name", "devices", "services", "reserved", "labels", "uses", "executor", "network", "floating")
_PROTOCOLS = words_of(Protocol)
_PORTS = range(1, 65536)
_SUBNETS_SHOWN = 5


def read_manifest(content: bytes, report: Report) -> Manifest:
    """A problem that is reported at a device, or at any of its fields, also withholds that device."""
    trees.require_size(content)
    if not report.is_of_stored_file and typed_secrets.refuse_private_keys(content, report):
        return Manifest({}, ())
    parsed = files.parse(content, report)
    return read_tree(parsed.tree, report) if parsed else Manifest({}, ())


def read_tree(tree: trees.Tree, report: Report) -> Manifest:
    root = Node(tree, report)
    if not _looks_like_a_manifest(root):
        return Manifest({}, ())
    fields = root.fields(("schema", "shared", "beds"))
    if (schema := fields["schema"].text()).lower() != SCHEMA:
        found = f"The schema {quoted(schema)} is unknown." if schema else "The schema is missing."
        fields["schema"].error(found, f"Write 'schema: {SCHEMA}'.")
    if "beds" not in fields:
        fields["beds"].error("The list of beds is missing.", "Add it, as 'beds: []' if the lab has none.")
    shared = read_devices(fields["shared"], keys.SHARED, Names("shared device"))
    reader = _BedReader({keys.fold(each.device.name): each for each in shared})
    beds = [reader.read(item) for item in fields["beds"].items() if item.is_mapping("a bed")]
    by_name = {keys.fold(each.bed.name): each.bed for each in beds}
    declared = shared + reader.devices
    require_own_resources((each.device, each.node) for each in declared)
    manifest = Manifest(dict(sorted(by_name.items())), tuple(each.device for each in shared))
    manifest = with_floating(with_agents(manifest, shared, beds, report))
    return manifest.withholding(require_own_executors(beds) | _reasons_to_withhold(declared, report))


def _reasons_to_withhold(declared: Sequence[DeclaredDevice], report: Report) -> dict[str, str]:
    """The first problem of each device that has one, by the device's path."""
    paths = {each.node.pointer: each.device.path for each in declared} if report.problems else {}
    reasons: dict[str, str] = {}
    for problem in report.problems:
        pointer = problem.pointer
        while pointer and pointer not in paths:
            pointer = pointer.rpartition("/")[0]
        if pointer:
            reasons.setdefault(paths[pointer], f"{problem.message} {problem.fix}")
    return reasons


def _looks_like_a_manifest(root: Node) -> bool:
    if not isinstance(root.value, dict):
        found = "The file is empty." if root.is_null else "The file is not a manifest."
        root.error(found, f"A manifest is a mapping with 'schema: {SCHEMA}' and a list of beds.")
        return False
    names = set(map(field_name, root.value))
    if "beds" not in names and names & {"topology", "devices"}:
        root.error("This is a gateway's export of one bed, not a manifest.", "Import it with --bed NAME.")
        return False
    return True


class _BedReader:
    """Remembers what earlier beds declared."""

    def __init__(self, shared: Mapping[str, DeclaredDevice]) -> None:
        self.devices: list[DeclaredDevice] = []
        self._shared = shared
        self._names = Names("bed")
        self._addresses: dict[tuple[str, Address], str] = {}
        self._bases: dict[str, str] = {}

    def read(self, node: Node) -> DeclaredBed:
        fields = node.fields(BED_KEYS, set_aside=BED_AGENT_KEYS)
        name = fields["name"].name()
        self._names.is_new(name, fields["name"])
        device_names = Names("device")
        own = read_devices(fields["devices"], keys.bed_prefix(name), device_names)
        self.devices += own
        declared = own + read_uses(fields["uses"], self._shared, device_names)
        if not declared:
            fields["devices"].warn("This bed has no device, so it cannot be booked.", "List its devices.")
        network, floating = read_network(fields["network"]), read_floating(fields["floating"])
        _require_distinct_addresses(declared, floating)
        for each in own:
            self._compare_with_earlier_beds(name, network, each)
        subnets = _Subnets(declared)
        for address, item in floating.items():
            if address not in subnets.addresses:
                subnets.report_outside(item)
        hosts = {keys.fold(each.device.name): each.device.name for each in declared}
        services = [_read_service(s, hosts, subnets) for s in fields["services"].items() if s.is_mapping("a service")]
        reserved = [_read_reserved(item, subnets) for item in fields["reserved"].items()]
        bed = Bed(
            name=name,
            devices=tuple(each.device for each in declared),
            services=tuple(filter(None, services)),
            reserved=tuple(filter(None, reserved)),
            labels=read_labels(fields["labels"]),
            executor=fields["executor"].text(),
            network=network,
            floating=tuple(floating),
        )
        return DeclaredBed(bed, fields, own)

    def _compare_with_earlier_beds(self, bed: str, network: str, declared: DeclaredDevice) -> None:
        for address, node in declared.addresses.items():
            if not address.is_link_local and (other := self._addresses.setdefault((network, address), bed)) != bed:
                node.warn(
                    f"{address} is in both {other} and {bed}.", "Change one, or give isolated beds different networks."
                )
        build, base = declared.device.build, declared.device.base
        if base and keys.fold(other := self._bases.setdefault(keys.fold(build), base)) != keys.fold(base):
            declared.node.warn(f"The build {build} has the base {base} here and {other} elsewhere.", "Give it one.")


def _require_distinct_addresses(declared: Sequence[DeclaredDevice], floating: Container[Address]) -> None:
    owners: dict[Address, DeclaredDevice] = {}
    for each in declared:
        for address, node in each.addresses.items():
            # Each link has its own link-local addresses, and fe80::1 is often on every router.
            may_repeat = address.is_link_local or address in floating
            if (owner := owners.setdefault(address, each)) is not each and not may_repeat:
                node.error(
                    f"{address} is also on {owner.device.name}, at {owner.addresses[address].pointer}.",
                    "Give one of the devices another address.",
                )


class _Subnets:
    def __init__(self, declared: Sequence[DeclaredDevice]) -> None:
        self._networks = list(dict.fromkeys(i.subnet for each in declared for i in each.device.interfaces))
        self._uncertain = any(each.incomplete for each in declared)
        self.addresses = AddressSet(map(interval_of, self._networks))

    def report_outside(self, node: Node) -> None:
        if self._uncertain:
            return
        listed = ", ".join(map(str, self._networks[:_SUBNETS_SHOWN])) or "it has none"
        node.error(
            f"{node.text()} is outside every subnet of its bed ({listed}).",
            "Correct it, or give a device an address in that subnet.",
        )


def _read_service(node: Node, hosts: Mapping[str, str], subnets: _Subnets) -> Service | None:
    fields = node.fields(("host", "ip", "proto", "port"))
    named = keys.fold(fields["host"].required("host"))
    if named and named not in hosts:
        fields["host"].error(
            f"This bed has no device {quoted(named)}.", f"{nearest(named, hosts)}Name one of its devices."
        )
    ip = fields["ip"].required("address")
    address = read_address(fields["ip"], ip) if ip else None
    if address and address not in subnets.addresses:
        subnets.report_outside(fields["ip"])
    protocol = fields["proto"].choice("protocol", _PROTOCOLS)
    port = fields["port"].required("port")
    if port and not (port.isdecimal() and int(port) in _PORTS):
        fields["port"].error(f"{quoted(port)} is not a port.", "Write a whole number from 1 to 65535.")
        return None
    return (
        Service(hosts[named], address, protocol, int(port))
        if named in hosts and address and protocol and port
        else None
    )


def _read_reserved(node: Node, subnets: _Subnets) -> Interval | None:
    interval = read_range(node)
    if interval and not subnets.addresses.overlaps(interval):
        subnets.report_outside(node)
    elif interval and subnets.addresses.gaps(interval):
        node.warn(f"Part of {node.text()} is outside this bed's subnets.", "Check it: no bed is given any of it.")
    return interval
