"""Merges a gateway's export of one bed into a manifest. It changes only what the export carries."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from bedkeeper.api.inventory.v1.document_service_pb2 import Problem
from bedkeeper.contract.keys import fold
from bedkeeper_inventory.manifest import files
from bedkeeper_inventory.manifest.devices import DEVICE_KEYS
from bedkeeper_inventory.manifest.exports import remove_untrusted
from bedkeeper_inventory.manifest.files import Parsed
from bedkeeper_inventory.manifest.model import Manifest
from bedkeeper_inventory.manifest.nodes import Fields, Node, field_name, is_ignored
from bedkeeper_inventory.manifest.reader import BED_KEYS, SCHEMA, read_tree
from bedkeeper_inventory.manifest.report import Report, child_pointer
from bedkeeper_inventory.manifest.trees import Tree


def import_bed(export: bytes, name: str, current: bytes | None, report: Report) -> tuple[bytes, Manifest]:
    """The new manifest's content and meaning, which mean nothing if the report has problems."""
    parsed = files.parse(export, report)
    export_fields = _export_fields(Node(parsed.tree, report)) if parsed else None
    if export_fields is None:
        return b"", Manifest({}, ())
    stored = current and files.parse(current, Report(is_of_stored_file=True))
    before = stored or Parsed({"schema": SCHEMA, "beds": []}, is_json=False)
    untrusted = remove_untrusted(export_fields, export_fields.pop("observation", Node(None, report)).value)
    merger = _Merger()
    tree = merger.manifest(before.tree, name.strip(), export_fields)
    manifest = read_tree(tree, found := Report())
    # Both depend on the bed's subnets, which are known only once it is merged.
    if bed := manifest.beds.get(fold(name)):
        in_use = untrusted.to_reserve(manifest, bed)
        if untrusted.drop_services_without_subnet(export_fields["services"], bed) or in_use:
            tree = merger.manifest(before.tree, name.strip(), export_fields, in_use)
            manifest = read_tree(tree, found := Report())
    report.problems += map(merger.located_in_export, found.problems)
    report.warnings += map(merger.located_in_export, found.warnings)
    if report.problems or (current and tree == before.tree):
        return current or b"", manifest
    if current and not before.is_json and b"#" in current:
        report.warn("", "An import writes the manifest anew, without comments.", "The last version keeps them.")
    content = files.dump(Parsed(tree, before.is_json))
    files.parse(content, Report())  # The result must be within the limits too.
    return content, manifest


def _export_fields(root: Node) -> Fields | None:
    if not root.is_mapping("a gateway's export"):
        return None
    export_fields = root.fields((*BED_KEYS, "topology", "observation"))
    for name, node in export_fields["topology"].fields(BED_KEYS).items():
        if export_fields.setdefault(name, node) is not node:
            node.error(f"{name} is both in topology and beside it.", "Keep one of them.")
    if "devices" not in export_fields:
        root.error("This export has no devices.", "Check the file. Publish a whole manifest without --bed.")
        return None
    return export_fields


def _key_for(mapping: Mapping[str, Tree], name: str) -> str:
    """The mapping's own spelling of a field."""
    return next((key for key in mapping if field_name(key) == name), name)


def _mappings(tree: Tree) -> list[dict[str, Tree]]:
    """Copies, since YAML aliases may share the originals with other beds."""
    return [dict(item) for item in tree if isinstance(item, dict)] if isinstance(tree, list) else []


def _name_in(mapping: Mapping[str, Tree]) -> str:
    return fold(str(mapping.get(_key_for(mapping, "name")) or ""))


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


@dataclass
class _Merger:
    # From a pointer into the new manifest to the pointer into the export that its value came from.
    _origins: dict[str, str] = field(default_factory=dict)

    def manifest(self, before: Tree, name: str, export_fields: Fields, in_use: Sequence[str] = ()) -> Tree:
        assert isinstance(before, dict)
        beds_key = _key_for(before, "beds")
        beds = _mappings(before[beds_key])
        index = next((index for index, bed in enumerate(beds) if _name_in(bed) == fold(name)), len(beds))
        if index == len(beds):
            beds.append({"name": name})
        bed = beds[index]
        for field_key, node in export_fields.items():
            key = _key_for(bed, field_key)
            pointer = child_pointer(child_pointer(child_pointer("", beds_key), index), key)
            if field_key == "devices":
                bed[key] = self._devices(_mappings(bed.get(key)), node, pointer)
            elif field_key not in ("name", "topology"):
                bed[key] = _without_ignored(node.value)
                self._origins[pointer] = node.pointer
        if in_use:
            reserved = Node(bed.get(key := _key_for(bed, "reserved")), Report())
            bed[key] = [*(item.value for item in reserved.items()), *in_use]
        return before | {beds_key: list(beds)}

    def _devices(self, devices: list[dict[str, Tree]], exported: Node, pointer: str) -> Tree:
        indexes = {_name_in(device): index for index, device in enumerate(devices)}
        for item in exported.items():
            if not item.is_mapping("a device"):
                continue
            fields = item.fields(DEVICE_KEYS)
            # Popped, so that a name that the export repeats is added again, and refused.
            index = indexes.pop(fold(str(fields["name"].value)), len(devices))
            if index == len(devices):
                devices.append({})
                self._origins[child_pointer(pointer, index)] = item.pointer
            for name, node in fields.items():
                key = _key_for(devices[index], name)
                if name != "name" or key not in devices[index]:
                    old = devices[index].get(key)
                    devices[index][key] = _merged(old, node.value) if name == "interfaces" else node.value
                    self._origins[child_pointer(child_pointer(pointer, index), key)] = node.pointer
        return list(devices)

    def located_in_export(self, problem: Problem) -> Problem:
        start = problem.pointer
        while start and start not in self._origins:
            start = start.rpartition("/")[0]
        if start:
            pointer = self._origins[start] + problem.pointer.removeprefix(start)
            return Problem(pointer=pointer, message=problem.message, fix=problem.fix)
        where = f"In the resulting manifest, at {problem.pointer}: " if problem.pointer else ""
        return Problem(message=where + problem.message, fix=problem.fix)
