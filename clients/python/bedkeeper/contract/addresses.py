"""Addresses of the form "host:port", and which of them can only be this machine and so may go without TLS."""

import ipaddress


def address_of(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_loopback(address: str) -> bool:
    """Whether "host:port", or each in a list of them, can only be this machine."""
    try:
        return all(ipaddress.ip_address(host).is_loopback for host in hosts_in(address))
    except ValueError:
        return [host.lower() for host in hosts_in(address)] == ["localhost"]


def hosts_in(address: str) -> list[str]:
    return [each.strip().rpartition(":")[0].strip("[]") for each in address.split(",")]
