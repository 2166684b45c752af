"""Has PostgreSQL give up on a service whose host is lost. By its defaults, that service's locks stay for two hours."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import timedelta
from typing import Any

import asyncpg

# They also end a session that is silent outside a transaction, or in the middle of a statement's messages.
_KEEPALIVES = """
    SET tcp_keepalives_idle = '10s'; SET tcp_keepalives_interval = '5s'; SET tcp_keepalives_count = 4;
    SET tcp_user_timeout = '30s'
"""


def _idle_timeout(timeout: timedelta) -> str:
    return f"idle_in_transaction_session_timeout = {max(1, timeout // timedelta(milliseconds=1))}"


def set_local_idle_timeout(timeout: timedelta) -> str:
    """The statement that limits each pause between the statements of the current transaction."""
    return f"SET LOCAL {_idle_timeout(timeout)}"


async def limit_session(connection: "asyncpg.Connection[asyncpg.Record]", timeout: timedelta) -> None:
    # Not start-up parameters, which PgBouncer refuses even in session mode.
    await connection.execute(f"SET {_idle_timeout(timeout)}; {_KEEPALIVES}")


def limiting_each_transaction(timeout: timedelta) -> "type[asyncpg.Connection[asyncpg.Record]]":
    """A connection class for use behind a pooler, where each transaction may get another session."""

    class PooledConnection(asyncpg.Connection):
        @asynccontextmanager
        async def transaction(self, **options: Any) -> AsyncIterator[None]:  # type: ignore[override]
            async with super().transaction(**options):
                await self.execute(set_local_idle_timeout(timeout))
                yield

    return PooledConnection
