"""What may be sent to a device as a read."""

import re
from collections.abc import Sequence

from bedkeeper_gateway.server.refusals import Refusal, Stage

# A list of what is allowed, since each device's command line has its own ways to chain and redirect.
PLAIN_WORDS = re.compile(r"[A-Za-z0-9 _.:/,=@+-]+")
_LONGEST = 200


def require_read_only(command: str, allowed: Sequence[str]) -> None:
    if len(command) > _LONGEST or not PLAIN_WORDS.fullmatch(command):
        raise Refusal(
            Stage.PRECHECK, f"A probe is one line of at most {_LONGEST} letters, digits, spaces and _.:/,=@+-"
        )
    words = command.lower().split()
    if not any(start and words[: len(start)] == start for start in (each.lower().split() for each in allowed)):
        raise Refusal(Stage.PRECHECK, f"A probe on this bed starts with one of: {', '.join(allowed)}.")
