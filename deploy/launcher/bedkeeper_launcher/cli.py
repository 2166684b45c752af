"""The `bedkeeperd` command. It imports the servers only once it needs them, as they may not be installed."""

import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from bedkeeper.cli.options import program
from bedkeeper.errors import BedkeeperError
from bedkeeper.transport.program_setup import (
    collect_garbage_less_often,
    ignore_opentelemetry_plugins,
    turn_off_grpc_fork_handlers,
)
from bedkeeper_common.launch_error import LaunchError
from bedkeeper_common.ports import LOOPBACK
from bedkeeper_gateway import cli as gateway
from bedkeeper_launcher import agent, signing_keys, systemd
from bedkeeper_launcher.extras import require_server
from bedkeeper_launcher.options import DatabaseUrl, State, UnitUser
from bedkeeper_launcher.plan import DEFAULT_PORT, HUB_SERVICES, Plan, default_state
from bedkeeper_launcher.serving import BOARD, exit_with_launcher, serve_service

app = program("bedkeeperd", "Run a Bedkeeper lab.")
app.add_typer(agent.app, name="agent")
app.add_typer(gateway.app, name="gateway")
app.add_typer(signing_keys.app, name="signing-key")

_SERVICES = (*HUB_SERVICES, "broker")


@app.command()
def up(
    state: State = None,
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="N", help="For clients; 0 picks one.")] = DEFAULT_PORT,
    database_url: DatabaseUrl = None,
    demo: Annotated[bool, typer.Option("--demo", help="Add the demo lab, unless the lab has a manifest.")] = False,
    listen: Annotated[str, typer.Option(metavar="HOST", help="Any address but loopback needs TLS.")] = LOOPBACK,
    advertise: Annotated[str | None, typer.Option(metavar="HOST", help="The name that clients connect to.")] = None,
    tls_cert: Annotated[Path | None, typer.Option(metavar="FILE", exists=True, dir_okay=False, help="PEM.")] = None,
    tls_key: Annotated[Path | None, typer.Option(metavar="FILE", exists=True, dir_okay=False, help="PEM.")] = None,
    ca: Annotated[
        Path | None, typer.Option(metavar="FILE", exists=True, dir_okay=False, help="Its issuer, unless self-signed.")
    ] = None,
    insecure: Annotated[bool, typer.Option("--insecure", help="No TLS: something else encrypts.")] = False,
    board: Annotated[bool, typer.Option(help="Serve the lab board, on the sixth port after --port.")] = True,
    metrics_port: Annotated[
        int | None, typer.Option(min=1, max=65530, metavar="N", help="Serve metrics on this port and the next five.")
    ] = None,
) -> None:
    """Run every service until Ctrl-C, and restart any that dies."""
    require_server()
    from bedkeeper_launcher.up import run_until_stopped

    plan = Plan(
        state=(state or default_state()).absolute(),
        port=port,
        database_url=database_url,
        listen=listen.strip("[]"),
        advertise=(advertise or listen).strip("[]"),
        tls_cert=tls_cert and tls_cert.absolute(),
        tls_key=tls_key and tls_key.absolute(),
        ca=ca.absolute() if ca else tls_cert and tls_cert.absolute(),
        insecure=insecure,
        board=board,
        metrics_port=metrics_port,
    )
    run_until_stopped(plan, demo=demo)


@app.command()
def demo() -> None:
    """Book a bed and run a job in a throw-away lab, step by step, and exit."""
    require_server()
    from bedkeeper_launcher.demo.tour import tour

    tour()


@app.command()
def serve(service: Annotated[str, typer.Argument(metavar="SERVICE", help=", ".join((*_SERVICES, BOARD)))]) -> None:
    """Run one service, with its settings in BEDKEEPER_* variables."""
    require_server()
    serve_service(_known(service, (*_SERVICES, BOARD)))


@app.command()
def admin_token(
    name: Annotated[str, typer.Option("--user", metavar="NAME", help="Created or made an admin if need be.")] = "admin",
    state: State = None,
    database_url: DatabaseUrl = None,
) -> None:
    """Print a new token for an admin, straight from the database."""
    require_server()
    from bedkeeper_launcher import tokens

    with tokens.database_of(state or default_state(), database_url) as url:
        print(tokens.for_admin(url, name))


