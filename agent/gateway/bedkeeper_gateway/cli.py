"""`bedkeeperd gateway ...`. It imports the gateway only once it needs it, as its extra may not be installed."""

from datetime import UTC, datetime
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from bedkeeper.cli.options import group
from bedkeeper.cli.output import say, table
from bedkeeper.contract.durations import parse_duration
from bedkeeper.errors import InvalidArgument
from bedkeeper_gateway.state_directory import StateDirectory

if TYPE_CHECKING:
    from bedkeeper_gateway.config import Config

app = group("Run the gateway on a bed's jump host.")

_EXTRA = ("asyncssh", "mcp", "orjson", "pydantic", "pydantic_settings", "pytest", "starlette", "uvicorn")

ConfigFile = Annotated[Path, typer.Option("--config", metavar="FILE", envvar="BEDKEEPER_GATEWAY_CONFIG")]


@app.command()
def sample_config() -> None:
    """Print a configuration to start from."""
    print((files(__package__) / "sample.toml").read_text(), end="")


@app.command()
def systemd_unit() -> None:
    """Print the systemd unit."""
    print((files(__package__) / "bedkeeper-gateway.service").read_text(), end="")


@app.command()
def new_key(
    config: ConfigFile, admin: Annotated[bool, typer.Option("--admin", help="The admin key, not the run key.")] = False
) -> None:
    """Print a new key, once. It replaces the old one at once."""
    keys = _read(config).keys
    from bedkeeper_gateway.server import auth

    try:
        print(auth.new_key(keys, auth.ADMIN if admin else auth.RUN))
    except OSError as error:
        raise InvalidArgument(f"Cannot write {keys}: {error.strerror}.") from error


@app.command()
def check(config: ConfigFile) -> None:
    """Check the configuration, this host, and the login to each device."""
    settings = _read(config)
    from bedkeeper_gateway.server.host_checks import check_host

    checks = check_host(settings)
    table(
        ("check", "result", "detail"),
        [(each["check"], "ok" if each["ok"] else "FAILED", each["detail"]) for each in checks],
    )
    raise typer.Exit(0 if all(each["ok"] for each in checks) else 1)


@app.command()
def serve(config: ConfigFile) -> None:
    """Serve until SIGINT or SIGTERM. A running job goes on."""
    settings = _read(config)
    from bedkeeper_gateway.server import http

    http.serve(settings)


@app.command()
def gc(config: ConfigFile, older_than: Annotated[str, typer.Option(metavar="DURATION")] = "30d") -> None:
    """Remove old records and folders. It is safe while the gateway serves."""
    state_dir = _state_dir(config)
    from bedkeeper_gateway.journal.database import Database
    from bedkeeper_gateway.journal.gc import collect

    database = Database(state_dir)
    database.prepare()
    removed, gc_before = collect(state_dir, database, parse_duration(older_than))
    before = datetime.fromtimestamp(gc_before, UTC).isoformat(timespec="seconds")
    say(f"Removed {removed:,} records. For a request whose deadline was {before} or earlier, not found proves nothing.")


@app.command()
def audit_verify(config: ConfigFile) -> None:
    """Check that no line of the audit log was edited, added or removed."""
    state_dir = _state_dir(config)
    from bedkeeper_gateway.journal.database import Database

    count, fault = Database(state_dir).verify_audit()
    say(f"{state_dir.audit_log}: {fault}." if fault else f"{state_dir.audit_log}: all {count:,} lines are sound.")
    raise typer.Exit(1 if fault else 0)


def require_extra() -> None:
    if not all(map(find_spec, _EXTRA)):
        raise InvalidArgument("The gateway is not installed. Install its [gateway] extra: pip install '.[gateway]'")


def _read(path: Path) -> "Config":
    require_extra()
    from bedkeeper_gateway.config import read_config

    return read_config(path)


def _state_dir(config: Path) -> StateDirectory:
    state_dir = StateDirectory(_read(config).state)
    try:
        state_dir.journal.open("r+b").close()
    except OSError as error:
        raise InvalidArgument(
            f"Cannot open {state_dir.journal}: {error.strerror}. Has the gateway served yet?"
        ) from error
    return state_dir
