"""What several programs must agree on about keys. To the lease service a key is otherwise opaque."""

import unicodedata

BED = "bed/"
SHARED = "shared/"
ADDRESS = "ip/"
LOCK = "lock/"
# The key under which the history has the lab's closing and reopening, and the id of the freeze that shows it closed.
LAB = "lab"
DEVICES = (BED, SHARED)

MAX_KEYS = 1024
# How many keys one alternative may choose among.
MAX_OPTION_KEYS = 16 * MAX_KEYS
# How many alternatives, such as beds, one lease may take.
MAX_PARTS = 32


def fold(name: str) -> str:
    """The spelling of a name in a key: the same in any letter case, and however its accents were encoded."""
    name = name.strip()
    return (
        name.lower() if name.isascii() else unicodedata.normalize("NFC", unicodedata.normalize("NFD", name).casefold())
    )


def bed_prefix(bed: str) -> str:
    return f"{BED}{fold(bed)}/"


def bed_of(key: str) -> str:
    """The folded name of the bed in a "bed/" key."""
    return key.split("/")[1]


def network_of(key: str) -> str:
    """The network in an "ip/<block>@<network>/<address>" key. Empty for "ip/<block>/<address>"."""
    return key.partition("/")[2].partition("/")[0].partition("@")[2]


def on_network(key: str, network: str) -> str:
    """The key of the same address, or the prefix of the same block, in another network."""
    block, _, address = key[len(ADDRESS) :].partition("/")
    return f"{ADDRESS}{block.partition('@')[0]}{'@' if network else ''}{network}/{address}"


def instrument_name(typed: str) -> str:
    return "/".join(map(fold, typed.split("/")))
