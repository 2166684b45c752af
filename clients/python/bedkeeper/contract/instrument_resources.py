"""One spelling for each resource that a broker can open. The inventory and the brokers must agree on it."""

import posixpath
import re
import socket
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import IPv4Address, ip_address
from urllib.parse import urlsplit

from bedkeeper.api.inventory.v1.instrument_pb2 import Resource

_VISA = re.compile(r"(asrl|tcpip|vicp|usb|gpib(?!-))(.*?)(?:::(instr|socket|raw))?", re.IGNORECASE)
# The colons of an IPv6 address are inside brackets.
_VISA_SEPARATOR = re.compile(r"::(?![^\[]*\])")
_LAN_DEVICE = re.compile(r"(?:inst|hislip)(\d+)(?:,(\d+))?")
_HISLIP_PORT = "4880"
# A LAN instrument is one device, whether it is reached by VXI-11, HiSLIP or its standard SCPI ports.
_SCPI_PORTS, _FIRST_LAN_DEVICE = ("5024", "5025"), "inst0"


@dataclass(frozen=True)
class Endpoint:
    # "serial", "network", "usb", "gpib", "can", or "visa" for any other VISA resource.
    kind: str
    # A path or a host, which only the broker's host can resolve further.
    location: str
    # Which of the devices at that location.
    part: str = ""

    @property
    def is_local(self) -> bool:
        """Whether it names another device on each host, as a path or a loopback address does."""
        if self.kind != "network":
            return True
        try:
            address = ip_address(self.location)
        except ValueError:
            return "localhost" in self.location.split(".")
        return address.is_loopback or address.is_link_local or address.is_unspecified

    def __str__(self) -> str:
        """Equal for two spellings of one resource."""
        return f"{self.kind} {self.location} {self.part}".strip().lower()


def endpoint_of(resource: Resource) -> Endpoint:
    if resource.can:
        return Endpoint("can", resource.can, _number(resource.can_channel))
    return _visa(resource.visa) if resource.visa else _serial(resource.serial)


def _serial(port: str) -> Endpoint:
    if "://" not in port:
        return Endpoint("serial", posixpath.normpath(re.sub("^/+", "/", port)))
    with suppress(ValueError):
        url = urlsplit(port)
        if url.scheme in ("socket", "rfc2217"):
            return _socket(url.hostname or "", str(url.port))
        if url.scheme in ("spy", "alt"):  # Each wraps a port, and takes options.
            return _serial(url.netloc + url.path)
    return Endpoint("serial", port)


def _visa(name: str) -> Endpoint:
    if found := _VISA.fullmatch(name):
        board, *parts = _VISA_SEPARATOR.split(found[2])
        interface = found[1].lower()
        if interface == "asrl":
            return _serial(f"COM{int(board)}" if board.isdecimal() else found[2])
        if interface == "tcpip" and len(parts) == 2 and (found[3] or "").lower() == "socket":
            return _socket(parts[0], _number(parts[1]))
        if interface in ("tcpip", "vicp") and parts:
            return _lan_device(parts[0], "::".join(parts[1:]).lower() or _FIRST_LAN_DEVICE)
        if interface == "usb" and len(parts) >= 3:  # pyvisa-py ignores the board and the interface number.
            maker, model, serial_number = parts[:3]
            return Endpoint("usb", f"{_number(maker)}:{_number(model)}", serial_number)
        if interface == "gpib" and parts:
            return Endpoint("gpib", _number(board or "0"), ",".join(map(_number, parts)))
    return Endpoint("visa", name)


def _socket(host: str, port: str) -> Endpoint:
    return Endpoint("network", normalised_host(host), _FIRST_LAN_DEVICE if port in _SCPI_PORTS else port)


def _lan_device(host: str, device: str) -> Endpoint:
    host, _, port = host.partition(",")
    if found := _LAN_DEVICE.fullmatch(device):
        device, port = f"inst{int(found[1])}", found[2] or port
    port = "" if _number(port) == _HISLIP_PORT else _number(port)
    return Endpoint("network", normalised_host(host), ",".join(map(_number, filter(None, [*device.split(","), port]))))


def normalised_host(typed: str) -> str:
    host = typed.strip("[]").removesuffix(".").lower()
    with suppress(OSError, ValueError):  # The resolver takes short, octal and hex forms too.
        return str(IPv4Address(socket.inet_aton("127.0.0.1" if host == "localhost" else host)))
    with suppress(ValueError):
        return str(ip_address(host))
    return host


def _number(typed: str) -> str:
    """In decimal, if it is a number."""
    with suppress(ValueError):
        return str(int(typed) if typed.isdecimal() else int(typed, 0))
    return typed
