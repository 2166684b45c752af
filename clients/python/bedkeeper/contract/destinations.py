"""What the client and the hub must agree on about the destinations of notices."""

import re

SECRET_PREFIX = "whsec_"


def scheme_of(url: str) -> str:
    """Empty if it has none."""
    found = re.match(r"([a-z0-9]{1,32})://", url.strip().lower())
    return found[1] if found else ""


def is_webhook(url: str) -> bool:
    """Any other URL is for Apprise."""
    return scheme_of(url) in ("http", "https")
