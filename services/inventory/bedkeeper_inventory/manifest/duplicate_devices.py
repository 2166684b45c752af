"""Finds devices that an import would put in a second bed.

An import removes nothing, so a device that has moved in the files would be in both beds, and get two holders. Names
such as lb0 repeat from bed to bed, so a name alone proves nothing.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from bedkeeper_inventory.manifest.nodes import Node

MANAGEMENT = "management address"
_REMOVE = "In the manifest, remove that one or make it shared."


@dataclass(frozen=True, eq=False)
class Placed:
    """A device of the resulting manifest. All text but `bed` is folded."""

    name: str
    # Empty for a shared device.
    bed: str
    network: str
    # What tells it from others of its name, by the words for each kind.
    identities: Mapping[str, str]
    addresses: Sequence[str]
    is_imported: bool
    is_bed_imported: bool
    # Its entry in the import, if that adds it.
    added_by: Node | None

    @property
    def place(self) -> str:
        return self.bed or "The list of shared devices"


def report_duplicates(devices: Sequence[Placed]) -> None:
    by_name: dict[str, list[Placed]] = defaultdict(list)
    for device in devices:
        by_name[device.name].append(device)
    for same_name in by_name.values():
        if len(same_name) > 1:
            namesakes = _Namesakes(same_name)
            for device in same_name:
                if device.added_by:
                    namesakes.report(device, device.added_by)


class _Namesakes:
    """Indexed, since each of 20,000 beds may have a device of one name."""

    def __init__(self, devices: Sequence[Placed]) -> None:
        old = [each for each in devices if not each.added_by]
        self._only_old = old[0] if len(old) == 1 and not old[0].is_imported else None
        self._by_management: dict[str, dict[str, list[Placed]]] = defaultdict(lambda: defaultdict(list))
        # The rest have only devices that the import does not list. Those that it lists are where they belong.
        self._by_identity: dict[tuple[str, str], Placed] = {}
        self._by_address: dict[tuple[str, str], dict[frozenset[str], Placed]] = defaultdict(dict)
        self._dropped: dict[frozenset[str], Placed] = {}
        for device in devices:
            if management := device.identities.get(MANAGEMENT):
                self._by_management[management][device.network].append(device)
            if device.is_imported:
                continue
            kinds = frozenset(device.identities)
            self._by_identity |= {each: device for each in device.identities.items() if each[0] != MANAGEMENT}
            for address in device.addresses:
                self._by_address[device.network, address][kinds] = device
            if device.is_bed_imported:
                self._dropped[kinds] = device

    def report(self, new: Placed, item: Node) -> None:
        for other, sign, if_two in self._suspects(new):
            if other.bed != new.bed:  # A name that is twice in one bed has an error of its own.
                item.error(
                    f"{other.place} has a device with this name{sign}, so two people could book it at once.",
                    f"{_REMOVE} If they are two, {if_two}.",
                )
                return
        if (only := self._only_old) and only.identities.keys().isdisjoint(new.identities):
            item.warn(
                f"{only.place} has a device with this name too. If it has moved, two people can now book it at once.",
                f"If so: {_REMOVE}",
            )

    def _suspects(self, new: Placed) -> Iterator[tuple[Placed, str, str]]:
        """Each with what points to it, and what to do if it is other hardware."""
        list_both, dropped = "import both together", " that the files no longer give it"
        by_network = self._by_management.get(new.identities.get(MANAGEMENT, ""), {})
        # Most files name no network, so a bed without one may be on any.
        for network in (new.network, "") if new.network else by_network:
            for other in by_network.get(network, ()):
                yield other, f" and {MANAGEMENT}", "give each bed a `network`"
        for identity in new.identities.items():
            if identity in self._by_identity:
                yield self._by_identity[identity], f" and {identity[0]}", list_both
        for other in _not_told_from(new, self._dropped):
            yield other, dropped, list_both
        if self._only_old and self._only_old.is_bed_imported:  # It may have got another address as it moved.
            yield self._only_old, dropped, list_both
        for address in new.addresses:
            for other in _not_told_from(new, self._by_address.get((new.network, address), {})):
                yield other, " and address", f"{list_both}, or give each bed a `network`"


def _not_told_from(new: Placed, by_kinds: Mapping[frozenset[str], Placed]) -> Iterator[Placed]:
    return (other for kinds, other in by_kinds.items() if kinds.isdisjoint(new.identities))
