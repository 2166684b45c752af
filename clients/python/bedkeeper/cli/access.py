"""`access`, `ssh`, `ssh-config`, `forward` and `sessions`."""

import hashlib
import os
import re
import shutil
import socket
from collections.abc import Collection
from ipaddress import ip_address, ip_interface
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Optional

import typer

from bedkeeper.api.agent.v1.login_service_pb2 import SessionEvent, SessionEventKind
from bedkeeper.api.leases.v1.lease_pb2 import Lease
from bedkeeper.cli.openssh import host_block, run_ssh
from bedkeeper.cli.options import BedName, CommandWithDashes, Json, Limit, connected, group
from bedkeeper.cli.output import clock, print_json, say, table, warn
from bedkeeper.contract import keys
from bedkeeper.contract.acting_words import person_words
from bedkeeper.contract.enums import word_for
from bedkeeper.contract.lease_words import label_on
from bedkeeper.contract.logins_file import fields_of
from bedkeeper.errors import InvalidArgument, NotFound

if TYPE_CHECKING:
    from bedkeeper.client import Client

top = group()

DeviceName = Annotated[str, typer.Argument(metavar="BED/DEVICE")]
_LOOPBACK = "127.0.0.1"


@top.command()
def access(bed: BedName, as_json: Json = False) -> None:
    """Print an SSH login for each device that you hold. It works while your lease lasts."""
    with connected() as lab:
        answers = [answer for _, answer in lab.logins.on_bed(bed)]
    logins = {name: fields_of(each.logins[name]) for each in answers for name in sorted(each.logins)}
    consoles = {name: fields_of(each.consoles[name]) for each in answers for name in sorted(each.consoles)}
    if as_json:
        print_json({"bed": bed, "logins": logins, "consoles": consoles})
        return
    every = logins | {f"{name} (console)": login for name, login in consoles.items()}
    shown = ("host", "port", "username", "password")
    rows = [(name, *(str(login[field]) for field in shown)) for name, login in every.items()]
    table(("device", *shown), rows, if_empty="No device of your lease has a login.")
    for host_key in sorted({each["host_key"] for each in every.values()}):
        say(f"Host key: {host_key}")


@top.command(cls=CommandWithDashes)
def ssh(
    context: typer.Context,
    device: DeviceName,
    tty: Annotated[bool, typer.Option("--tty", "-t", help="Give the command a terminal.")] = False,
) -> None:
    """Open a shell on a device that you hold, or run a command there: ssh BED/DEVICE [-- COMMAND...]"""
    with connected() as lab:
        login = lab.logins.ssh(device)
    raise typer.Exit(run_ssh(login, ["-tt"] if tty else [], context.meta["after_dashes"]))


@top.command("ssh-config")
def ssh_config(bed: BedName) -> None:
    """Print a configuration for OpenSSH, with a host BED-DEVICE for each device that you hold."""
    blocks: dict[str, str] = {}
    with connected() as lab:
        for lease, answer in lab.logins.on_bed(bed):
            try:
                folder = _key_folder(lab, lease)
                for device, login in sorted(answer.logins.items()):
                    name = _host_name(f"{label_on(lease, bed)}-{device}", blocks)
                    blocks[name] = host_block(name, login, folder / _digest(login.username))
            except OSError as error:
                raise InvalidArgument(
                    f"Cannot keep the keys in {error.filename}: {error.strerror}. Set XDG_STATE_HOME to another folder."
                ) from error
    if not blocks:
        raise NotFound(f"No device of your lease on {bed} has an SSH login.")
    print("\n".join(blocks.values()), end="", flush=True)