@app.command()
def service_token(
    services: Annotated[list[str], typer.Argument(metavar="SERVICE...", help=", ".join(_SERVICES))],
    into: Annotated[
        Path | None, typer.Option(metavar="DIR", exists=True, file_okay=False, help="Write DIR/SERVICE/token instead.")
    ] = None,
    broker_name: Annotated[
        str | None, typer.Option("--name", metavar="NAME", help="A broker's name. Its token is good for no other.")
    ] = None,
    state: State = None,
    database_url: DatabaseUrl = None,
) -> None:
    """Print the BEDKEEPER_SERVICE_TOKEN that `serve SERVICE` needs."""
    require_server()
    from bedkeeper_launcher import tokens

    names = [_known(service, _SERVICES) for service in services]
    if ("broker" in names) != (broker_name is not None):
        raise LaunchError("A broker's token, and no other, is for one name: service-token broker --name NAME")
    with tokens.database_of(state or default_state(), database_url) as url:
        for name in names:
            token = tokens.for_broker(url, broker_name or "") if name == "broker" else tokens.for_service(url, name)
            tokens.save(token, into / name / "token") if into else print(token)


@app.command()
def close(state: State = None, database_url: DatabaseUrl = None) -> None:
    """Grant nothing until `bedkeeper lab reopen`. Run it before you start a hub on a disk snapshot."""
    require_server()
    from bedkeeper_launcher import tokens

    with tokens.database_of(state or default_state(), database_url) as url:
        tokens.close_lab(url)
    print("The lab is closed. Start the hub, and see `bedkeeper lab status`.")


@app.command()
def backup(
    file: Annotated[Path, typer.Argument(metavar="FILE", dir_okay=False)],
    state: State = None,
    database_url: DatabaseUrl = None,
) -> None:
    """Write the database, jobs' files and gateways' keys to one file. The hub may be running."""
    require_server()
    from bedkeeper_launcher.backups.commands import back_up

    _clean_up_on_sigterm()
    print(back_up(file.absolute(), (state or default_state()).absolute(), database_url))


@app.command()
def restore(
    file: Annotated[Path, typer.Argument(metavar="FILE", exists=True, dir_okay=False)],
    replace: Annotated[bool, typer.Option("--replace", help="Destroy the lab that is there now.")] = False,
    state: State = None,
    database_url: DatabaseUrl = None,
) -> None:
    """Put a backup in place while the hub is stopped. The lab is then closed until `bedkeeper lab reopen`."""
    require_server()
    from bedkeeper_launcher.backups.commands import restore_backup

    _clean_up_on_sigterm()
    print(restore_backup(file, (state or default_state()).absolute(), database_url, replace=replace))


@app.command()
def upgrade_postgres(
    state: State = None,
    old_bin: Annotated[
        Path | None,
        typer.Option(metavar="DIR", exists=True, file_okay=False, help="The old version's programs, if not found."),
    ] = None,
) -> None:
    """Move the private cluster to the newest PostgreSQL that is installed, while the hub is stopped."""
    require_server()
    from bedkeeper_launcher.postgres.upgrading import upgrade_cluster

    _clean_up_on_sigterm()
    print(upgrade_cluster((state or default_state()).absolute(), old_bin and old_bin.absolute()))


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def systemd_unit(context: typer.Context, state: State = None, user: UnitUser = None) -> None:
    """Print a unit that runs the hub. It also takes the options of `up`."""
    systemd.print_hub_unit(context, state or default_state(), user)


@gateway.app.command()
def simulate(
    folder: Annotated[Path, typer.Argument(metavar="DIR")],
    keep: Annotated[bool, typer.Option("--keep", hidden=True, help="Serve what the launcher has written.")] = False,
) -> None:
    """Run a simulated bed's devices until Ctrl-C, and write a gateway's configuration for them."""
    gateway.require_extra()
    from bedkeeper_simulation.bed import simulate_bed

    simulate_bed(folder.absolute(), is_written=keep)


def main() -> None:
    collect_garbage_less_often()
    turn_off_grpc_fork_handlers()
    ignore_opentelemetry_plugins()
    exit_with_launcher()
    try:
        app(prog_name="bedkeeperd")
    except (LaunchError, BedkeeperError) as error:
        sys.exit(f"bedkeeperd: {error}")


def _clean_up_on_sigterm() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)


def _known(service: str, among: tuple[str, ...]) -> str:
    if service not in among:
        raise LaunchError(f"There is no service {service!r}. Choose among {', '.join(among)}.")
    return service
