"""`console` and `power`, which reach a device whose SSH server does not answer."""

import os
from typing import Annotated, Literal

import typer

from bedkeeper.api.agent.v1.power_service_pb2 import POWER_STATE_UNKNOWN, PowerState
from bedkeeper.cli.access import DeviceName
from bedkeeper.cli.openssh import run_ssh
from bedkeeper.cli.options import Json, RequestId, connected, group
from bedkeeper.cli.output import print_json, say, warn
from bedkeeper.contract.consoles import DEFAULT_LINGER, linger_command
from bedkeeper.contract.enums import word_for

top = group()


@top.command()
def console(
    device: DeviceName,
    linger: Annotated[
        str, typer.Option(metavar="DURATION", help="How long to go on printing after piped input has ended.")
    ] = DEFAULT_LINGER,
) -> None:
    """Attach to the serial console of a device that you hold, and see what it has printed. Enter ~. leaves."""
    command = linger_command(linger)
    with connected() as lab:
        login = lab.logins.console(device)
    if is_typed := os.isatty(0):
        warn(f"This is the console of {device}. Ctrl-C goes to the device. To leave, press Enter and type ~.")
    raise typer.Exit(run_ssh(login, ["-tt" if is_typed else "-T"], [command]))


@top.command()
def power(
    action: Annotated[Literal["on", "off", "cycle", "status"], typer.Argument(metavar="on|off|cycle|status")],
    device: DeviceName,
    request_id: RequestId = "",
    as_json: Json = False,
) -> None:
    """Switch a device that you hold, with no shutdown, and print the state that its controller reports."""
    with connected() as lab:
        found = lab.power(device, action, request_id=request_id)
    state = word_for(PowerState, found.state)
    if as_json:
        print_json({"device": device, "action": action, "state": state, "detail": found.detail})
        return
    say(state)
    if found.state == POWER_STATE_UNKNOWN:
        warn(found.detail if action == "status" else f"The command was accepted. {found.detail}")
