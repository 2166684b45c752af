"""A SQLite file in the agent's state folder."""

import sqlite3
from pathlib import Path
from typing import Any

from bedkeeper.errors import Unavailable
from bedkeeper_common.sqlite_thread import SqliteThread


class SqliteFile:
    """Only its owner may read it. A statement that the disk refuses raises Unavailable."""

    def __init__(self, path: Path, schema: str, purpose: str) -> None:
        path.touch(0o600)
        self._purpose = purpose
        self._sql = SqliteThread(path, schema)

    async def run(self, statement: str, *values: object) -> list[Any]:
        try:
            return await self._sql.run(statement, *values)
        except sqlite3.OperationalError as error:
            raise Unavailable(f"The agent cannot use its {self._purpose}: {error}. Tell an admin.") from error

    def close(self) -> None:
        self._sql.close()