@top.command()
def forward(
    device: DeviceName,
    port: Annotated[int, typer.Argument(min=1, max=65535, metavar="PORT")],
    to: Annotated[
        Optional[str], typer.Option(metavar="ADDRESS", help="An address of your lease, which the device is to dial.")
    ] = None,
    local_port: Annotated[int, typer.Option(min=0, max=65535, metavar="PORT", help="0 picks a free one.")] = 0,
    as_json: Json = False,
) -> None:
    """Make a TCP port of a device that you hold a port of this machine, and print that. Ctrl-C ends it."""
    with connected() as lab:
        login = lab.logins.ssh(device)
        target = "localhost" if to is None else _leased_address(lab, device, to)
    local_port = _free_port(local_port)

    def print_port() -> None:
        if as_json:
            print_json({"host": _LOOPBACK, "port": local_port}, indent=None)
        else:
            say(str(local_port))
            warn(f"{_LOOPBACK}:{local_port} leads to port {port} of {to or device}. Ctrl-C ends it.")

    options = ["-N", "-oExitOnForwardFailure=yes", f"-L{_LOOPBACK}:{local_port}:[{target}]:{port}"]
    raise typer.Exit(run_ssh(login, options, on_ready=print_port))


@top.command()
def sessions(
    subject: Annotated[str, typer.Argument(metavar="BED[/DEVICE]")], limit: Limit = 50, as_json: Json = False
) -> None:
    """List who connected to a bed's devices and what they ran, newest first. An admin sees everyone's."""
    with connected() as lab:
        events = list(islice(lab.logins.events(subject), limit))
    if as_json:
        print_json({"events": events})
    else:
        headers = ("time", "user", "device", "connection", "event", "detail", "task")
        table(headers, map(_row, events), if_empty="Nothing is on record.")


def _row(event: SessionEvent) -> tuple[str, ...]:
    kind = word_for(SessionEventKind, event.kind)
    who = person_words(event.user, event.acted_by)
    return clock(event.at), who, event.device, event.connection_id, kind, event.detail, event.task_id


def _host_name(wanted: str, taken: Collection[str]) -> str:
    """OpenSSH would read a space, a wildcard or a leading dash as something other than a name."""
    name = first = re.sub(r"[^\w.-]|^-", "_", wanted)
    number = 1
    while name in taken:
        name = f"{first}-{(number := number + 1)}"
    return name


def _key_folder(lab: "Client", lease: Lease) -> Path:
    """It also deletes the keys of the user's leases that have ended."""
    state = Path(os.getenv("XDG_STATE_HOME") or Path.home() / ".local/state").absolute()
    user = lab.users.me().user.name if lease.shares else lease.holder
    own = state / "bedkeeper/ssh" / _digest(f"{lab.address} {user}")
    own.mkdir(0o700, parents=True, exist_ok=True)
    # Listed first, so that a lease which begins meanwhile is not taken for one that has ended.
    for ended in {each.name for each in own.iterdir()} - {
        each.lease_id for each in lab.leases.live(mine=True, with_shared=True)
    }:
        shutil.rmtree(own / ended, ignore_errors=True)
    (own / lease.lease_id).mkdir(0o700, exist_ok=True)
    return own / lease.lease_id


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _leased_address(lab: "Client", device: str, typed: str) -> str:
    """The agent would refuse another too, but only when the port is first used."""
    lease, _ = lab.logins.holding(device)
    held = [each for each in lab.logins.facts(device.partition("/")[0]).devices if set(each.keys) & set(lease.keys)]
    leased = [key.rpartition("/")[2] for key in lease.keys if key.startswith(keys.ADDRESS)]
    addresses = [ip_interface(each).ip for each in (*leased, *(one for each in held for one in each.addresses))]
    try:
        if (address := ip_address(typed)) in addresses:
            return str(address)
    except ValueError:
        pass
    raise NotFound(f"{typed!r} is not an address of your lease, which has {', '.join(map(str, addresses)) or 'none'}.")


def _free_port(wanted: int) -> int:
    try:
        with socket.create_server((_LOOPBACK, wanted)) as trial:
            return int(trial.getsockname()[1])
    except OSError as error:
        raise InvalidArgument(f"Cannot listen on port {wanted}: {os.strerror(error.errno or 0)}.") from error
