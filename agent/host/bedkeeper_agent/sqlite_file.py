"""A SQLite file in the agent's state folder."""

import asyncio
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from bedkeeper.errors import Unavailable

_DURABLE = "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;"


class SqliteFile:
    """Statements run one at a time, off the event loop, and each commits by itself."""

    def __init__(self, path: Path, schema: str, purpose: str) -> None:
        path.touch(0o600)
        self._purpose = purpose
        self._connection = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
        self._connection.executescript(_DURABLE + schema)
        self._thread = ThreadPoolExecutor(1)

    async def run(self, statement: str, *values: object) -> list[Any]:
        try:
            return await asyncio.wrap_future(
                self._thread.submit(lambda: self._connection.execute(statement, values).fetchall())
            )
        except sqlite3.OperationalError as error:
            raise Unavailable(f"The agent cannot use its {self._purpose}: {error}. Tell an admin.") from error

    def close(self) -> None:
        self._thread.shutdown()
        self._connection.close()
