"""Merges beds into a manifest's tree. Only what they carry changes, and the tree that is merged into stays as it is."""

import re
from collections.abc import Iterator, Mapping, Sequence

from bedkeeper.api.inventory.v1.document_service_pb2 import Problem
from bedkeeper.contract.keys import fold
from bedkeeper_inventory.manifest.devices import DEVICE_KEYS, WAYS_IN
from bedkeeper_inventory.manifest.duplicate_devices import MANAGEMENT, Placed, report_duplicates
from bedkeeper_inventory.manifest.nodes import Fields, Node, field_name, is_ignored
from bedkeeper_inventory.manifest.report import Report, child_pointer
from bedkeeper_inventory.manifest.trees import Tree
from bedkeeper_inventory.manifest.yaml_trees import write_flow

_POINTER_IN_TEXT = re.compile(r"(?<=at )/[^\s,]*[^\s,.]")


def _key_for(mapping: Mapping[str, Tree], name: str) -> str:
    """The mapping's own spelling of a field."""
    if name in mapping:
        return name
    return next((key for key in mapping if field_name(key) == name), name)


def _mappings(tree: Tree) -> list[dict[str, Tree]]:
    """Copies, since YAML aliases may share the originals with other beds."""
    return [dict(item) for item in tree if isinstance(item, dict)] if isinstance(tree, list) else []


def _get(mapping: Tree, name: str) -> Tree:
    return mapping.get(_key_for(mapping, name)) if isinstance(mapping, dict) else None


def _text_in(mapping: Tree, name: str) -> str:
    value = _get(mapping, name)
    return fold(Node(value, Report()).text()) if isinstance(value, str) else ""


def _name_in(mapping: Tree) -> str:
    return fold(str(_get(mapping, "name") or ""))


def _items(tree: Tree) -> list[Tree]:
    return [item.value for item in Node(tree, Report()).items()]


def _without_ignored(tree: Tree) -> Tree:
    if isinstance(tree, list):
        return [
            {k: v for k, v in item.items() if not is_ignored(k)} if isinstance(item, dict) else item for item in tree
        ]
    return tree


def _merged(old: Tree, new: Tree) -> Tree:
    """Keeps the interfaces, and the fields of each, that the export lacks."""
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return new
    merged = dict(old)
    respelled = {field_name(key): key for key in old if key not in new}
    for key, value in new.items():
        own = key if key in old else respelled.pop(field_name(key), key)
        merged[own] = _merged(old.get(own), value)
    return merged


