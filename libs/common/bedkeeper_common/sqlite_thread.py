"""A SQLite file that a lab host writes durably, off the event loop."""

import asyncio
import sqlite3
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

_DURABLE = "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;"


class SqliteThread:
    """Statements run on one thread, in the order of the calls, and each commits by itself."""

    def __init__(self, path: Path, schema: str = "") -> None:
        # For direct use only before the first statement is started.
        self.connection = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
        self.connection.executescript(_DURABLE + schema)
        self._thread = ThreadPoolExecutor(1)

    def start(self, statement: str, *values: object) -> Future[list[Any]]:
        return self._thread.submit(lambda: self.connection.execute(statement, values).fetchall())

    def run(self, statement: str, *values: object) -> asyncio.Future[list[Any]]:
        return asyncio.wrap_future(self.start(statement, *values))

    def close(self) -> None:
        self._thread.shutdown()
        self.connection.close()
