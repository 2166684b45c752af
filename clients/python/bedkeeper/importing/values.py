"""Checks values before they leave this machine. A bad one raises BadValue, whose text never repeats it."""

import re
from contextlib import suppress
from ipaddress import ip_address, ip_interface

from bedkeeper.importing.secrets import looks_secret

_HOST_NAME = re.compile(r"(?:\w[\w-]{0,62}\.)*[a-z_][\w-]{0,62}\.?", re.IGNORECASE | re.ASCII)
_BEFORE_MASK = re.compile(r" ?/ ?| (?=255\.)")
_BETWEEN_ADDRESSES = re.compile(r"[ ,;|]+")
_INVISIBLE = dict.fromkeys(map(ord, "\u200b\u2060\ufeff\u00ad\u200e\u200f"))
_EXAMPLES = {4: "192.0.2.10/24", 6: "2001:db8::10/64"}


class BadValue(Exception):
    pass


def tidy(text: str) -> str:
    """On one line, with plain single spaces."""
    return " ".join((text if text.isascii() else text.translate(_INVISIBLE)).split())


def label_name(typed: str) -> str:
    """As `--where` can spell it: "Memory (GB)" is memory_gb."""
    return re.sub(r"[^\w-]+", "_", typed.lower()).strip("_")


def plain(text: str, what: str) -> str:
    if looks_secret(text):
        raise BadValue(f"The {what} looks as if it holds a password. Take that out.")
    return text


def name(text: str, what: str) -> str:
    if not text:
        raise BadValue(f"The {what} is missing. Fill it in, or remove this entry.")
    if "/" in text:
        raise BadValue(f"The {what} holds a '/'. Use another character, such as '-'.")
    return plain(text, what)


def addresses(text: str, version: int) -> list[str]:
    """Any number of them, each with its prefix length."""
    found = []
    for typed in filter(None, _BETWEEN_ADDRESSES.split(_BEFORE_MASK.sub("/", text))):
        try:
            interface = ip_interface(typed)
        except ValueError:
            raise BadValue(f"ipv{version} is not a list of addresses like {_EXAMPLES[version]}. Correct it.") from None
        if interface.version != version:
            raise BadValue(f"ipv{version} holds an IPv{interface.version} address. Move it.")
        if "/" not in typed:
            raise BadValue(
                f"An address under ipv{version} has no prefix length. Write it like {_EXAMPLES[version]}, "
                "or if it is only for reaching the device, put it under management."
            )
        found.append(str(interface))
    return found


def host(text: str, what: str) -> str:
    with suppress(ValueError):
        if "%" not in text:
            return str(ip_address(text))
    if not _HOST_NAME.fullmatch(text):
        raise BadValue(f"{what} is not one address or host name. Give it alone, with no user, password or port.")
    return text


def management(text: str) -> str:
    with suppress(ValueError):
        if "/" in (joined := _BEFORE_MASK.sub("/", text)) and "%" not in text:
            return str(ip_interface(joined))
    return text and host(text, "management")


def port(text: str, what: str) -> str:
    if not (re.fullmatch("[0-9]{1,5}", text) and 0 < int(text) < 65536):
        raise BadValue(f"{what} is not a port. Write a whole number from 1 to 65535.")
    return text


def url(scheme: str, host_name: str, port_number: str) -> str:
    return f"{scheme}://[{host_name}]:{port_number}" if ":" in host_name else f"{scheme}://{host_name}:{port_number}"
