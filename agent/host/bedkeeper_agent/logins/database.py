"""The SQLite file of the logins and of the record of their use."""

import asyncio
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from bedkeeper.errors import Unavailable

_SCHEMA = """
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = FULL;
    -- The columns are the fields of issuing.Account.
    CREATE TABLE IF NOT EXISTS accounts (
        username TEXT PRIMARY KEY,
        password TEXT NOT NULL,
        private_key TEXT NOT NULL,
        lease_id TEXT NOT NULL,
        user TEXT NOT NULL,
        token_id TEXT NOT NULL,
        task_id TEXT NOT NULL,
        bed TEXT NOT NULL,
        path TEXT NOT NULL,
        is_console INTEGER NOT NULL,
        UNIQUE (lease_id, user, token_id, task_id, bed, path, is_console)
    );
    CREATE TABLE IF NOT EXISTS events (
        serial INTEGER PRIMARY KEY AUTOINCREMENT,
        user TEXT NOT NULL,
        -- Counts this user's events.
        number INTEGER NOT NULL,
        at REAL NOT NULL,
        -- Both folded.
        bed TEXT NOT NULL,
        device TEXT NOT NULL,
        -- An encoded SessionEvent.
        event BLOB NOT NULL
    );
    CREATE INDEX IF NOT EXISTS events_by_user ON events (user, number);
    CREATE INDEX IF NOT EXISTS events_by_bed ON events (bed, serial);
    CREATE TRIGGER IF NOT EXISTS event_added AFTER INSERT ON events BEGIN
        DELETE FROM events WHERE user = new.user AND number <= new.number - 50000;
    END;
"""


class LoginDatabase:
    """Statements run one at a time, off the event loop, and each commits by itself."""

    def __init__(self, state_dir: Path) -> None:
        (path := state_dir / "logins.sqlite").touch(0o600)
        self._connection = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
        self._connection.executescript(_SCHEMA)
        self._thread = ThreadPoolExecutor(1)

    async def run(self, statement: str, *values: object) -> list[Any]:
        try:
            return await asyncio.wrap_future(
                self._thread.submit(lambda: self._connection.execute(statement, values).fetchall())
            )
        except sqlite3.OperationalError as error:
            raise Unavailable(f"The agent cannot use its record of logins: {error}. Tell an admin.") from error

    def close(self) -> None:
        self._thread.shutdown()
        self._connection.close()
