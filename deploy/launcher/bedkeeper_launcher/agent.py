"""`bedkeeperd agent ...`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from bedkeeper.cli.options import group
from bedkeeper_agent.systemd_unit import ENDED, SERVICE_SETTINGS
from bedkeeper_launcher.extras import require_agent
from bedkeeper_launcher.options import UnitUser
from bedkeeper_launcher.systemd import print_unit

app = group("Run the agent of a lab host.")
app.callback()(require_agent)

AgentState = Annotated[Path, typer.Option(metavar="DIR", help="The agent's identity, secrets and records.")]


@app.command()
def run(
    state: AgentState,
    join: Annotated[
        str | None,
        typer.Option(
            metavar="CODE", envvar="BEDKEEPER_JOIN_CODE", help="From `bedkeeper agent add`. Later starts need none."
        ),
    ] = None,
    listen: Annotated[
        str | None, typer.Option(metavar="HOST", help="[default: every address, or loopback if the hub is there]")
    ] = None,
    advertise: Annotated[
        str | None,
        typer.Option(metavar="HOST", help="Where users and the hub connect. [default: its address toward the hub]"),
    ] = None,
    port: Annotated[
        int | None,
        typer.Option(min=0, max=65533, metavar="N", help="This and the next two; 0 picks free ones. [default: 7420]"),
    ] = None,
) -> None:
    """Serve this host's devices until Ctrl-C. It remembers --listen, --advertise and --port."""
    from bedkeeper_agent.addresses import AddressOptions
    from bedkeeper_agent.hub_presence import AgentEnded
    from bedkeeper_agent.main import run_agent
    from bedkeeper_common import logs

    logs.configure("agent")
    try:
        run_agent(state.absolute(), join, AddressOptions(listen, advertise, port))
    except AgentEnded as ending:
        print(f"bedkeeperd: {ending}", file=sys.stderr)
        sys.exit(ENDED)


@app.command()
def secret(
    state: AgentState,
    name: Annotated[str | None, typer.Argument(metavar="NAME", help="As the manifest has it.")] = None,
    list_names: Annotated[bool, typer.Option("--list", help="List the secrets, by name and kind.")] = False,
    remove: Annotated[bool, typer.Option("--remove", help="Remove this secret.")] = False,
) -> None:
    """Store or replace a device's password or private key, from standard input or a prompt. No restart is needed."""
    from bedkeeper_agent import secret_command

    if list_names and not (name or remove):
        for each, kind in secret_command.list_secrets(state).items():
            print(f"{each}\t{kind}")
    elif name and not list_names:
        print((secret_command.remove_secret if remove else secret_command.store_secret)(state, name))
    else:
        raise typer.BadParameter("Give a NAME, a NAME with --remove, or --list alone.")


@app.command()
def systemd_unit(
    state: Annotated[Path, typer.Option(metavar="DIR", help="As for `agent run`.")] = Path("/var/lib/bedkeeper-agent"),
    user: UnitUser = None,
) -> None:
    """Print a unit that runs an agent which has joined."""
    print_unit("agent", ["agent", "run"], state, user, SERVICE_SETTINGS)
