"""Reads how an agent reaches a device, and what it asks it."""

import posixpath
import re
from collections.abc import Mapping
from datetime import timedelta

from bedkeeper.api.inventory.v1.assignment_pb2 import AssignedDevice, ConsolePort, DeviceProbe, SshLogin
from bedkeeper.contract import keys
from bedkeeper.contract.platforms import PLATFORMS
from bedkeeper_inventory.manifest import values
from bedkeeper_inventory.manifest.model import Device
from bedkeeper_inventory.manifest.nodes import Fields, Node
from bedkeeper_inventory.manifest.power import read_power

_SECRETS = ("passphrase_secret", "password_secret", "enable_secret")
_SSH_KEYS = ("host", "port", "user", "secret", *_SECRETS, "old_algorithms")
_TIME_LIMITS = ("check_time_limit", "reset_time_limit", "reset_reboot_wait")
_CONSOLE_SCHEMES = ("socket", "telnet", "rfc2217")
_TELNET_PORT = 23
_LONGEST_CHECK = timedelta(minutes=2)
_LONGEST_RESET = timedelta(hours=4)
# What is under /dev and leads to files, or to the lab host's own terminals.
_NO_SERIAL_PORT = re.compile(r"/dev/(?:(?:shm|fd|mqueue)(?:/.*)?|std(?:in|out|err)|tty\d*|console|ptmx|pts/ptmx|core)")


def read_access(fields: Fields, device: Device, agent: str, neighbours: Mapping[str, Device]) -> AssignedDevice:
    """`neighbours` are the devices that may power it, by folded name. Its facts and path are left for the caller."""
    platform = fields["platform"].text() and fields["platform"].choice("platform", {name: name for name in PLATFORMS})
    access = AssignedDevice(
        platform=platform or "",
        ssh=_read_ssh(fields["ssh"]),
        console=_read_console(fields["console"]),
        power=read_power(fields["power"], device, agent, neighbours),
        error_pattern=_read_error_pattern(fields["error_pattern"]),
        health=values.read_commands(fields["health"]),
        reset=values.read_commands(fields["reset"]),
        check_time_limit=values.read_duration(fields["check_time_limit"], _LONGEST_CHECK),
        reset_time_limit=values.read_duration(fields["reset_time_limit"], _LONGEST_RESET),
        reset_reboot_wait=values.read_duration(fields["reset_reboot_wait"], _LONGEST_RESET),
    )
    if fields["ssh"].is_null:
        for name in ("probes", "error_pattern", "health", "reset", *_TIME_LIMITS):
            if not fields[name].is_null:
                fields[name].error(f"Without ssh, the agent cannot use {name}.", "Add the device's ssh, or remove it.")
        return access
    if access.ssh.enable_secret and platform is not None and platform not in ("frr", "cisco_ios", "arista_eos"):
        fields["ssh"].error(
            "Only the platforms frr, cisco_ios and arista_eos have `enable`.", "Name one, or remove enable_secret."
        )
    if access.HasField("reset_reboot_wait") and not access.reset:
        fields["reset_reboot_wait"].error(
            "Without reset, nothing reboots the device.", "Add a reset whose last command reboots it, or remove this."
        )
    if access.reset and device.channels and device.key_prefix == keys.SHARED:
        fields["reset"].error(
            "Its channels are leased one by one, so a reset after one lease would disturb the others.", "Remove reset."
        )
    _read_probes(fields["probes"], device, access)
    return access


def _read_ssh(node: Node) -> SshLogin | None:
    if node.is_null:
        return None
    if not isinstance(node.value, dict):
        node.error("This is not a login.", "Write it like {host: lb0.lab.example, user: admin, secret: lab-key}.")
        return None
    fields = node.fields(_SSH_KEYS)
    login = SshLogin(
        host=values.read_host(fields["host"]),
        port=values.read_number(fields["port"], "a port", 22, 65535),
        user=fields["user"].required("user"),
        secret=values.read_secret_name(fields["secret"], is_required=True),
        old_algorithms=values.read_flag(fields["old_algorithms"]),
    )
    for name in _SECRETS:
        setattr(login, name, values.read_secret_name(fields[name]))
    return login


def _read_console(node: Node) -> ConsolePort | None:
    if node.is_null:
        return None
    baud = node.child("baud")
    if isinstance(node.value, dict):
        fields = node.fields(("port", "baud"))
        node, baud = fields["port"], fields["baud"]
    url = _console_url(node) if "://" in str(node.value) else _serial_port(node)
    if baud.text() and url.startswith(("socket:", "telnet:")):
        baud.warn("The console server sets the speed, so this has no effect.", "Remove it, or use rfc2217://.")
    return ConsolePort(url=url, baud=values.read_number(baud, "a speed", 115200, 16_000_000)) if url else None


def _console_url(node: Node) -> str:
    if not (url := values.read_url(node, _CONSOLE_SCHEMES, "socket://, telnet:// or rfc2217://HOST:PORT")):
        return ""
    if url.path or not (url.port or url.scheme == "telnet"):
        node.error("A console's URL has a host and a port, and no path.", "Write it like socket://HOST:7001.")
        return ""
    return f"{url.scheme}://{url.netloc.removesuffix(':')}" + ("" if url.port else f":{_TELNET_PORT}")


def _serial_port(node: Node) -> str:
    """Any other path would let a holder read and write the lab host's files."""
    if not (typed := node.required("console's port")):
        return ""
    path = posixpath.normpath(typed)
    if path.startswith("/dev/") and not _NO_SERIAL_PORT.fullmatch(path):
        return path
    node.error(
        "This is not a serial port or a console server.",
        "Write it like /dev/ttyUSB0, or as socket://, telnet:// or rfc2217://HOST:PORT.",
    )
    return ""


def _read_error_pattern(node: Node) -> str:
    if node.is_null or not (pattern := values.read_pattern(node)):
        return ""
    if pattern.search("") and pattern.search("ok"):
        node.error("This matches every line, so every command would fail.", "Make it narrower.")
    return pattern.pattern


def _read_probes(node: Node, device: Device, access: AssignedDevice) -> None:
    fields = node.fields(("build", "addresses"))
    build = addresses = None
    if usual := PLATFORMS.get(access.platform):
        build = DeviceProbe(command=usual.build_command, pattern=usual.build_pattern)
        # A probe that cannot see a declared address would call it missing.
        if usual.lists_ipv6 or all(each.address.version == 4 for each in device.interfaces):
            addresses = DeviceProbe(command=usual.address_command, pattern=usual.address_pattern)
    if build := _read_probe(fields["build"], build):
        access.build_probe.CopyFrom(build)
    if (addresses := _read_probe(fields["addresses"], addresses)) and device.interfaces:
        access.address_probe.CopyFrom(addresses)


def _read_probe(node: Node, usual: DeviceProbe | None) -> DeviceProbe | None:
    if node.is_null:
        return usual
    if not isinstance(node.value, dict):
        if str(node.value).strip().lower() != "none":
            node.error("This is not a probe.", "Give its command and pattern, or write none.")
        return None
    fields = node.fields(("command", "pattern"))
    command, pattern = fields["command"].required("command"), values.read_pattern(fields["pattern"])
    if pattern and pattern.groups != 1:
        fields["pattern"].error(
            f"This pattern has {pattern.groups} groups, and needs one.",
            "Put brackets around the part to read, and write any others as (?:...).",
        )
    return DeviceProbe(command=command, pattern=pattern.pattern) if pattern else None
