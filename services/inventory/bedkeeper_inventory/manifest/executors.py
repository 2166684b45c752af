"""An executor is one bed's gateway. With two beds, the holder of either could run jobs on the other's devices."""

from collections import defaultdict
from collections.abc import Sequence

from bedkeeper.contract.keys import fold
from bedkeeper_inventory.manifest.agents import DeclaredBed

_FIX = "Give each bed a gateway of its own, or remove `executor` from the bed that this one does not serve."


def require_own_executors(beds: Sequence[DeclaredBed]) -> dict[str, str]:
    """Reports each bed whose executor is another's too. Gives why to withhold those beds' own devices, by path."""
    users: dict[str, list[DeclaredBed]] = defaultdict(list)
    for each in beds:
        if each.bed.executor:
            users[fold(each.bed.executor.partition("@")[0]).removeprefix("doc:")].append(each)
    reasons: dict[str, str] = {}
    for first, *others in users.values():
        for each in [first, *others] if others else ():
            other = others[0] if each is first else first
            problem = f"The executor of {each.bed.name} is also that of {other.bed.name}."
            each.fields["executor"].error(problem, _FIX)
            reasons |= {own.device.path: f"{problem} {_FIX}" for own in each.own}
    return reasons
