"""The order in which people count: rack-2 comes before rack-100."""

import re

from bedkeeper.contract.keys import fold

_NUMBER = re.compile(r"0*([0-9]+)")


def natural_key(name: str) -> tuple[str, str]:
    """Different for different folded names, even rack-1 and rack-01, so a page can begin after any of them."""
    folded = fold(name)
    return _NUMBER.sub(lambda number: f"{len(number[1]):04}{number[1]}", folded), folded
