"""A service's connections to PostgreSQL. When it cannot be reached, calls fail; nothing falls back to local state."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, TypeAlias

import asyncpg
import orjson
from asyncpg.pool import PoolConnectionProxy

from bedkeeper.errors import InvalidArgument, OutcomeUnknown, Unavailable
from bedkeeper_common.session_timeouts import limit_session, limiting_each_transaction
from bedkeeper_common.settings import DatabaseSettings

if TYPE_CHECKING:
    Connection: TypeAlias = PoolConnectionProxy[asyncpg.Record]
else:
    Connection = PoolConnectionProxy

_CONNECT_TIMEOUT = timedelta(seconds=5)
_RECONNECT_PAUSE = timedelta(milliseconds=500)
_POOL_TIMEOUT = timedelta(seconds=15)
_STATEMENT_TIMEOUT = timedelta(minutes=2)
# Each transaction reads its state after taking a lock, which a snapshot from before the lock would defeat.
_SESSION = {"default_transaction_isolation": "read committed", "jit": "off"}

# What asyncpg raises when the server goes away, restarts or stops answering. TimeoutError is an OSError.
CONNECTION_LOST = (
    OSError,
    asyncpg.PostgresConnectionError,
    asyncpg.OperatorInterventionError,
    asyncpg.InsufficientResourcesError,
    asyncpg.ReadOnlySQLTransactionError,
    asyncpg.IdleInTransactionSessionTimeoutError,
)
# All that opening or resetting a connection can raise. asyncpg calls it an internal error when the server has sent a
# fatal error on an idle connection, and when no host is yet the primary that the URL asks for.
_ANY_FAILURE = (OSError, asyncpg.PostgresError, asyncpg.InterfaceError, asyncpg.InternalClientError)
_TEXT_NOT_STORABLE = (asyncpg.CharacterNotInRepertoireError, asyncpg.UntranslatableCharacterError)
_STATEMENT_MISPLACED = (asyncpg.DuplicatePreparedStatementError, asyncpg.InvalidSQLStatementNameError)
_POOLER_PROBES = 5
_DISK_FULL = "The database's disk is full"
_BEHIND_A_POOLER = "The database is behind a pooler such as PgBouncer, so set BEDKEEPER_DATABASE_POOLER=true"


class Database:
    def __init__(self, pool: "asyncpg.Pool[asyncpg.Record]", schema: str) -> None:
        self._pool = pool
        self.schema = schema
        # The last one used. Giving it back to the pool and taking it again costs more than a short statement.
        self._cached: Connection | None = None
        self._waiting = 0
        # With no room for its log, PostgreSQL says so to one caller and stops. Later callers get the same cause.
        self.stopped_on_full_disk = False

    def reading(self) -> AbstractAsyncContextManager[Connection]:
        """A connection for statements that change nothing. Losing it is `Unavailable`."""
        return _AcquiredConnection(self, may_write=False)

    def writing(self) -> AbstractAsyncContextManager[Connection]:
        """A connection for one statement that commits by itself. Losing it is `OutcomeUnknown`."""
        return _AcquiredConnection(self, may_write=True)

    @asynccontextmanager
    async def transaction(self) -> AsyncIterator[Connection]:
        async with self.writing() as connection, connection.transaction():
            yield connection

    async def acquire(self) -> Connection:
        cached, self._cached = self._cached, None
        if cached is not None:
            if _is_usable(cached):
                return cached
            await self._return_to_pool(cached)
        self._waiting += 1
        try:
            async with asyncio.timeout(_POOL_TIMEOUT.total_seconds()):
                return await self._pool.acquire()
        except _ANY_FAILURE as error:
            raise self.unavailable(error) from error
        finally:
            self._waiting -= 1

    async def release(self, connection: Connection, *, is_clean: bool) -> None:
        if is_clean and self._cached is None and not self._waiting:
            self._cached = connection
        else:
            await self._return_to_pool(connection)

    def unavailable(self, error: BaseException) -> Unavailable:
        if self.stopped_on_full_disk or isinstance(error, asyncpg.DiskFullError):
            return Unavailable(f"{_DISK_FULL}, and nothing was changed. An admin must make room on it.")
        if isinstance(error, asyncpg.InsufficientResourcesError):
            return Unavailable(f"The database is at a limit ({error.message}), and nothing was changed. Tell an admin.")
        return Unavailable("The database cannot be reached, and nothing was changed. Try again shortly.")

    def outcome_unknown(self) -> OutcomeUnknown:
        what = f"{_DISK_FULL}, and it stopped" if self.stopped_on_full_disk else "The database went away"
        return OutcomeUnknown(f"{what} during the call. Repeat it with the same request id.")

    async def _return_to_pool(self, connection: Connection) -> None:
        with suppress(*_ANY_FAILURE):  # The pool has then closed it.
            await self._pool.release(connection)


class _AcquiredConnection(AbstractAsyncContextManager[Connection]):
    def __init__(self, database: Database, *, may_write: bool) -> None:
        self._database = database
        self._may_write = may_write

    async def __aenter__(self) -> Connection:
        self._connection = await self._database.acquire()
        return self._connection

    async def __aexit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if error is None:
            self._database.stopped_on_full_disk = False
            await self._database.release(self._connection, is_clean=True)
            return
        is_lost = isinstance(error, CONNECTION_LOST) or (
            isinstance(error, asyncpg.InterfaceError | asyncpg.InternalClientError) and not _is_usable(self._connection)
        )
        await self._database.release(self._connection, is_clean=False)
        if any(
            isinstance(each, asyncpg.DiskFullError) and each.severity_en == "PANIC" for each in (error, error.__cause__)
        ):
            self._database.stopped_on_full_disk = True
        # The server has rolled back what it had no room for, unless it stopped.
        is_rolled_back = isinstance(error, asyncpg.InsufficientResourcesError) and error.severity_en == "ERROR"
        if is_lost and self._may_write and not is_rolled_back:
            raise self._database.outcome_unknown() from error
        if is_lost:
            raise self._database.unavailable(error) from error
        if isinstance(error, _STATEMENT_MISPLACED):
            raise Unavailable(f"{_BEHIND_A_POOLER} for every service. Nothing was changed.") from error
        if isinstance(error, _TEXT_NOT_STORABLE):
            raise InvalidArgument("Text may not hold a NUL character. Remove it.") from error


@asynccontextmanager
async def connect(settings: DatabaseSettings, schema: str) -> AsyncIterator[Database]:
    """A pool whose connections read and write jsonb as Python values."""
    try:
        pool = await asyncpg.create_pool(
            settings.database_url.get_secret_value(),
            min_size=1,
            max_size=settings.database_connections,
            timeout=_CONNECT_TIMEOUT.total_seconds(),
            command_timeout=_STATEMENT_TIMEOUT.total_seconds(),
            statement_cache_size=0 if settings.database_pooler else 100,
            # PgBouncer refuses most start-up parameters, so behind it the database's own defaults must do.
            server_settings={"application_name": f"bedkeeper-{schema}"}
            | ({} if settings.database_pooler else _SESSION),
            connection_class=limiting_each_transaction(settings.database_idle_timeout)
            if settings.database_pooler
            else asyncpg.Connection,
            init=partial(_set_up, settings),
            reset=_skip_reset,
        )
    except (*_ANY_FAILURE, ValueError) as error:
        if isinstance(error, asyncpg.ProtocolViolationError) and "startup parameter" in str(error):
            # PgBouncer has one code for all that it refuses.
            raise Unavailable(f"{_BEHIND_A_POOLER}. It said: {error}.") from error
        # A parse error may quote a piece of the URL, and so of the password. A refused certificate is both kinds.
        is_malformed = isinstance(error, ValueError) and not isinstance(error, OSError)
        cause = "the URL is malformed" if is_malformed else str(error) or "no answer"
        raise Unavailable(f"Cannot connect to the database: {cause}. Check the database URL.") from error
    try:
        database = Database(pool, schema)
        if not settings.database_pooler and await _shares_sessions(database, settings):
            raise Unavailable(f"{_BEHIND_A_POOLER}.")
        yield database
    finally:
        pool.terminate()


async def _shares_sessions(database: Database, settings: DatabaseSettings) -> bool:
    """Whether a pooler gives one session to several clients, so that one could run another's prepared statement."""
    # Statements without arguments are not prepared. Their status, such as "SELECT 1", counts the rows.
    async with database.reading() as first:
        if await first.execute(f"SELECT WHERE pg_backend_pid() = {first.get_server_pid()}") == "SELECT 1":
            return False
        url, timeout = settings.database_url.get_secret_value(), _CONNECT_TIMEOUT.total_seconds()
        second = await asyncpg.connect(url, timeout=timeout, command_timeout=timeout, statement_cache_size=0)
        try:
            for _ in range(_POOLER_PROBES):
                session = await second.fetchval("SELECT pg_backend_pid()")
                if await first.execute(f"SELECT WHERE pg_backend_pid() = {session}") == "SELECT 1":
                    return True
        finally:
            second.terminate()
    return False


