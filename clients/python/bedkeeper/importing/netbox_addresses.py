"""Adds NetBox's address export to the devices that were read before it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from ipaddress import IPv4Interface, IPv6Interface, ip_interface, ip_network

from bedkeeper.contract.import_formats import NETBOX_ADDRESSES
from bedkeeper.contract.keys import fold
from bedkeeper.importing import values
from bedkeeper.importing.collected import Bed, Collected, Device, unreadable
from bedkeeper.importing.sheets import Sheet
from bedkeeper.importing.tables import records
from bedkeeper.importing.values import BadValue

_FLOATING_ROLES = ("vip", "vrrp", "hsrp", "glbp", "carp", "anycast")
_IN_USE = ("active", "dhcp", "slaac", "")
_READ = ("ip_address", "vrf", "status", "role", "interface", "parent", "device_vm")
_NO_VRF = "Global"


def is_address_export(sheet: Sheet) -> bool:
    names = set(sheet.names)
    return "name" not in names and names >= {"ip_address", "vrf"}


def add_addresses(sheets: Sequence[Sheet], collected: Collected) -> None:
    reader = _AddressReader(collected)
    for sheet in sheets:
        collected.formats[sheet.origin] = NETBOX_ADDRESSES
        names = list(filter(None, sheet.names))
        if not collected.beds:
            raise unreadable(sheet.origin, "This lists only addresses. Import it together with the device export.")
        if "parent" not in names and "device_vm" not in names:
            raise unreadable(sheet.origin, "It has no column Parent. In NetBox, export All Data.")
        if others := [name for name in names if name not in _READ]:
            collected.leave_out(sheet.origin, f"the columns {', '.join(others)}")
        for origin, record in records(sheet, collected):
            try:
                reader.read(origin, record)
            except BadValue as error:
                collected.error(origin, str(error))
    reader.keep_others_back()
    reader.name_networks()


class _AddressReader:
    def __init__(self, collected: Collected) -> None:
        self._collected = collected
        self._devices: dict[str, list[tuple[Bed, Device]]] = defaultdict(list)
        for bed in collected.beds.values():
            for name, device in bed.devices.items():
                self._devices[name].append((bed, device))
        # The first bed in each subnet of each VRF.
        self._subnets: dict[tuple[str, object], Bed] = {}
        self._lengths: set[tuple[int, int]] = set()
        self._vrfs: dict[str, set[str]] = defaultdict(set)
        # Addresses on no port: each one's origin, VRF, key in the manifest, and bed if that is known.
        self._others: list[tuple[str, str, IPv4Interface | IPv6Interface, str, Bed | None]] = []

    def read(self, origin: str, record: Mapping[str, str]) -> None:
        try:
            address = ip_interface(record.get("ip_address", ""))
        except ValueError:
            raise BadValue("IP Address is not an address like 192.0.2.10/24. Correct it.") from None
        vrf = values.plain(record.get("vrf", _NO_VRF), "VRF")
        owners = self._devices.get(fold(record.get("parent") or record.get("device_vm", "")), [])
        if len(owners) > 1:
            raise BadValue("Several beds have a device of its Parent's name. Import one site at a time.")
        if record.get("role", "").lower() in _FLOATING_ROLES:
            self._others.append((origin, vrf, address, "floating", owners[0][0] if owners else None))
        elif not owners or record.get("status", "").lower() not in _IN_USE:
            self._others.append((origin, vrf, address, "reserved", None))
        elif owners[0][1].fields.get("management", "").partition("/")[0] != str(address.ip):
            bed, device = owners[0]
            port = device.fields
            if name := values.plain(record.get("interface", ""), "interface"):
                port = port.setdefault("interfaces", {}).setdefault(name, {})
            port.setdefault(f"ipv{address.version}", []).append(str(address))
            self._subnets.setdefault((vrf, address.network), bed)
            self._lengths.add((address.version, address.network.prefixlen))
            self._vrfs[fold(bed.fields["name"])].add(vrf)

    def keep_others_back(self) -> None:
        """An address that NetBox knows is never handed out, whoever has it."""
        seen = set()
        for origin, vrf, address, key, owner in self._others:
            lengths = sorted(length for version, length in self._lengths if version == address.version)
            subnets = ((vrf, ip_network((address.ip, length), strict=False)) for length in lengths)
            if not (bed := next(filter(None, map(self._subnets.get, subnets)), None)):
                self._collected.leave_out(origin, "an address on no imported port, and in no imported subnet")
                continue
            if owner and _has_subnet_of(owner, address):
                bed = owner
            if (entry := (bed.fields["name"], key, address.ip)) not in seen:
                seen.add(entry)
                bed.fields.setdefault(key, []).append(str(address.ip))

    def name_networks(self) -> None:
        # A bed is on one network. If it spans VRFs, so must every bed that it could share a wire with.
        spanned = {vrf for vrfs in self._vrfs.values() if len(vrfs) > 1 for vrf in vrfs}
        for name, vrfs in self._vrfs.items():
            bed = self._collected.beds[name]
            if vrfs & spanned:
                self._collected.leave_out(bed.origin, "the VRFs of this bed, as some bed is in several of them")
            elif vrfs != {_NO_VRF}:
                [bed.fields["network"]] = vrfs


def _has_subnet_of(bed: Bed, address: IPv4Interface | IPv6Interface) -> bool:
    ports = (port for each in bed.devices.values() for port in each.fields.get("interfaces", {}).values())
    return any(
        address.ip in ip_interface(each).network for port in ports for each in port.get(f"ipv{address.version}", ())
    )