class ExportMerger:
    """For a gateway's export, which is the whole truth about each field that it has."""

    device_keys: Sequence[str] = DEVICE_KEYS

    def __init__(self, before: Tree) -> None:
        assert isinstance(before, dict)
        self._root = dict(before)
        self._beds_key = _key_for(before, "beds")
        self._beds = _mappings(before[self._beds_key])
        self._indexes = {_name_in(bed): index for index, bed in enumerate(self._beds)}
        # From a pointer into the new manifest to the pointer into the import that its value came from.
        self._origins: dict[str, str] = {}

    @property
    def tree(self) -> Tree:
        return self._root | {self._beds_key: list(self._beds)}

    def add_bed(self, name: str, fields: Fields, origin: str = "", in_use: Sequence[str] = ()) -> None:
        index = self._indexes.setdefault(fold(name), len(self._beds))
        if index == len(self._beds):
            self._beds.append({"name": name})
        bed, pointer = self._beds[index], child_pointer(child_pointer("", self._beds_key), index)
        if origin:
            self._origins[pointer] = origin
        for field_key, node in fields.items():
            key = _key_for(bed, field_key)
            if field_key == "devices":
                bed[key] = self._devices(bed, _mappings(bed.get(key)), node, child_pointer(pointer, key))
            elif field_key not in ("name", "topology"):
                self._set_on_bed(bed, key, node)
                self._origins[child_pointer(pointer, key)] = node.pointer
        if in_use:
            bed[_key_for(bed, "reserved")] = [*_items(_get(bed, "reserved")), *in_use]

    def _set_on_bed(self, bed: dict[str, Tree], key: str, node: Node) -> None:
        bed[key] = _without_ignored(node.value)

    def _set_on_device(self, bed: dict[str, Tree], device: dict[str, Tree], key: str, node: Node) -> None:
        device[key] = _merged(device.get(key), node.value) if field_name(key) == "interfaces" else node.value

    def _takes(self, bed: dict[str, Tree], item: Node, *, is_new: bool) -> bool:
        return True

    def _devices(self, bed: dict[str, Tree], devices: list[dict[str, Tree]], imported: Node, pointer: str) -> Tree:
        indexes = {_name_in(device): index for index, device in enumerate(devices)}
        for item in imported.items():
            if not item.is_mapping("a device"):
                continue
            fields = item.fields(self.device_keys)
            # Popped, so that a name that the import repeats is added again, and refused.
            index = indexes.pop(fold(str(fields["name"].value)), len(devices))
            if not self._takes(bed, item, is_new=index == len(devices)):
                continue
            if index == len(devices):
                devices.append({})
            self._origins[own := child_pointer(pointer, index)] = item.pointer
            for name, node in fields.items():
                key = _key_for(devices[index], name)
                if name != "name" or key not in devices[index]:
                    self._set_on_device(bed, devices[index], key, node)
                if key != node.key:
                    self._origins[child_pointer(own, key)] = node.pointer
        return list(devices)

    def located(self, problem: Problem) -> Problem:
        """The problem of the new manifest as one of the import, if it is in something that was imported."""
        message = _POINTER_IN_TEXT.sub(lambda found: self._in_words(found[0]), problem.message)
        if pointer := self._origin_of(problem.pointer):
            return Problem(pointer=pointer, message=message, fix=problem.fix)
        where = f"In the resulting manifest, at {problem.pointer}: " if problem.pointer else ""
        return Problem(message=where + message, fix=problem.fix)

    def is_imported(self, problem: Problem) -> bool:
        return bool(self._origin_of(problem.pointer))

    def _in_words(self, pointer: str) -> str:
        origin = self._origin_of(pointer)
        return f"the import's {origin}" if origin else f"the manifest's {pointer}"

    def _origin_of(self, pointer: str) -> str:
        start = pointer
        while start and start not in self._origins:
            start = start.rpartition("/")[0]
            # What stands under a device of the manifest that the import does not list is the manifest's.
            if start not in self._origins and field_name(start.rpartition("/")[0].rpartition("/")[2]) == "devices":
                return ""
        return start and self._origins[start] + pointer.removeprefix(start)


