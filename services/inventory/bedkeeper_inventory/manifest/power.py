"""Reads how an agent switches a device on and off."""

import re
from collections.abc import Mapping
from datetime import timedelta

from bedkeeper.api.inventory.v1 import assignment_pb2 as api
from bedkeeper.contract.keys import fold
from bedkeeper.contract.timestamps import to_duration
from bedkeeper_inventory.manifest import values
from bedkeeper_inventory.manifest.model import Device
from bedkeeper_inventory.manifest.nodes import Fields, Node, field_name, nearest
from bedkeeper_inventory.manifest.report import quoted

# Each method, and the keys that go with it.
_METHODS = {
    "pdudaemon": ("pdu", "outlet"),
    "redfish": ("system", "user", "secret", "certificate_sha256"),
    "supply": ("on", "off", "status"),
    "program": ("outlet",),
}
_OFF_TIME, _LONGEST_OFF_TIME = timedelta(seconds=5), timedelta(minutes=5)
# Never an option or a path.
_PROGRAM = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}")
_WORD = re.compile(r"[A-Za-z0-9][A-Za-z0-9._:-]{0,127}")
_REDFISH_PATH = re.compile(r"(?:/redfish(?:/v1(?:/Systems(?:/([^/]+))?)?)?)?")


def read_power(node: Node, device: Device, agent: str, neighbours: Mapping[str, Device]) -> api.PowerControl | None:
    if node.is_null:
        return None
    methods = _METHODS.keys() & map(field_name, node.value) if isinstance(node.value, dict) else set()
    if len(methods) != 1:
        node.error(
            "Power has exactly one of pdudaemon, redfish, supply and program.",
            "Write it like {pdudaemon: URL, pdu: NAME, outlet: 3}.",
        )
        return None
    [method] = methods
    fields = node.fields((method, *_METHODS[method], "off_time"))
    return api.PowerControl(
        off_time=values.read_duration(fields["off_time"], _LONGEST_OFF_TIME) or to_duration(_OFF_TIME),
        pdudaemon=_read_pdudaemon(fields) if method == "pdudaemon" else None,
        redfish=_read_redfish(fields) if method == "redfish" else None,
        supply=_read_supply(fields, device, agent, neighbours) if method == "supply" else None,
        program=_read_program(fields) if method == "program" else None,
    )


def _read_pdudaemon(fields: Fields) -> api.PdudaemonPower | None:
    url = values.read_url(fields["pdudaemon"], ("http", "https"), "http://HOST:16421")
    pdu, outlet = fields["pdu"].required("pdu"), _word(fields["outlet"], "outlet")
    return api.PdudaemonPower(url=url.geturl(), pdu=pdu, outlet=outlet) if url and pdu and outlet else None


def _read_redfish(fields: Fields) -> api.RedfishPower | None:
    url = values.read_url(fields["redfish"], ("https", "http"), "https://HOST")
    power = api.RedfishPower(
        system=_word(fields["system"], "system") if fields["system"].text() else "",
        user=fields["user"].text(),
        secret=values.read_secret_name(fields["secret"], is_required=not fields["user"].is_null),
        certificate_sha256=fields["certificate_sha256"].text().replace(":", "").lower(),
    )
    if power.secret and fields["user"].is_null:
        fields["user"].required("user")
    if not re.fullmatch("([0-9a-f]{64})?", power.certificate_sha256):
        fields["certificate_sha256"].error(
            "This is not a SHA-256 fingerprint.", "Give the 64 hex digits of `openssl x509 -fingerprint -sha256`."
        )
    if url is None:
        return None
    path = _REDFISH_PATH.fullmatch(url.path)
    if not path or (path[1] and not (_WORD.fullmatch(path[1]) and power.system in ("", path[1]))):
        fields["redfish"].error(
            "This URL's path is not that of the system.", "Give https://HOST, and the id as system."
        )
        return None
    power.url, power.system = f"{url.scheme}://{url.netloc}", path[1] or power.system
    return power


def _read_supply(
    fields: Fields, powered: Device, agent: str, neighbours: Mapping[str, Device]
) -> api.SupplyPower | None:
    node = fields["supply"]
    name, _, channel = (fold(part) for part in node.required("supply").partition("/"))
    if not (supply := neighbours.get(name)):
        if name:
            advice = "Name an instrument that this bed has or uses, or for a shared device a shared one."
            node.error(f"There is no device {quoted(name)} here.", nearest(name, neighbours) + advice)
        return None
    keys = dict(zip(map(fold, supply.channels or ("",)), supply.keys, strict=True))
    channel = next(iter(keys)) if len(keys) == 1 and not channel else channel
    if channel not in keys:
        known = f"Write {supply.name}/CHANNEL, with one of {', '.join(supply.channels)}."
        node.error(f"This is not a channel of {supply.name}.", known if supply.channels else "Name it whole.")
    elif supply.path == powered.path:
        node.error("A device cannot be its own supply.", "Name the instrument that powers it.")
    elif channel not in supply.instruments or supply.instruments[channel].broker != agent:
        node.error(f"{supply.name} is not an instrument of {agent}.", f"Give it a connection with 'broker: {agent}'.")
    else:
        typed = next((each for each in supply.channels if fold(each) == channel), "")
        return _supply_commands(fields, keys[channel], typed, has_channels=len(supply.instruments) > 1)
    return None


def _supply_commands(fields: Fields, key: str, channel: str, *, has_channels: bool) -> api.SupplyPower:
    on, off = ([c.replace("{channel}", channel) for c in values.read_commands(fields[name])] for name in ("on", "off"))
    status = fields["status"].text().replace("{channel}", channel)
    if not (on or off or has_channels):
        on, off, status = ["OUTP ON"], ["OUTP OFF"], status or "OUTP?"
    elif not (on and off):
        # A plain OUTP would switch whichever channel was chosen last, which may be another device's.
        fields["off" if on else "on"].error(
            "This supply needs commands for both on and off.", "Give both. In them, {channel} is the channel's name."
        )
    return api.SupplyPower(instrument_key=key, on_commands=on, off_commands=off, status_query=status)


def _read_program(fields: Fields) -> api.ProgramPower | None:
    outlet = _word(fields["outlet"], "outlet") if fields["outlet"].text() else ""
    if _PROGRAM.fullmatch(name := fields["program"].required("program")):
        return api.ProgramPower(name=name, outlet=outlet)
    if name:
        fields["program"].error(
            "A manifest gives a program's name, and never a path or a command line.",
            "Have the lab host's admin put the program in the agent's folder for them, and write its file name.",
        )
    return None


def _word(node: Node, what: str) -> str:
    if (typed := node.required(what)) and not _WORD.fullmatch(typed):
        node.error(f"The {what} {quoted(typed)} is not one word.", "Start with a letter or a digit; ._:- may follow.")
        return ""
    return typed
