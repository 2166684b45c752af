"""Reads the keys that are for agents, once the rest of the manifest is known.

Release 0.1.0 let a manifest use these keys for anything, such as `console: rack 3` or `agent: Bob`. So they count only
where an agent has something to reach, and a stored manifest in which they make no sense is read without them.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from bedkeeper.contract import keys
from bedkeeper.contract.agents import agent_name
from bedkeeper.contract.keys import fold
from bedkeeper.errors import InvalidArgument
from bedkeeper_inventory.manifest.changes import read_changes
from bedkeeper_inventory.manifest.device_access import read_access
from bedkeeper_inventory.manifest.devices import DEVICE_AGENT_KEYS, WAYS_IN, DeclaredDevice
from bedkeeper_inventory.manifest.hardware import require_own_hardware
from bedkeeper_inventory.manifest.model import Bed, Device, Manifest
from bedkeeper_inventory.manifest.nodes import Fields, Node
from bedkeeper_inventory.manifest.report import Report
from bedkeeper_inventory.manifest.runner import read_runner
from bedkeeper_inventory.manifest.typed_secrets import refuse_passwords

BED_AGENT_KEYS = ("agent", "changes", "runner")


@dataclass(frozen=True)
class DeclaredBed:
    bed: Bed
    fields: Fields
    own: Sequence[DeclaredDevice]


def with_agents(
    manifest: Manifest, shared: Sequence[DeclaredDevice], beds: Sequence[DeclaredBed], report: Report
) -> Manifest:
    devices = [*shared, *(each for bed in beds for each in bed.own)]
    if not (any(each.fields.has_set_aside for each in devices) or any(each.fields.has_set_aside for each in beds)):
        return manifest
    reader = _AgentReader(Report(is_of_stored_file=True) if report.is_of_stored_file else report)
    neighbours = {fold(each.device.name): each.device for each in shared}
    served = {each.device.path: reader.shared_device(each, neighbours) for each in shared}
    by_name = {fold(each.bed.name): reader.bed(each, served) for each in beds}
    require_own_hardware(reader.devices)
    if report.is_of_stored_file and reader.report.problems:
        return manifest
    return Manifest(dict(sorted(by_name.items())), tuple(served.values()))


class _AgentReader:
    def __init__(self, report: Report) -> None:
        self.report = report
        self.devices: list[tuple[Device, Node]] = []

    def shared_device(self, declared: DeclaredDevice, neighbours: Mapping[str, Device]) -> Device:
        node, fields = self._keys_of(declared.fields, DEVICE_AGENT_KEYS)
        is_reached = _has_a_way_in(fields)
        agent = _read_agent(fields.pop("agent", node.child("agent")), is_reached=is_reached)
        return self._device(declared.device, node, fields, agent if is_reached else "", neighbours)

    def bed(self, declared: DeclaredBed, shared: Mapping[str, Device]) -> Bed:
        bed, (node, fields) = declared.bed, self._keys_of(declared.fields, BED_AGENT_KEYS)
        own = [(each.device, *self._keys_of(each.fields, DEVICE_AGENT_KEYS)) for each in declared.own]
        used = [replace(shared[each.path], channels=each.channels) for each in bed.devices[len(own) :]]
        named = fields.pop("agent", node.child("agent"))
        others = {each.agent for each in used} | {i.broker for each in bed.devices for i in each.instruments.values()}
        is_reached = any(_has_a_way_in(its) for *_, its in own) or fold(str(named.value)) in others - {""}
        agent = _read_agent(named, is_reached=is_reached)
        serving = agent if is_reached else ""
        neighbours = {fold(each.name): each for each in bed.devices}
        devices = (*(self._device(*each, serving, neighbours) for each in own), *used)
        if not serving:
            _warn_of_no_effect(fields)
            return replace(bed, devices=devices, agent=agent)
        changes = read_changes(fields["changes"], {fold(each.name): each for each in devices}, agent)
        return replace(bed, devices=devices, agent=agent, changes=changes, runner=read_runner(fields["runner"]))

    def _keys_of(self, owner: Fields, known: Sequence[str]) -> tuple[Node, Fields]:
        """Beside a password nothing more is read, so that no other problem can show it."""
        node = owner.set_aside(self.report)
        return node, Fields(node) if refuse_passwords(node) else node.fields(known)

    def _device(
        self, device: Device, node: Node, fields: Fields, agent: str, neighbours: Mapping[str, Device]
    ) -> Device:
        if misplaced := fields.pop("agent", None):
            misplaced.warn("Only a shared device names its own agent, so this has no effect.", "Name it on the bed.")
        if agent:
            device = replace(device, agent=agent, served=read_access(fields, device, agent, neighbours))
        else:
            _warn_of_no_effect(fields, "shared device" if device.key_prefix == keys.SHARED else "bed")
        self.devices.append((device, node))
        return device


def _has_a_way_in(fields: Fields) -> bool:
    return any(not fields[name].is_null for name in WAYS_IN)


def _read_agent(node: Node, *, is_reached: bool) -> str:
    if node.is_null:
        return ""
    name = ""
    with suppress(InvalidArgument):
        name = agent_name(node.value) if isinstance(node.value, str) else ""
    if not is_reached:
        node.warn("This agent has nothing to reach here.", "Give a device ssh, a console or power.")
    elif not name:
        node.error("This is not an agent's name.", "Write the name that `bedkeeper agent add` was given, like rack-1.")
    return name


def _warn_of_no_effect(fields: Fields, owner: str = "bed") -> None:
    for name, node in fields.items():
        node.warn(f"No agent serves this {owner}, so {name} has no effect.", f"Give the {owner} 'agent: NAME'.")
