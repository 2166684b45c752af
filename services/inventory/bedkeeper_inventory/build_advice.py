"""What a refusal suggests when beds were turned down for their builds."""

from collections.abc import Callable, Iterable

from bedkeeper.api.inventory.v1.bed_pb2 import BUILD_VERDICT_NO_RECORD
from bedkeeper_inventory.manifest.model import UPGRADE_CHANGE
from bedkeeper_inventory.matching import Candidate, verdict_of

_BOOK_AS_IT_IS = "To take a bed with another build anyway, pass --allow-upgrade."
_UPGRADE = "To install the build first, pass --allow-upgrade, which needs the upgrades feature."
_NO_RECORD = "To take a bed with no record anyway, pass --allow-no-record."
_CANNOT_UPGRADE = f"Ask for another build, or ask an admin: an upgrade needs a change named {UPGRADE_CHANGE}."


def advice_on_builds(
    turned_down: Iterable[Candidate], fits_otherwise: Callable[[Candidate], bool], *, is_for_job: bool
) -> str:
    """It names an option only if one of these beds would do with it. Empty if no bed lacks just the build."""
    found: set[str] = set()
    for candidate in turned_down:
        if verdict_of(candidate.best_options) == BUILD_VERDICT_NO_RECORD:
            advice = _NO_RECORD
        elif is_for_job:
            advice = _UPGRADE if candidate.bed.may_be_upgraded else _CANNOT_UPGRADE
        else:
            advice = _BOOK_AS_IT_IS
        if advice not in found and fits_otherwise(candidate):
            found.add(advice)
    return " ".join([each for each in (_BOOK_AS_IT_IS, _UPGRADE, _NO_RECORD) if each in found] or found)
