"""Where an agent listens, and where it tells others to find it."""

import ipaddress
import socket
from dataclasses import dataclass

from pydantic import BaseModel

from bedkeeper.contract.addresses import address_of, hosts_in, is_loopback
from bedkeeper.contract.agents import checked_host
from bedkeeper_agent.state import StateFolder, read_record
from bedkeeper_common.launch_error import LaunchError
from bedkeeper_common.ports import LOOPBACK, Ports

DEFAULT_PORT = 7420
_EVERY_IPV4, _EVERY_IPV6 = "0.0.0.0", "::"


@dataclass(frozen=True)
class AddressOptions:
    """From the command line. What is None stays as it was at the last start."""

    listen: str | None = None
    advertise: str | None = None
    port: int | None = None


class Addresses(BaseModel, frozen=True):
    # The options. An empty one is worked out at each start.
    asked_listen: str = ""
    asked_advertise: str = ""
    asked_port: int = DEFAULT_PORT
    # What came of them.
    listen: str = ""
    advertise: str = ""
    # For gRPC, HTTPS and SSH.
    ports: tuple[int, ...] = ()


def reserve_addresses(reserved: Ports, state: StateFolder, options: AddressOptions, hub_address: str) -> Addresses:
    last = read_record(state.addresses, Addresses) or Addresses()
    asked_listen = last.asked_listen if options.listen is None else options.listen.strip("[]")
    asked_advertise = last.asked_advertise if options.advertise is None else options.advertise.strip("[]")
    port = last.asked_port if options.port is None else options.port
    if asked_advertise:
        advertise = asked_advertise
    elif asked_listen not in ("", _EVERY_IPV4, _EVERY_IPV6):
        advertise = asked_listen
    else:
        advertise = _own_address_toward(hub_address) or last.advertise
    if not advertise:
        raise LaunchError(
            f"This machine has no route to the hub at {hub_address}, or cannot look its name up. "
            "Check the network, and that the hub's --advertise is a name that this machine knows."
        )
    listen = asked_listen or _listen_for(checked_host(advertise))
    if port:
        ports = [reserved.exactly(listen, port + offset) for offset in range(3)]
    else:
        ports = [reserved.any(listen, *last.ports[offset : offset + 1]) for offset in range(3)]
    return Addresses(
        asked_listen=asked_listen,
        asked_advertise=asked_advertise,
        asked_port=port,
        listen=listen,
        advertise=checked_host(advertise),
        ports=tuple(ports),
    )


def _own_address_toward(hub_address: str) -> str:
    """The address that the hub sees this machine at, which unlike a host name needs no DNS. Empty if there is none."""
    hub = hosts_in(hub_address)[0]
    if is_loopback(hub_address):
        return hub if ":" in hub else LOOPBACK
    try:
        candidates = socket.getaddrinfo(hub, hub_address.rpartition(":")[2], type=socket.SOCK_DGRAM)
    except OSError:
        return ""
    for family, kind, _, _, address in sorted(candidates, key=lambda each: each[0] != socket.AF_INET):
        try:
            with socket.socket(family, kind) as probe:
                probe.connect(address)  # This only chooses a route. It sends nothing.
                own: str = probe.getsockname()[0]
        except OSError:
            continue
        # Debian maps a machine's own name to 127.0.1.1. Then the hub is here, and others know it by that name.
        return hub if ipaddress.ip_address(own).is_loopback else own
    return ""


def _listen_for(advertise: str) -> str:
    if is_loopback(address_of(advertise, 0)):
        return LOOPBACK if advertise.lower() == "localhost" else advertise
    return _EVERY_IPV6 if ":" in advertise else _EVERY_IPV4
