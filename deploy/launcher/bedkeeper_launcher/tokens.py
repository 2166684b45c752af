"""Works straight on a lab's database: issues tokens, and closes the lab."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from pydantic import SecretStr

from bedkeeper.errors import NotAvailableToYou
from bedkeeper_common.callers import Service
from bedkeeper_common.database import Connection
from bedkeeper_common.durable_files import write_durably
from bedkeeper_common.launch_error import LaunchError
from bedkeeper_common.settings import DatabaseSettings
from bedkeeper_identity import bootstrap
from bedkeeper_launcher.plan import default_state
from bedkeeper_launcher.postgres.cluster import Cluster, data_folder
from bedkeeper_launcher.state import StateDirectory
from bedkeeper_leases import closing

_T = TypeVar("_T")


def for_admin(database_url: str, name: str = "admin") -> str:
    return asyncio.run(bootstrap.admin_token(DatabaseSettings(database_url=SecretStr(database_url)), name))


def for_admin_env(database_url: str, *, is_renewal: bool = False) -> str:
    """Empty if the user "admin" has been disabled, which neither stops the hub nor is undone by it."""
    issue = bootstrap.renewed_admin_token if is_renewal else bootstrap.admin_token
    try:
        return asyncio.run(issue(DatabaseSettings(database_url=SecretStr(database_url)), by="bedkeeperd:up"))
    except NotAvailableToYou:
        return ""


def for_service(database_url: str, service: str) -> str:
    return asyncio.run(
        bootstrap.service_token(DatabaseSettings(database_url=SecretStr(database_url)), Service(service))
    )


def for_broker(database_url: str, name: str) -> str:
    return asyncio.run(bootstrap.broker_token(DatabaseSettings(database_url=SecretStr(database_url)), name))


def close_lab(database_url: str) -> None:
    asyncio.run(closing.close_lab(DatabaseSettings(database_url=SecretStr(database_url))))


def save(token: str, path: Path) -> None:
    try:
        path.parent.mkdir(exist_ok=True)
        write_durably(path, token)
    except OSError as error:
        raise LaunchError(f"Cannot write {path}: {error.strerror}.") from error


def in_identity(state: Path | None, database_url: str | None, change: Callable[[Connection], Awaitable[_T]]) -> _T:
    with database_of(state or default_state(), database_url) as url:
        return asyncio.run(bootstrap.changing_trust(DatabaseSettings(database_url=SecretStr(url)), change))


@contextmanager
def database_of(folder: Path, database_url: str | None) -> Iterator[str]:
    """The URL that is given, or the private cluster's, which is started for the block if the lab is down."""
    if database_url:
        yield database_url
        return
    if not data_folder(folder):
        raise LaunchError(f"{folder} holds no lab's database. Name the lab with --state or --database-url.")
    state = StateDirectory(folder.absolute())
    cluster = Cluster(state.path, state.log("postgres"))
    if cluster.server():
        yield cluster.url(state.last_ports()["postgres"])
        return
    with state.explaining_full_disk(), state.owned(), cluster.started() as url:
        yield url
