"""Reads the kinds of value that an agent's keys have. A bad one is reported, and read as absent."""

import re
from contextlib import suppress
from datetime import timedelta
from ipaddress import ip_address
from urllib.parse import SplitResult, urlsplit

from google.protobuf.duration_pb2 import Duration

from bedkeeper.contract.durations import format_duration, parse_duration
from bedkeeper.contract.secret_names import SECRET_NAME_RULE, secret_name
from bedkeeper.contract.timestamps import to_duration
from bedkeeper.errors import InvalidArgument
from bedkeeper_inventory.manifest import typed_secrets
from bedkeeper_inventory.manifest.nodes import Node
from bedkeeper_inventory.manifest.report import quoted

_HOST_NAME = re.compile(r"(?:[a-z0-9_][a-z0-9_-]{0,62}\.)*[a-z_0-9][a-z0-9_-]{0,62}")
_BOOLEANS = {"true": True, "false": False, "yes": True, "no": False, "on": True, "off": False}


def read_flag(node: Node) -> bool:
    return bool(node.text() and node.choice("value", _BOOLEANS))


def read_number(node: Node, what: str, default: int, highest: int) -> int:
    if not (typed := node.text()):
        return default
    if re.fullmatch("[0-9]{1,9}", typed) and 1 <= int(typed) <= highest:
        return int(typed)
    node.error(f"{quoted(typed)} is not {what}.", f"Write a whole number from 1 to {highest}.")
    return default


def read_duration(node: Node, longest: timedelta) -> Duration | None:
    if not (typed := node.text()):
        return None
    try:
        if timedelta() < (length := parse_duration(typed)) <= longest:
            return to_duration(length)
        node.error("This time is out of range.", f"Give one above zero, and of at most {format_duration(longest)}.")
    except InvalidArgument as error:
        node.error(error.message, "Give a time such as 30s or 2h.")
    return None


def read_pattern(node: Node) -> re.Pattern[str] | None:
    """Spaces at its ends count."""
    if not node.required("pattern"):
        return None
    try:
        return re.compile(str(node.value).rstrip("\n"))
    except (re.error, ValueError, OverflowError, RecursionError, Warning) as error:
        node.error(f"This is not a regular expression: {error}.", "Correct it. In YAML, put it in single quotes.")
        return None


def read_commands(node: Node) -> list[str]:
    """A list of lines, or one text of several."""
    if isinstance(node.value, str) and "\n" in node.value:
        return [text for line in node.value.splitlines() if (text := node.holding(line).literal())]
    return [item.required("command") for item in node.items()]


def read_secret_name(node: Node, *, is_required: bool = False) -> str:
    if node.is_null or node.value == "":
        if is_required:
            node.error("The secret's name is missing.", typed_secrets.FIX)
        return ""
    if not (name := secret_name(node.value) if isinstance(node.value, str) else ""):
        node.error(f"This is not a secret's name, which is {SECRET_NAME_RULE}.", typed_secrets.FIX)
    return name


def read_host(node: Node) -> str:
    typed = node.required("host")
    if not (host := _host(typed)) and typed:
        # Not shown, as it may be user:password@host.
        node.error("This is not a host name or an address.", "Give it alone, with no user, port or prefix length.")
    return host


def read_url(node: Node, schemes: tuple[str, ...], example: str) -> SplitResult | None:
    """With a host, and with no user, query or fragment. No problem shows it, as it may hold a password."""
    typed = node.value.strip() if isinstance(node.value, str) else ""
    if "@" in typed:
        node.error("This URL holds a user or a password, and a manifest is kept for good.", typed_secrets.FIX)
        return None
    with suppress(ValueError):
        url = urlsplit(typed)
        is_plain = re.fullmatch(r"[\w:/.\[\]~%-]{1,1000}", typed, re.ASCII)
        if is_plain and url.scheme in schemes and _host(url.hostname or "") and url.port != 0:
            return url._replace(netloc=url.netloc.lower(), path=url.path.rstrip("/"))
    node.error("This is not a URL that an agent can use.", f"Write it like {example}, with no options.")
    return None


def _host(typed: str) -> str:
    host = typed.lower().removesuffix(".")
    with suppress(ValueError):
        return str(ip_address(host.removeprefix("[").removesuffix("]")))
    # A resolver reads 192.0.2.010 and 192.0.2 as other addresses than they seem.
    return host if _HOST_NAME.fullmatch(host) and not host.rpartition(".")[2].isdecimal() else ""