async def listen(settings: DatabaseSettings, channel: str, notified: Callable[[str], None]) -> None:
    """Pass on a channel's notifications for ever. Some are lost while it reconnects, and all behind a pooler."""
    while not settings.database_pooler:
        with suppress(*_ANY_FAILURE):
            url = settings.database_url.get_secret_value()
            connection = await asyncpg.connect(url, timeout=_CONNECT_TIMEOUT.total_seconds())
            try:
                await limit_session(connection, settings.database_idle_timeout)
                closed = asyncio.Event()
                connection.add_termination_listener(lambda _, closed=closed: closed.set())
                await connection.add_listener(
                    channel, lambda _connection, _pid, _channel, payload: notified(str(payload))
                )
                await closed.wait()
            finally:
                connection.terminate()
        await asyncio.sleep(_RECONNECT_PAUSE.total_seconds())


async def _set_up(settings: DatabaseSettings, connection: "asyncpg.Connection[asyncpg.Record]") -> None:
    if not settings.database_pooler:
        await limit_session(connection, settings.database_idle_timeout)
    await connection.set_type_codec("jsonb", schema="pg_catalog", encoder=to_json, decoder=orjson.loads)


def to_json(value: object) -> str:
    """A timedelta becomes seconds. Unlike days, they do not stretch when the session's time zone changes its clocks."""
    return orjson.dumps(value, default=timedelta.total_seconds).decode()


async def _skip_reset(_: "asyncpg.Connection[asyncpg.Record]") -> None:
    """Replaces the pool's reset query, a round trip at each release. No query here leaves session state behind."""


def _is_usable(connection: Connection) -> bool:
    try:
        return not connection.is_closed()
    except asyncpg.InterfaceError:  # The pool has already taken a broken connection back.
        return False