class FileMerger(ExportMerger):
    """For a lab's own files, which know less than its manifest: what people added to labels, lists and logins stays."""

    device_keys = (*DEVICE_KEYS, *WAYS_IN)

    def __init__(self, before: Tree) -> None:
        super().__init__(before)
        # Lines for what no `Bed` shows without an agent, by the bed's folded name. Shared devices are under "".
        self.changes: dict[str, list[str]] = {}
        self._imported_beds: set[str] = set()
        # The import's devices by the folded names of bed and device, each with its entry if it is new.
        self._imported: dict[tuple[str, str], Node | None] = {}

    def add_bed(self, name: str, fields: Fields, origin: str = "", in_use: Sequence[str] = ()) -> None:
        self._imported_beds.add(fold(name))
        super().add_bed(name, fields, origin, in_use)

    def add_shared(self, devices: Node) -> None:
        if devices.items():
            key = _key_for(self._root, "shared")
            self._root[key] = self._devices({}, _mappings(self._root.get(key)), devices, child_pointer("", key))

    def _set_on_bed(self, bed: dict[str, Tree], key: str, node: Node) -> None:
        if field_name(key) == "labels":
            _set_labels(bed, key, node)
        elif field_name(key) in ("reserved", "floating", "uses"):
            old = _items(bed.get(key))
            # An address may stand there with its prefix length, and a shared device with a channel.
            known = {fold(str(each)).partition("/")[0] for each in old}
            if added := [each for each in _items(node.value) if fold(str(each)) not in known]:
                bed[key] = old + added
        else:
            bed[key] = node.value

    def _set_on_device(self, bed: dict[str, Tree], device: dict[str, Tree], key: str, node: Node) -> None:
        name, old = field_name(key), device.get(key)
        if name == "labels":
            _set_labels(device, key, node)
        elif name == "installed":
            # The old base says nothing about a new build.
            device[key] = old if _text_in(old, "build") == _text_in(node.value, "build") else node.value
        elif name == "ssh" and _text_in(bed or device, "agent") and not _get(old, "secret"):
            node.warn("Its ssh is left out, as its agent needs a secret for it.", "Write it in the manifest.")
        elif name in WAYS_IN:
            device[key] = _merged(old, node.value) if name == "ssh" or _has_keys_of(old, node.value) else node.value
            if device[key] != old:
                line = f"+ {name} of {_get(device, 'name')}: {write_flow(node.value)}"
                self.changes.setdefault(_name_in(bed), []).append(line)
        elif name not in ("ipv4", "ipv6") or _items(old) != node.value:
            super()._set_on_device(bed, device, key, node)

    def _takes(self, bed: dict[str, Tree], item: Node, *, is_new: bool) -> bool:
        self._imported[_name_in(bed), _name_in(item.value)] = item if is_new else None
        if is_new and _name_in(item.value) in (fold(str(each)).partition("/")[0] for each in _items(_get(bed, "uses"))):
            item.warn("This device is left out, as its bed uses a shared one of that name.", "Change it under shared.")
            return False
        return True

    def refuse_duplicates(self) -> None:
        # Only a name that the import adds can be a duplicate's.
        added = {name for (_, name), item in self._imported.items() if item}
        report_duplicates(
            [self._placed(bed, device) for bed, device in self._all_devices() if _name_in(device) in added]
        )

    def _placed(self, bed: dict[str, Tree], device: Tree) -> Placed:
        key = _name_in(bed), _name_in(device)
        return Placed(
            name=key[1],
            bed=str(_get(bed, "name") or ""),
            network=_text_in(bed, "network"),
            identities=_identities(device),
            addresses=_addresses(device),
            is_imported=key in self._imported,
            is_bed_imported=key[0] in self._imported_beds,
            added_by=self._imported.get(key),
        )

    def _all_devices(self) -> Iterator[tuple[dict[str, Tree], Tree]]:
        yield from (({}, device) for device in _items(_get(self._root, "shared")))
        yield from ((bed, device) for bed in self._beds for device in _items(_get(bed, "devices")))


def _identities(device: Tree) -> dict[str, str]:
    labels, console = _get(device, "labels"), _text_in(device, "console") or _text_in(_get(device, "console"), "port")
    found = {
        MANAGEMENT: _text_in(device, "management").partition("/")[0],
        "console": console if "://" in console else "",  # Each lab host has its own /dev/ttyUSB0.
        "serial number": _text_in(labels, "serial_number"),
        "asset tag": _text_in(labels, "asset_tag"),
    }
    return {kind: value for kind, value in found.items() if value}


def _addresses(device: Tree) -> list[str]:
    ports = _get(device, "interfaces")
    owners = [device, *(ports.values() if isinstance(ports, dict) else ())]
    typed = (each for owner in owners for family in ("ipv4", "ipv6") for each in _items(_get(owner, family)))
    addresses = (fold(str(each)).partition("/")[0] for each in typed)
    return [each for each in addresses if not each.startswith(("fe80:", "169.254."))]


def _has_keys_of(old: Tree, new: Tree) -> bool:
    return isinstance(old, dict) and isinstance(new, dict) and set(map(field_name, old)) >= set(new)


def _set_labels(owner: dict[str, Tree], key: str, node: Node) -> None:
    """A label that is null is removed."""
    old = owner.get(key)
    labels = dict(old) if isinstance(old, dict) else {}
    spellings = {fold(name): name for name in labels}
    for entry in node.entries():
        name = spellings.get(fold(entry.key), entry.key)
        if entry.value is None:
            labels.pop(name, None)
        else:
            labels[name] = entry.value
    if labels or isinstance(old, dict):
        owner[key] = labels
