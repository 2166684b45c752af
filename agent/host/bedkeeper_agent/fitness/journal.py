"""The claims that this host has asked for, and the resets that it may have sent."""

import json
import time
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Self

from bedkeeper.api.leases.v1 import fitness_pb2 as api
from bedkeeper_agent.sqlite_file import SqliteFile

# A hub that is restored from a backup may ask again for a reset that has been sent since.
_RETENTION_PERIOD = timedelta(days=30)
_SCHEMA = """
    CREATE TABLE IF NOT EXISTS claims (claim_id TEXT PRIMARY KEY, at REAL NOT NULL);
    CREATE TABLE IF NOT EXISTS resets (
        key TEXT NOT NULL,
        reset_id TEXT NOT NULL,
        at REAL NOT NULL,
        -- A ResetOutcome.
        outcome INTEGER NOT NULL,
        reason TEXT NOT NULL,
        PRIMARY KEY (key, reset_id)
    );
    CREATE INDEX IF NOT EXISTS resets_by_age ON resets (at);
"""
# A claim with no reset beside it proves that none was sent, so no reset is deleted before the claims that precede it.
_DELETE_OLD_RESETS = """
    DELETE FROM resets WHERE rowid IN (
        SELECT rowid FROM resets
        WHERE at < ? AND NOT EXISTS (SELECT 1 FROM claims WHERE claims.at <= resets.at) LIMIT 100
    )
"""


@dataclass(frozen=True)
class Reset:
    outcome: api.ResetOutcome.ValueType
    # Why it counts as failed. Empty if it does not.
    reason: str = ""

    @classmethod
    def unknown(cls, why: str) -> Self:
        return cls(api.RESET_OUTCOME_UNSPECIFIED, why)


NOT_SENT = Reset(api.RESET_OUTCOME_NOT_SENT)


class ResetJournal(SqliteFile):
    def __init__(self, state: Path) -> None:
        super().__init__(state / "resets.sqlite", _SCHEMA, "record of resets")

    async def add_claim(self, claim_id: str) -> None:
        await self.run("INSERT INTO claims VALUES (?, ?)", claim_id, time.time())

    async def has_claim(self, claim_id: str) -> bool:
        return bool(await self.run("SELECT 1 FROM claims WHERE claim_id = ?", claim_id))

    async def forget_claim(self, claim_id: str) -> None:
        old = time.time() - _RETENTION_PERIOD.total_seconds()
        await self.run("DELETE FROM claims WHERE claim_id = ? OR at < ?", claim_id, old)
        await self.run(_DELETE_OLD_RESETS, old)

    async def find(self, key: str, reset_id: str) -> Reset | None:
        rows = await self.run("SELECT outcome, reason FROM resets WHERE (key, reset_id) = (?, ?)", key, reset_id)
        return Reset(*rows[0]) if rows else None

    async def keep(self, ids_by_key: Mapping[str, str], reset: Reset) -> None:
        put = "INSERT OR REPLACE INTO resets SELECT key, value, ?, ?, ? FROM json_each(?)"
        await self.run(put, time.time(), reset.outcome, reset.reason, json.dumps(dict(ids_by_key)))
