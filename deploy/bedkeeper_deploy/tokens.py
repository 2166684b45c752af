"""Issues tokens straight from a lab's database."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pydantic import SecretStr

from bedkeeper_common.callers import Service
from bedkeeper_common.settings import DatabaseSettings
from bedkeeper_deploy.errors import LaunchError
from bedkeeper_deploy.ports import Ports
from bedkeeper_deploy.postgres.cluster import Cluster
from bedkeeper_deploy.state import StateDirectory
from bedkeeper_identity import bootstrap


def for_admin(database_url: str, name: str = "admin") -> str:
    return asyncio.run(bootstrap.admin_token(DatabaseSettings(database_url=SecretStr(database_url)), name))


def for_service(database_url: str, service: str) -> str:
    return asyncio.run(
        bootstrap.service_token(DatabaseSettings(database_url=SecretStr(database_url)), Service(service))
    )


@contextmanager
def database_of(folder: Path, database_url: str | None) -> Iterator[str]:
    """The URL that is given, or the private cluster's, which is started for the block if the lab is down."""
    if database_url:
        yield database_url
        return
    if not (folder / "postgres").exists():
        raise LaunchError(f"{folder} holds no lab's database. Name the lab with --state or --database-url.")
    state = StateDirectory(folder.absolute())
    cluster = Cluster(state.path, state.log("postgres"))
    if cluster.server():
        yield cluster.url(state.last_ports()["postgres"])
        return
    with state.owned(), Ports() as ports:
        try:
            cluster.start(port := ports.any())
            yield cluster.url(port)
        finally:
            cluster.stop()
