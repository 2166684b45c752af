"""Closes a lab straight in its database, for a restore that leaves no trace there, such as a disk snapshot's."""

from bedkeeper_common.callers import Service
from bedkeeper_common.database import connect
from bedkeeper_common.migrations import migrate
from bedkeeper_common.settings import DatabaseSettings
from bedkeeper_leases.commands import Close
from bedkeeper_leases.store import Store


async def close_lab(settings: DatabaseSettings) -> None:
    async with connect(settings, Service.LEASES) as database:
        await migrate(database, "bedkeeper_leases")
        await Store(database, settings.database_connections).change(
            Close(reason="the database was restored from a snapshot")
        )
