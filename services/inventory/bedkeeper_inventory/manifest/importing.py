"""Merges a gateway's export, or beds that a client read from a lab's own files, into the manifest."""

from bedkeeper.contract.keys import fold
from bedkeeper_inventory.manifest import differences, files, typed_secrets
from bedkeeper_inventory.manifest.exports import remove_untrusted
from bedkeeper_inventory.manifest.files import Parsed
from bedkeeper_inventory.manifest.merging import ExportMerger, FileMerger
from bedkeeper_inventory.manifest.model import Manifest
from bedkeeper_inventory.manifest.nodes import Fields, Node
from bedkeeper_inventory.manifest.reader import BED_KEYS, SCHEMA, read_tree
from bedkeeper_inventory.manifest.report import Report


def import_bed(export: bytes, name: str, current: bytes | None, report: Report) -> tuple[bytes, Manifest]:
    """The new manifest's content and meaning, which mean nothing if the report has problems."""
    parsed = files.parse(export, report)
    export_fields = _export_fields(Node(parsed.tree, report)) if parsed else None
    if export_fields is None:
        return b"", Manifest({}, ())
    before = _stored(current)
    untrusted = remove_untrusted(export_fields, export_fields.pop("observation", Node(None, report)).value)
    (merger := ExportMerger(before.tree)).add_bed(name.strip(), export_fields)
    manifest = read_tree(merger.tree, found := Report())
    # Both depend on the bed's subnets, which are known only once it is merged.
    if bed := manifest.beds.get(fold(name)):
        in_use = untrusted.to_reserve(manifest, bed)
        if untrusted.drop_services_without_subnet(export_fields["services"], bed) or in_use:
            (merger := ExportMerger(before.tree)).add_bed(name.strip(), export_fields, in_use=in_use)
            manifest = read_tree(merger.tree, found := Report())
    return _content(merger, found, before, current, report), manifest


def import_beds(
    beds: bytes, current: bytes | None, previous: Manifest, report: Report
) -> tuple[bytes, Manifest, list[str]]:
    """The same for several beds, and a line for each change. `previous` is the meaning of `current`."""
    parsed = None if typed_secrets.refuse_private_keys(beds, report) else files.parse(beds, report)
    if parsed is None:
        return b"", previous, []
    fields, before = Node(parsed.tree, report).fields(("beds", "shared")), _stored(current)
    merger, names = FileMerger(before.tree), []
    merger.add_shared(fields["shared"])
    for item in fields["beds"].items():
        if item.is_mapping("a bed") and (name := (own := item.fields(BED_KEYS))["name"].name()):
            merger.add_bed(name, own, item.pointer)
            names.append(fold(name))
    merger.refuse_duplicates()
    manifest = read_tree(merger.tree, found := Report())
    content = _content(merger, found, before, current, report)
    if report.problems:
        return content, manifest, []
    changes = list(merger.changes.get("", ()))
    for name in dict.fromkeys(names):
        old, new = previous.beds.get(name), manifest.beds[name]
        if lines := differences.changes(old, new) + merger.changes.get(name, []):
            changes += [f"  bed {new.name}", *lines] if old else lines
    return content, manifest, changes


def _stored(current: bytes | None) -> Parsed:
    stored = current and files.parse(current, Report(is_of_stored_file=True))
    return stored or Parsed({"schema": SCHEMA, "beds": []}, is_json=False)


def _content(merger: ExportMerger, found: Report, before: Parsed, current: bytes | None, report: Report) -> bytes:
    report.problems += map(merger.located, found.problems)
    warnings = found.warnings
    if not all(map(merger.is_imported, warnings)):
        # What was true of the rest of the manifest before is no news of this import.
        read_tree(before.tree, earlier := Report())
        known = {(each.pointer, each.message) for each in earlier.warnings if each.pointer}
        warnings = [each for each in warnings if merger.is_imported(each) or (each.pointer, each.message) not in known]
    report.warnings += map(merger.located, warnings)
    if report.problems or (current and merger.tree == before.tree):
        return current or b""
    content = files.dump(Parsed(merger.tree, before.is_json), current, report)
    files.parse(content, Report())  # The result must be within the limits too.
    return content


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
