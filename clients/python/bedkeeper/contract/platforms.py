"""The kinds of device that Bedkeeper can talk to, and how each tells its build and its addresses."""

from collections.abc import Mapping
from dataclasses import dataclass

_INET = r"\binet6? ([0-9a-fA-F]*[.:][0-9a-fA-F.:]+(?:/\d+)?)"


@dataclass(frozen=True)
class Platform:
    # Each pattern has one group.
    build_command: str
    build_pattern: str
    address_command: str
    address_pattern: str
    # Whether that one command shows IPv6 addresses too.
    lists_ipv6: bool = True


PLATFORMS: Mapping[str, Platform] = {
    "linux": Platform("uname -r", r"(?m)^(\d\S*)", "ip -o address show", _INET),
    "frr": Platform("show version", r"(?m)^FRRouting (\S+)", "show interface", _INET),
    "cisco_ios": Platform(
        "show version",
        # Only the first: IOS XE goes on to spell the same version another way.
        r"(?s)\A.*?\bIOS\b[^\n]*?\bVersion ([^\s,]+)",
        "show ip interface",
        r"(?:Internet address is|Secondary address) ([\d.]+/\d+)",
        lists_ipv6=False,
    ),
    "arista_eos": Platform(
        "show version",
        r"Software image version: (\S+)",
        "show ip interface brief",
        r"(\d+\.[\d.]+/\d+)",
        lists_ipv6=False,
    ),
    "juniper_junos": Platform(
        "show version",
        r"(?m)^\s*(?:Junos: |JUNOS (?:Base OS boot|Software Release|EX +Software Suite) \[)([^\s\]]+)",
        # `show interfaces` also has the addresses that Junos gives its internal links.
        "show configuration interfaces",
        r"(?m)^\s*address ([0-9a-fA-F.:]+/\d+)",
    ),
}
