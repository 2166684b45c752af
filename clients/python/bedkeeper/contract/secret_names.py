"""What an agent's secret may be called. The manifest and the agent must agree on it."""

import re

from bedkeeper.contract.keys import fold

SECRET_NAME_RULE = "up to 64 letters, digits and ._-, starting with a letter or a digit"
_NAME = re.compile(r"[a-z0-9][a-z0-9._-]{0,63}")


def secret_name(typed: str) -> str:
    """Folded. Empty if it is not a name, in which case it may be the secret itself and must not be shown."""
    return name if _NAME.fullmatch(name := fold(typed)) else ""
