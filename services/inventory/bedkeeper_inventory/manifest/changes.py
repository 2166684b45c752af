"""Reads a bed's approved changes."""

import string
from collections.abc import Mapping
from datetime import timedelta

from bedkeeper.api.inventory.v1.assignment_pb2 import ApprovedChange
from bedkeeper.contract.images import IMAGE_FOLDER, IMAGE_VARIABLE
from bedkeeper.contract.keys import fold
from bedkeeper_inventory.manifest import values
from bedkeeper_inventory.manifest.model import Device
from bedkeeper_inventory.manifest.nodes import Names, Node, is_ignored, nearest
from bedkeeper_inventory.manifest.report import quoted

LONGEST_TIME_LIMIT = timedelta(days=30)


def read_changes(node: Node, devices: Mapping[str, Device], agent: str) -> dict[str, ApprovedChange]:
    """`devices` are the bed's, by folded name."""
    names = Names("change")
    named = ((entry.holding(entry.key).name(), entry) for entry in node.entries() if not is_ignored(entry.key))
    return {
        name: _read_change(entry, devices, agent)
        for name, entry in named
        if names.is_new(name, entry) and entry.is_mapping("a change")
    }


def _read_change(node: Node, devices: Mapping[str, Device], agent: str) -> ApprovedChange:
    fields = node.fields(("devices", "commands", "parameters", "time_limit", "reboot_wait", "image_folder"))
    for name in ("devices", "commands"):
        if fields[name].is_null or fields[name].value in ([], ""):
            fields[name].error(f"This change has no {name}.", "List at least one.")
    change = ApprovedChange(
        commands=values.read_commands(fields["commands"]),
        time_limit=values.read_duration(fields["time_limit"], LONGEST_TIME_LIMIT),
        reboot_wait=values.read_duration(fields["reboot_wait"], LONGEST_TIME_LIMIT),
        image_folder=_read_image_folder(fields["image_folder"]),
    )
    listed = Names("device")
    for item in fields["devices"].items():
        if listed.is_new(name := item.required("device"), item):
            change.devices.append(_device_name(item, fold(name), devices, agent))
    for entry in fields["parameters"].entries():
        pattern = values.read_pattern(entry)
        if entry.key.isidentifier() and entry.key.isascii():
            change.parameters[entry.key] = pattern.pattern if pattern else ""
        else:
            entry.error(f"{quoted(entry.key)} cannot be written as a $name.", "Use letters, digits and _.")
    for template in map(string.Template, change.commands):
        if not (template.is_valid() and set(template.get_identifiers()) <= {*change.parameters, IMAGE_VARIABLE}):
            fields["commands"].error(
                f"{quoted(template.template)} has a $name that is not under parameters.",
                "Add it there with its pattern, or write $$ for a plain $.",
            )
    return change


def _read_image_folder(node: Node) -> str:
    folder = "" if node.is_null else node.required("folder")
    if folder and not IMAGE_FOLDER.fullmatch(folder):
        node.error(f"{quoted(folder)} is no plain path.", "Use letters, digits and _./:+- only.")
    return folder


def _device_name(node: Node, name: str, devices: Mapping[str, Device], agent: str) -> str:
    if not (device := devices.get(name)):
        node.error(f"This bed has no device {quoted(name)}.", f"{nearest(name, devices)}Name one of its devices.")
        return ""
    if not (device.agent == agent and device.served and device.served.HasField("ssh")):
        node.error(f"The agent {agent} has no login to {device.name}.", "Give the device ssh, with this agent.")
    return device.name
