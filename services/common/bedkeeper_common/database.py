"""A service's connections to PostgreSQL. When it cannot be reached, calls fail; nothing falls back to local state."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from datetime import timedelta
from typing import TYPE_CHECKING, TypeAlias

import asyncpg
import orjson
from asyncpg.pool import PoolConnectionProxy

from bedkeeper.errors import BedkeeperError, InvalidArgument, OutcomeUnknown, Unavailable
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
)
# All that opening or tidying a connection can raise. asyncpg calls it an internal error when the server has said its
# last words on an idle connection, and when no host is yet the primary that the URL asks for.
_ANY_FAILURE = (OSError, asyncpg.PostgresError, asyncpg.InterfaceError, asyncpg.InternalClientError)
_TEXT_NOT_STORABLE = (asyncpg.CharacterNotInRepertoireError, asyncpg.UntranslatableCharacterError)


class Database:
    def __init__(self, pool: "asyncpg.Pool[asyncpg.Record]", schema: str) -> None:
        self._pool = pool
        self.schema = schema
        # The last one used. Giving it back to the pool and taking it again costs more than a short statement.
        self._kept: Connection | None = None
        self._waiting = 0

    def reading(self) -> AbstractAsyncContextManager[Connection]:
        """A connection for statements that change nothing. Losing it is `Unavailable`."""
        return _Loan(self, _unavailable)

    def writing(self) -> AbstractAsyncContextManager[Connection]:
        """A connection for one statement that commits by itself. Losing it is `OutcomeUnknown`."""
        return _Loan(self, _outcome_unknown)

    @asynccontextmanager
    async def transaction(self) -> AsyncIterator[Connection]:
        async with self.writing() as connection, connection.transaction():
            yield connection

    async def lend(self) -> Connection:
        kept, self._kept = self._kept, None
        if kept is not None:
            if _is_usable(kept):
                return kept
            await self._release(kept)
        self._waiting += 1
        try:
            async with asyncio.timeout(_POOL_TIMEOUT.total_seconds()):
                return await self._pool.acquire()
        except _ANY_FAILURE as error:
            raise _unavailable() from error
        finally:
            self._waiting -= 1

    async def take_back(self, connection: Connection, *, is_clean: bool) -> None:
        if is_clean and self._kept is None and not self._waiting:
            self._kept = connection
        else:
            await self._release(connection)

    async def _release(self, connection: Connection) -> None:
        with suppress(*_ANY_FAILURE):  # The pool has then closed it.
            await self._pool.release(connection)


class _Loan(AbstractAsyncContextManager[Connection]):
    def __init__(self, database: Database, if_lost: Callable[[], BedkeeperError]) -> None:
        self._database = database
        self._if_lost = if_lost

    async def __aenter__(self) -> Connection:
        self._connection = await self._database.lend()
        return self._connection

    async def __aexit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if error is None:
            await self._database.take_back(self._connection, is_clean=True)
            return
        is_lost = isinstance(error, CONNECTION_LOST) or (
            isinstance(error, asyncpg.InterfaceError | asyncpg.InternalClientError) and not _is_usable(self._connection)
        )
        await self._database.take_back(self._connection, is_clean=False)
        if is_lost:
            raise self._if_lost() from error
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
            init=_use_json,
            reset=_keep_session,
        )
    except (*_ANY_FAILURE, ValueError) as error:
        # A parse error may quote a piece of the URL, and so of the password. A refused certificate is both kinds.
        is_malformed = isinstance(error, ValueError) and not isinstance(error, OSError)
        cause = "the URL is malformed" if is_malformed else str(error) or "no answer"
        raise Unavailable(f"Cannot connect to the database: {cause}. Check the database URL.") from error
    try:
        yield Database(pool, schema)
    finally:
        pool.terminate()


async def listen(settings: DatabaseSettings, channel: str, notified: Callable[[str], None]) -> None:
    """Pass on a channel's notifications for ever. Some are lost while it reconnects, and all behind a pooler."""
    while not settings.database_pooler:
        with suppress(*_ANY_FAILURE):
            url = settings.database_url.get_secret_value()
            connection = await asyncpg.connect(url, timeout=_CONNECT_TIMEOUT.total_seconds())
            try:
                closed = asyncio.Event()
                connection.add_termination_listener(lambda _, closed=closed: closed.set())
                await connection.add_listener(
                    channel, lambda _connection, _pid, _channel, payload: notified(str(payload))
                )
                await closed.wait()
            finally:
                connection.terminate()
        await asyncio.sleep(_RECONNECT_PAUSE.total_seconds())


async def _use_json(connection: "asyncpg.Connection[asyncpg.Record]") -> None:
    await connection.set_type_codec(
        "jsonb", schema="pg_catalog", encoder=lambda value: orjson.dumps(value).decode(), decoder=orjson.loads
    )


async def _keep_session(_: "asyncpg.Connection[asyncpg.Record]") -> None:
    """Replaces the pool's reset query, a round trip at each release. No query here leaves session state behind."""


def _is_usable(connection: Connection) -> bool:
    try:
        return not connection.is_closed()
    except asyncpg.InterfaceError:  # The pool has already taken a broken connection back.
        return False


def _unavailable() -> Unavailable:
    return Unavailable("The database cannot be reached, and nothing was changed. Try again shortly.")


def _outcome_unknown() -> OutcomeUnknown:
    return OutcomeUnknown("The database went away during the call. Repeat it with the same request id.")
