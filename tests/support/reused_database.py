"""One migrated database for test after test. Most of a new one's cost is in its sessions, whose caches start cold."""

import asyncio
import io
from collections import defaultdict
from contextlib import asynccontextmanager
from unittest.mock import patch

import asyncpg

from bedkeeper_common.settings import DatabaseSettings

_CREATE_POOL = asyncpg.create_pool
_MOST_SPARE_CONNECTIONS = 12
# Deleted rows keep their room, by which the planner estimates.
_MOST_TABLE_BYTES = 2 * 2**20
_OWN = "oid >= 16384"
_TABLES = f"""
    SELECT oid::regclass::text, relnamespace::regnamespace::text, relname FROM pg_class WHERE {_OWN} AND relkind = 'r'
"""
_SEQUENCES = f"SELECT oid::regclass::text FROM pg_class WHERE {_OWN} AND relkind = 'S'"
_TABLE_BYTES = f"SELECT sum(pg_relation_size(oid)) FROM pg_class WHERE {_OWN} AND relkind = 'r'"
# It changes with the schema, the database's settings and the planner's statistics.
_CATALOGUE = f"""
    SELECT md5(string_agg(version, ' ' ORDER BY version)) FROM (
        SELECT concat(xmin, ':', reltuples) FROM pg_class WHERE {_OWN}
        UNION ALL SELECT xmin::text FROM pg_attribute WHERE attrelid >= 16384
        UNION ALL SELECT xmin::text FROM pg_proc WHERE {_OWN}
        UNION ALL SELECT xmin::text FROM pg_constraint WHERE {_OWN}
        UNION ALL SELECT xmin::text FROM pg_trigger
        UNION ALL SELECT xmin::text FROM pg_namespace
        UNION ALL SELECT xmin::text FROM pg_db_role_setting
        UNION ALL SELECT xmin::text FROM pg_database WHERE datname = current_database()
    ) entries (version)
"""
_END_OTHER_SESSIONS = """
    SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity
    WHERE datname = current_database() AND pid <> pg_backend_pid() AND pid <> ALL ($1)
"""


class ReusedDatabase:
    """Each test finds the template's rows. After one that changed more than rows, the next gets a new copy."""

    def __init__(self, postgres, template):
        self._postgres = postgres
        self._template = template
        self._loop = asyncio.get_running_loop()
        self._url = None
        self._rows = None
        self._loans = []
        self._spare = defaultdict(list)

    @asynccontextmanager
    async def lent(self):
        """Gives its URL. Within the block, a service that connects to it gets an earlier service's sessions."""
        if self._url is None:
            await self._create()
        is_reset = False
        try:
            with patch.object(asyncpg, "create_pool", self._pool):
                yield self._url
            is_reset = await self._reset()
        finally:
            if not is_reset:
                self.drop()

    def drop(self):
        url, self._url = self._url, None
        for loan in self._loans:
            loan.pool.terminate()
        self._loans.clear()
        self._spare.clear()
        if url:
            self._sql.terminate()
            self._postgres.drop_database(url)

    async def _create(self):
        url = self._postgres.new_database(like=self._template)
        # As a replica it runs no trigger, and so checks no foreign key.
        self._sql = await asyncpg.connect(url, server_settings={"session_replication_role": "replica"})
        self._url, self._catalogue = url, await self._sql.fetchval(_CATALOGUE)
        if self._rows is None:
            await self._read_template()

    async def _read_template(self):
        self._rows, statements = {}, []
        for table, schema, name in await self._sql.fetch(_TABLES):
            statements.append(f"DELETE FROM {table}")
            await self._sql.copy_from_table(name, schema_name=schema, output=(rows := io.BytesIO()))
            if rows.getvalue():
                self._rows[schema, name] = rows.getvalue()
        for (sequence,) in await self._sql.fetch(_SEQUENCES):
            value, is_called = await self._sql.fetchrow(f"SELECT last_value, is_called FROM {sequence}")
            statements.append(f"SELECT setval('{sequence}', {value}, {is_called})")
        self._emptying = ";".join(statements)

    async def _reset(self):
        spare = [loan for loans in self._spare.values() for loan in loans]
        if self._sql.is_closed() or any(not loan.has_ended for loan in self._loans):
            return False
        self._loans = spare
        # Or a statement that a stopped service has left could commit into the next test.
        await self._sql.execute(_END_OTHER_SESSIONS, [pid for loan in spare for pid in loan.sessions])
        if await self._sql.fetchval(_CATALOGUE) != self._catalogue:
            return False
        if await self._sql.fetchval(_TABLE_BYTES) > _MOST_TABLE_BYTES:
            return False
        await self._sql.execute(self._emptying)
        for (schema, name), rows in self._rows.items():
            await self._sql.copy_to_table(name, schema_name=schema, source=memoryview(rows))
        return True

    async def _pool(self, url, **options):
        if url != self._url or asyncio.get_running_loop() is not self._loop:
            return await _CREATE_POOL(url, **options)
        [settings] = options["init"].args
        alike = [getattr(settings, name) for name in DatabaseSettings.model_fields]
        spare = self._spare[options["server_settings"]["application_name"], *alike]
        if spare:
            earlier = spare.pop()
            for connection in earlier.taken:
                await earlier.pool.release(connection)
            loan = _Loan(earlier.pool, earlier.sessions, spare)
        else:
            loan = _Loan(await _CREATE_POOL(url, **options), set(), spare)
        self._loans.append(loan)
        return loan


class _Loan:
    """A pool, as `bedkeeper_common.database` uses it. When that ends it, the pool is kept if it is at rest."""

    def __init__(self, pool, sessions, spare):
        self.pool, self.sessions, self._spare = pool, sessions, spare
        self.taken = set()
        self.has_ended = False

    async def acquire(self):
        if self.has_ended:
            raise asyncpg.InterfaceError("pool is closed")
        self.taken.add(connection := await self.pool.acquire())
        self.sessions.add(connection.get_server_pid())
        return connection

    async def release(self, connection):
        if not self.has_ended:
            await self.pool.release(connection)
            self.taken.discard(connection)

    def terminate(self):
        self.has_ended = True
        # A Database holds on to the connection that it used last.
        if len(self.taken) <= 1 and all(map(_is_idle, self.taken)) and self.pool.get_size() <= _MOST_SPARE_CONNECTIONS:
            self._spare.append(self)
        else:
            self.pool.terminate()


def _is_idle(connection):
    try:
        return not (connection.is_closed() or connection.is_in_transaction())
    except asyncpg.InterfaceError:
        return False
