"""Reads labgrid's places and exporter files. A place is a bed, and each group of resources that it matches a device."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import PurePath
from typing import Any

from bedkeeper.errors import LimitExceeded
from bedkeeper.importing import secrets, values
from bedkeeper.importing.collected import Bed, Collected, Device, unreadable
from bedkeeper.importing.values import BadValue
from bedkeeper.importing.yaml_files import leave_out_others, mapping, shown, text

_TYPE = "board"
_MAX_COMPARISONS = 1_000_000
_PDUDAEMON_PORT = "16421"
_RESOURCE = re.compile(r"[A-Z]\w*(?:Port|Service|Loader|Device|Debugger|Interface|Output|Fastboot|Storage|Video|GPIO)")
# An exporter's file is a Jinja template, in which a line that starts with one # is a statement.
_TEMPLATE = re.compile(r"^[ \t]*#[ \t]*(?:end(?:for|if|macro)\b|set \w+ ?=|include ['\"])|^[^#\n]*\{[{%]", re.MULTILINE)
_WILDCARD = re.compile(r"[*?\[]")
# An exporter offers a local serial port under the network class, which is what a place matches.
_EXPORTED_AS = {"USBSerialPort": "NetworkSerialPort", "RawSerialPort": "NetworkSerialPort"}
_READ = {
    "NetworkService": ("address", "username", "port"),
    "PDUDaemonPort": ("host", "pdu", "index"),
    "NetworkSerialPort": ("host", "port", "protocol", "speed"),
    "RawSerialPort": ("port", "speed"),
}


def is_places(tree: dict[str, Any]) -> bool:
    return any(isinstance(place, dict) and "matches" in place for place in tree.values())


def is_exporter(tree: dict[str, Any]) -> bool:
    resources = (each for group in tree.values() if isinstance(group, dict) for each in group.items())
    return any(_RESOURCE.fullmatch(name) or (isinstance(each, dict) and "cls" in each) for name, each in resources)


def refuse_template(file: str, content: str) -> None:
    if found := _TEMPLATE.search(content):
        line = content.count("\n", 0, found.start()) + 1
        raise unreadable(
            f"{file}, line {line}", "It is a Jinja template, and an import runs none. Render it, and import the result."
        )


@dataclass
class _Group:
    file: str
    name: str
    resources: dict[str, Any]


@dataclass
class _Use:
    """A group of one exporter, and what the places match in it."""

    beds: list[Bed] = field(default_factory=list)
    # Patterns for a resource's class and name.
    patterns: list[tuple[str, str]] = field(default_factory=list)


class Labgrid:
    """Gathers the files, since a place's devices are in other files than the place."""

    def __init__(self, bed: str, collected: Collected) -> None:
        self._bed, self._collected = bed, collected
        self._groups: dict[str, list[_Group]] = defaultdict(list)
        self._places: list[Bed] = []
        self._matches: list[tuple[Bed, str, str, str, str]] = []

    def add_exporter(self, file: str, tree: dict[str, Any]) -> None:
        for name, resources in tree.items():
            self._groups[name].append(_Group(file, name, mapping(resources, f"The group {shown(name)}")))

    def add_places(self, file: str, tree: dict[str, Any]) -> None:
        if self._bed:
            raise BadValue("Its places name the beds. Leave out --bed.")
        for name, place in tree.items():
            origin = f"{file}, place {shown(name)}"
            try:
                self._add_place(origin, name, mapping(place, "The place"))
            except BadValue as error:
                self._collected.error(origin, str(error))

    def _add_place(self, origin: str, name: str, place: dict[str, Any]) -> None:
        bed = self._collected.bed(values.name(name, "name"), origin)
        self._places.append(bed)
        leave_out_others(place, ("aliases", "tags", "matches"), origin, self._collected)
        labels = bed.fields.setdefault("labels", {})
        for tag, value in mapping(place.get("tags"), "tags").items():
            if secrets.names_a_secret(tag) or shown(tag) != tag:
                self._collected.leave_out(origin, f"the tag {shown(tag)}, which may hold a password")
            elif value:
                labels[tag] = text(value, f"The tag {tag}")
        if aliases := place.get("aliases"):
            labels["aliases"] = sorted(
                text(each, "An alias") for each in ([aliases] if isinstance(aliases, str) else aliases)
            )
        for each in place.get("matches") or ():
            match = mapping(each, "A match")
            exporter, group, cls, named = (text(match.get(key), key) for key in ("exporter", "group", "cls", "name"))
            if not (exporter and group and cls):
                raise BadValue("A match lacks its exporter, group or cls. Add it.")
            self._matches.append((bed, exporter, group, cls, named or "*"))

    def finish(self) -> None:
        uses = self._uses() if self._places else self._a_bed_for_each_group()
        exporters = Counter(group for _, group in uses)
        unused = {(each.file, each.name) for groups in self._groups.values() for each in groups}
        for (exporter, name), use in uses.items():
            group = self._group(exporter, name, is_only_exporter=exporters[name] == 1)
            origin = f"{group.file}, group {shown(name)}" if group else use.beds[0].origin
            unused.discard((group.file if group else "", name))
            if not group:
                self._collected.leave_out(origin, "the resources of a group that no exporter's file is known to have")
            try:
                self._add_device(origin, name if exporters[name] == 1 else f"{exporter}.{name}", group, use)
            except BadValue as error:
                self._collected.error(origin, str(error))
        for file, name in sorted(unused):
            self._collected.leave_out(f"{file}, group {shown(name)}", "a group that no place matches")
        for bed in self._places:
            if not bed.devices and "uses" not in bed.fields:
                self._collected.add_device(bed, Device(bed.origin, {"name": bed.fields["name"], "type": _TYPE}))

    def _a_bed_for_each_group(self) -> dict[tuple[str, str], _Use]:
        uses = {}
        for group in (each for groups in self._groups.values() for each in groups):
            exporter = PurePath(group.file).stem
            name = group.name if len(self._groups[group.name]) == 1 else f"{exporter}.{group.name}"
            bed = self._collected.bed(values.name(self._bed or name, "group's name"), group.file)
            uses[exporter, group.name] = _Use([bed], [("*", "*")])
        return uses

    def _uses(self) -> dict[tuple[str, str], _Use]:
        """By exporter and group. A wildcard stands for the names that files and other matches spell out."""
        named: dict[str, set[str]] = {name: set() for name in self._groups}
        for _, exporter, group, _, _ in self._matches:
            if not _WILDCARD.search(group):
                named.setdefault(group, set()).update(() if _WILDCARD.search(exporter) else [exporter])
        if len(named) * sum(bool(_WILDCARD.search(match[2])) for match in self._matches) > _MAX_COMPARISONS:
            raise LimitExceeded(
                f"The groups times the matches with a wildcard for the group are over {_MAX_COMPARISONS:,}, which is "
                "the limit. Spell the groups out."
            )
        uses: dict[tuple[str, str], _Use] = defaultdict(_Use)
        for bed, exporter, pattern, cls, name in self._matches:
            groups = [each for each in named if fnmatchcase(each, pattern)] if _WILDCARD.search(pattern) else [pattern]
            if not groups:
                raise unreadable(bed.origin, "A wildcard matches no known group. Import the exporters' files with it.")
            for group in groups:
                # Only where several files have the group does a file's name stand for its exporter.
                files = self._groups[group] if len(self._groups[group]) > 1 else []
                known = named[group] | {PurePath(each.file).stem for each in files}
                fitting = sorted(each for each in known if fnmatchcase(each, exporter))
                if not fitting and known and _WILDCARD.search(pattern):
                    continue  # The group is another exporter's.
                for each in fitting or ["*" if not known else exporter]:
                    use = uses[each, group]
                    use.beds += [] if use.beds and use.beds[-1] is bed else [bed]
                    use.patterns.append((cls, name))
        return uses

    def _group(self, exporter: str, name: str, *, is_only_exporter: bool) -> _Group | None:
        """An exporter's name is not in its file. Where it matters, the file must be called after it."""
        groups = self._groups[name]
        if is_only_exporter and len(groups) == 1:
            return groups[0]
        return next((each for each in groups if PurePath(each.file).stem == exporter), None)

    def _add_device(self, origin: str, name: str, group: _Group | None, use: _Use) -> None:
        fields: dict[str, Any] = {"name": values.name(name, "group's name"), "type": _TYPE}
        for key, typed in group.resources.items() if group else ():
            if key == "location":
                fields["labels"] = {"location": text(typed, "location")} if typed else {}
                continue
            resource = mapping(typed, shown(key))
            cls = text(resource.get("cls"), "cls") or key
            is_matched = any(
                fnmatchcase(_EXPORTED_AS.get(cls, cls), of_class) and fnmatchcase(key, of_name)
                for of_class, of_name in use.patterns
            )
            found = self._fields_of(origin, cls, resource) if is_matched and resource else {}
            if found and found.keys().isdisjoint(fields):
                fields |= found
                others = {
                    f"{key}.{each}": value for each, value in resource.items() if each not in (*_READ[cls], "cls")
                }
                leave_out_others(others, (), origin, self._collected)
            else:
                self._collected.leave_out(origin, shown(key))
        if len(use.beds) == 1:
            self._collected.add_device(use.beds[0], Device(origin, fields))
            return
        # labgrid gives a resource to one place at a time, and so must the lab.
        self._collected.shared.append(Device(origin, fields))
        for bed in use.beds:
            bed.fields.setdefault("uses", []).append(name)

    def _fields_of(self, origin: str, cls: str, resource: dict[str, Any]) -> dict[str, Any]:
        typed = {key: text(resource.get(key), f"{cls}.{key}") for key in _READ.get(cls, ())}
        if cls == "NetworkService":
            address, _, interface = typed["address"].partition("%")
            if interface:
                self._collected.leave_out(origin, "the exporter's interface, after the % of an address")
                return {"management": values.host(address, "address")}
            ssh = {"host": values.host(address, "address"), "user": values.plain(typed["username"], "username")}
            ssh["port"] = typed["port"] and values.port(typed["port"], "port")
            return {"management": ssh["host"], "ssh": {key: value for key, value in ssh.items() if value}}
        if cls == "PDUDaemonPort":
            host, port = typed["host"].split(":") if typed["host"].count(":") == 1 else (typed["host"], _PDUDAEMON_PORT)
            url = values.url("http", values.host(host, "host"), values.port(port, "The port in host"))
            pdu, outlet = values.plain(typed["pdu"], "pdu"), values.name(typed["index"], "index")
            return {"power": {"pdudaemon": url, "pdu": pdu, "outlet": outlet}}
        if cls == "NetworkSerialPort":
            scheme = "socket" if typed["protocol"] == "raw" else "rfc2217"
            port = values.url(scheme, values.host(typed["host"], "host"), values.port(typed["port"], "port"))
            has_speed = typed["speed"] and scheme != "socket"
            return {"console": {"port": port, "baud": typed["speed"]} if has_speed else port}
        if cls == "RawSerialPort":
            port = values.plain(typed["port"], "port")
            return {"console": {"port": port, "baud": typed["speed"]} if typed["speed"] else port}
        return {}
