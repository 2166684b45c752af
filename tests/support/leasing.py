"""Short ways to say things to the lease service, and to look behind it."""

import asyncio
from contextlib import asynccontextmanager
from datetime import timedelta
from uuid import uuid4

from bedkeeper.api.leases.v1.lease_pb2 import (
    AddressPool,
    AddressRange,
    Alternative,
    AlternativeList,
    Group,
    KeySet,
    Tenure,
)
from bedkeeper.api.leases.v1.lease_service_pb2 import AcquireLeaseRequest
from tests.support.waiting import eventually

HOUR = timedelta(hours=1)
SECOND = timedelta(seconds=1)
MAINTENANCE = Tenure(purpose="PURPOSE_MAINTENANCE")
HEARTBEAT = Tenure(term="TERM_HEARTBEAT", ttl=HOUR)
LOCK = "hashtextextended('bedkeeper leases', 0)"


def some(count, *keys):
    return Group(count=count, options=[KeySet(keys=[key]) for key in keys])


def any_of(*alternatives):
    """Each alternative is a key, or a list of keys that are all needed."""
    wanted = [[keys] if isinstance(keys, str) else keys for keys in alternatives]
    return AlternativeList(alternatives=[Alternative(groups=[some(len(keys), *keys)]) for keys in wanted])


def addresses(count, first, last, *, beside=()):
    groups = [some(1, key) for key in beside] + [Group(count=count, pool=0)]
    pool = AddressPool(label="the pool", ranges=[AddressRange(first=first, last=last)])
    return AlternativeList(alternatives=[Alternative(groups=groups)], pools=[pool])


async def acquire(actor, *keys, **fields):
    want = {"keys": KeySet(keys=keys)} if keys else {}
    return (await actor.leases.AcquireLease(**want, **fields)).lease


async def current(actor, lease):
    return (await actor.leases.GetLease(lease_id=lease.lease_id)).lease


async def held_keys(actor):
    return [state.key for state in (await actor.leases.ListKeys(page_size=10_000)).keys]


async def token_of(sql, key):
    return await sql.fetchval("SELECT coalesce(max(token), 0) FROM leases.keys WHERE key = $1", key)


async def pass_time(sql, span):
    """Move every stored time back, which is how the database would look after `span`."""
    columns = await sql.fetch("""
        SELECT table_name, array_agg(column_name::text) AS names FROM information_schema.columns
        WHERE table_schema = 'leases' AND data_type = 'timestamp with time zone' GROUP BY table_name
    """)
    async with sql.transaction():
        await sql.execute(f"SELECT pg_advisory_xact_lock({LOCK})")
        for table, names in columns:
            await sql.execute(
                f"UPDATE leases.{table} SET {', '.join(f'{n} = {n} - $1::interval' for n in names)}", span
            )
        for name in dict(columns)["leases"]:
            await sql.execute(
                """UPDATE leases.events
                SET lease = jsonb_set(lease, ARRAY[$1], to_jsonb((lease->>$1)::timestamptz - $2::interval))
                WHERE lease->>$1 IS NOT NULL""",
                name,
                span,
            )


async def set_time_slice(sql, length):
    """With "0", each transaction does one step of any long work."""
    body = f"SELECT interval '{length}'"
    await sql.execute(f"CREATE OR REPLACE FUNCTION leases.time_slice() RETURNS interval LANGUAGE sql AS $${body}$$")


@asynccontextmanager
async def changes_held_up(sql):
    """Holds the lock that every change takes. Gives a function that waits until so many changes stand behind it."""

    async def until_waiting(count):
        waiting = """
            SELECT count(*) >= $1 FROM pg_locks
            WHERE locktype = 'advisory' AND NOT granted
                AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
        """
        await eventually(lambda: sql.fetchval(waiting, count), f"{count} changes behind the lock")

    async with sql.transaction():
        await sql.execute(f"SELECT pg_advisory_xact_lock({LOCK})")
        yield until_waiting


async def race(sql, calls):
    """Results or errors of calls that are all inside the database before any of them may go on."""
    async with changes_held_up(sql) as until_waiting:
        tasks = []
        for call in calls:  # One by one, or they would share a batch and a connection.
            tasks.append(asyncio.create_task(call))
            await until_waiting(len(tasks))
    return await asyncio.gather(*tasks, return_exceptions=True)


class Wait:
    """A WaitForLease stream that is read in the background."""

    def __init__(self, actor, *keys, timeout=HOUR, is_detached=False, **fields):
        want = {"keys": KeySet(keys=keys)} if keys else {}
        self.actor = actor
        self.request = AcquireLeaseRequest(**want, **{"request_id": str(uuid4())} | fields)
        self.place = None
        self.task = asyncio.create_task(self._read(timeout=timeout, is_detached=is_detached))

    async def _read(self, **how):
        async for news in self.actor.leases.WaitForLease(acquire=self.request, **how):
            if news.HasField("waiter"):
                self.place = news.waiter
        return news.lease

    async def queued(self, position=None):
        def stands():
            assert not self.task.done(), self.task
            return self.place and position in (None, self.place.position)

        await eventually(stands, f"position {position}")
        return self

    async def granted(self):
        """The lease, confirmed."""
        lease = await asyncio.wait_for(self.task, 60)
        return (await self.actor.leases.ConfirmLease(lease_id=lease.lease_id)).lease

    async def leave(self):
        self.task.cancel()
        await self.actor.leases.LeaveQueue(request_id=self.request.request_id)


async def queue_up(actor, *keys, **fields):
    return await Wait(actor, *keys, **fields).queued()


async def give_back(actor, lease):
    return (await actor.leases.ReleaseLease(lease_id=lease.lease_id)).lease


async def events_of(actor, **filters):
    """Oldest first."""
    return (await actor.leases.ListEvents(page_size=1000, **filters)).events[::-1]
