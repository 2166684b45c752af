"""The outcome of each power request, and where each device's password was last accepted."""

import time
from pathlib import Path

from bedkeeper.api.agent.v1.power_service_pb2 import PowerReading
from bedkeeper.contract.limits import REQUEST_IDS_LAST
from bedkeeper.contract.statuses import status_of
from bedkeeper.errors import BedkeeperError
from bedkeeper_agent.sqlite_file import SqliteFile
from bedkeeper_common.request_ids import RequestKey, refusal_in, reused

_SCHEMA = """
    CREATE TABLE IF NOT EXISTS requests (
        user TEXT NOT NULL,
        request_id TEXT NOT NULL,
        digest TEXT NOT NULL,
        at REAL NOT NULL,
        -- An encoded PowerReading, or else an encoded Status.
        reading BLOB,
        error BLOB,
        PRIMARY KEY (user, request_id)
    );
    CREATE INDEX IF NOT EXISTS requests_by_age ON requests (at);
    CREATE TABLE IF NOT EXISTS controllers (
        device TEXT NOT NULL,
        -- Changes whenever the secret is stored.
        secret_version TEXT NOT NULL,
        url TEXT NOT NULL,
        PRIMARY KEY (device, secret_version)
    );
"""
_DELETE_OLD = "DELETE FROM requests WHERE rowid IN (SELECT rowid FROM requests WHERE at < ? LIMIT 100)"


class PowerJournal(SqliteFile):
    def __init__(self, state: Path) -> None:
        super().__init__(state / "power.sqlite", _SCHEMA, "record of power commands")

    async def outcome(self, key: RequestKey) -> PowerReading | BedkeeperError | None:
        find = "SELECT digest, reading, error FROM requests WHERE (user, request_id) = (?, ?)"
        for digest, reading, error in await self.run(find, key.caller, key.request_id):
            if digest != key.digest:
                return reused()
            return refusal_in(error) if error else PowerReading.FromString(reading)
        return None

    async def keep(self, key: RequestKey, outcome: PowerReading | BedkeeperError) -> None:
        if isinstance(outcome, PowerReading):
            encoded: tuple[bytes | None, ...] = outcome.SerializeToString(), None
        else:
            encoded = None, status_of(outcome).SerializeToString()
        put = "INSERT OR REPLACE INTO requests VALUES (?, ?, ?, ?, ?, ?)"
        await self.run(put, key.caller, key.request_id, key.digest, time.time(), *encoded)

    async def delete_some_old(self) -> None:
        await self.run(_DELETE_OLD, time.time() - REQUEST_IDS_LAST.total_seconds())

    async def controller_of(self, device: str, secret_version: str) -> str:
        find = "SELECT url FROM controllers WHERE (device, secret_version) = (?, ?)"
        return next((str(url) for (url,) in await self.run(find, device, secret_version)), "")

    async def pin_controller(self, device: str, secret_version: str, url: str) -> None:
        await self.run("INSERT OR IGNORE INTO controllers VALUES (?, ?, ?)", device, secret_version, url)
