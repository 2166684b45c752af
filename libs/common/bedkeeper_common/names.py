"""How users and teams are spelled."""

import re

from bedkeeper.errors import InvalidArgument

# A user's name also goes into a gateway's actor header, which takes no other characters.
_NAME = re.compile(r"[a-z0-9][a-z0-9._@-]{0,63}")


def checked_name(typed: str, kind: str) -> str:
    name = typed.strip().lower()
    if not (typed.strip().isascii() and _NAME.fullmatch(name)):
        raise InvalidArgument(
            f"{typed[:80]!r} is not a {kind} name. Use 1 to 64 of a-z, 0-9 and . _ @ -, "
            "starting with a letter or digit."
        )
    return name
