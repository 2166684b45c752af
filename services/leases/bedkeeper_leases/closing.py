"""Works straight on the database: closes a lab whose restore leaves no trace, and keeps a moved one open."""

from bedkeeper_common.callers import Service
from bedkeeper_common.database import connect
from bedkeeper_common.migrations import migrate
from bedkeeper_common.settings import DatabaseSettings
from bedkeeper_leases.commands import Close
from bedkeeper_leases.store import Store

# For the transaction that restores a dump. A schema from before this table is recognised by the migrations.
MARK_AS_RESTORED = """
    DO $$ BEGIN
        IF to_regclass('leases.origin') IS NOT NULL THEN UPDATE leases.origin SET storage = 'a dump'; END IF;
    END $$;
"""
_PRESENT_ORIGIN = "SELECT storage, timeline FROM leases.present_origin()"
# A restore or a failover that the original had yet to notice must still close the copy.
_CARRY_ORIGIN_OVER = """
    UPDATE leases.origin o SET
        storage = CASE WHEN o.storage = $1 THEN present.storage ELSE o.storage END,
        timeline = CASE WHEN o.timeline = $2 THEN present.timeline WHEN o.timeline IS NOT NULL THEN 'another' END
    FROM leases.present_origin() present
"""


async def present_origin(settings: DatabaseSettings) -> tuple[str, str]:
    async with connect(settings, Service.LEASES) as database:
        await migrate(database, "bedkeeper_leases")
        async with database.reading() as connection:
            [(storage, timeline)] = await connection.fetch(_PRESENT_ORIGIN)
    return storage, timeline


async def accept_move(settings: DatabaseSettings, origin: tuple[str, str]) -> None:
    """This database is a whole copy of the one at `origin`, which is never used again. So no lease was lost."""
    async with connect(settings, Service.LEASES) as database, database.writing() as connection:
        await connection.execute(_CARRY_ORIGIN_OVER, *origin)


async def close_lab(settings: DatabaseSettings) -> None:
    async with connect(settings, Service.LEASES) as database:
        await migrate(database, "bedkeeper_leases")
        await Store(database, settings.database_connections).change(
            Close(reason="the database was restored from a snapshot")
        )
