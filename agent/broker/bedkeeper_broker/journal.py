"""The broker's SQLite file: each operation, written before it is sent, and the pins that a restart must pick up."""

import sqlite3
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from bedkeeper.api.broker.v1.broker_service_pb2 import ExecuteResponse, Operation
from bedkeeper.api.identity.v1.identity_service_pb2 import User
from bedkeeper.api.inventory.v1.instrument_pb2 import Instrument
from bedkeeper.api.leases.v1.lease_pb2 import Purpose
from bedkeeper.api.leases.v1.lease_service_pb2 import AcquireLeaseRequest
from bedkeeper.contract.limits import REQUEST_IDS_LAST
from bedkeeper.errors import LimitExceeded, Refused, Unavailable
from bedkeeper_common.request_ids import RequestKey, encoded, reused
from bedkeeper_common.sqlite_thread import SqliteThread

DEFAULT_BYTES_PER_USER = 20 * 2**30
# Each brings the file to the next format.
_MIGRATIONS = (
    """
    CREATE TABLE operations (
        serial INTEGER PRIMARY KEY,
        user TEXT NOT NULL,
        request_id TEXT NOT NULL,
        digest TEXT NOT NULL,
        at REAL NOT NULL,
        key TEXT NOT NULL,
        station TEXT NOT NULL,
        purpose TEXT NOT NULL,
        lease_id TEXT NOT NULL,
        token INTEGER,
        -- One a line.
        commands TEXT NOT NULL,
        -- An encoded ExecuteResponse, or the trouble. With neither, it is being sent or a crash has interrupted it.
        answer BLOB,
        trouble TEXT,
        UNIQUE (user, request_id)
    );
    CREATE INDEX operations_by_key ON operations (key, serial);
    CREATE TABLE pins (
        pin_id TEXT PRIMARY KEY,
        lease_id TEXT NOT NULL,
        is_short INTEGER NOT NULL,
        -- Encoded, so that the safe state needs neither identity nor the inventory.
        user BLOB NOT NULL,
        instrument BLOB NOT NULL
    );
    """,
    """
    -- Of retries whose earlier tries may yet arrive. `refusal` is an encoded google.rpc.Status.
    CREATE TABLE refusals (
        user TEXT, request_id TEXT, digest TEXT NOT NULL, refusal BLOB NOT NULL, PRIMARY KEY (user, request_id)
    );
    """,
    """
    -- Each lease for one operation, from before it is asked for until a pin or its release has taken care of it.
    CREATE TABLE short_leases (request_id TEXT PRIMARY KEY, user BLOB NOT NULL, request BLOB NOT NULL);
    """,
    """
    -- NULL for the id of a deleted operation. That stays for good, so that its commands are never sent again.
    ALTER TABLE refusals ADD COLUMN at REAL;
    UPDATE refusals SET at = CAST(strftime('%s') AS REAL);
    CREATE INDEX refusals_by_age ON refusals (at) WHERE at IS NOT NULL;
    -- The size of each user's commands and answers.
    CREATE TABLE usage (user TEXT PRIMARY KEY, size INTEGER NOT NULL);
    INSERT INTO usage SELECT user, sum(length(commands) + ifnull(length(answer), 0)) FROM operations GROUP BY user;
    CREATE TRIGGER operation_added AFTER INSERT ON operations BEGIN
        INSERT INTO usage VALUES (new.user, length(new.commands))
        ON CONFLICT (user) DO UPDATE SET size = size + excluded.size;
    END;
    CREATE TRIGGER operation_answered AFTER UPDATE OF answer ON operations BEGIN
        UPDATE usage SET size = size + ifnull(length(new.answer), 0) - ifnull(length(old.answer), 0)
        WHERE user = new.user;
    END;
    CREATE TRIGGER operation_deleted AFTER DELETE ON operations BEGIN
        UPDATE usage SET size = size - length(old.commands) - ifnull(length(old.answer), 0) WHERE user = old.user;
        INSERT INTO refusals VALUES (old.user, old.request_id, '', x'', NULL);
    END;
    """,
    "ALTER TABLE operations ADD COLUMN acted_by TEXT NOT NULL DEFAULT '';",
)
_BEGIN = """
    INSERT INTO operations SELECT NULL, ?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, NULL, NULL, ?11
    WHERE NOT EXISTS (SELECT 1 FROM refusals WHERE user = ?1 AND request_id = ?2) RETURNING serial
"""
_KEEP_REFUSAL = """
    INSERT OR IGNORE INTO refusals SELECT ?1, ?2, ?3, ?4, ?5
    WHERE NOT EXISTS (SELECT 1 FROM operations WHERE user = ?1 AND request_id = ?2)
"""
_EARLIER = """
    SELECT digest, answer, trouble, NULL FROM operations WHERE user = ?1 AND request_id = ?2
    UNION ALL SELECT digest, NULL, NULL, refusal FROM refusals WHERE user = ?1 AND request_id = ?2
"""
# Few, since a command that is about to be sent waits for the step.
_ROWS_PER_STEP = 50
_DELETE_OPERATIONS = """
    DELETE FROM operations WHERE at < ? AND serial IN (SELECT serial FROM operations ORDER BY serial LIMIT ?)
    RETURNING 1
"""
_DELETE_REFUSALS = "DELETE FROM refusals WHERE rowid IN (SELECT rowid FROM refusals WHERE at < ? LIMIT ?) RETURNING 1"


@dataclass(frozen=True)
class Pin:
    pin_id: str
    lease_id: str
    # The broker took the lease itself, for one operation.
    is_short: bool
    user: User
    instrument: Instrument


@dataclass(frozen=True)
class ShortLease:
    user: User
    request: AcquireLeaseRequest


@dataclass(frozen=True)
class EarlierRequest:
    # Empty if the operation has been deleted from the log.
    digest: str
    answer: ExecuteResponse | None
    trouble: str | None
    refusal: bytes | None


class Journal:
    def __init__(self, path: Path, bytes_per_user: int = DEFAULT_BYTES_PER_USER) -> None:
        self._bytes_per_user = bytes_per_user
        self._sql = SqliteThread(path)
        if (found := self._sql.connection.execute("PRAGMA user_version").fetchone()[0]) > len(_MIGRATIONS):
            self.close()
            raise Unavailable(f"{path} is from a newer broker. Run that version.")
        for number, migration in enumerate(_MIGRATIONS[found:], found + 1):
            self._sql.connection.executescript(f"BEGIN; {migration} PRAGMA user_version = {number}; COMMIT;")

    def close(self) -> None:
        self._sql.close()

    async def earlier(self, user: str, request_id: str) -> EarlierRequest | None:
        for digest, answer, trouble, refusal in await self._sql.run(_EARLIER, user, request_id):
            return EarlierRequest(
                digest, None if answer is None else ExecuteResponse.FromString(answer), trouble, refusal
            )
        return None

    async def keep_refusal(self, key: RequestKey, refusal: Refused) -> None:
        """Unless the request has been begun or refused already."""
        await self._sql.run(_KEEP_REFUSAL, key.caller, key.request_id, key.digest, encoded(refusal), time.time())

    async def require_room(self, user: str) -> None:
        if await self._sql.run("SELECT 1 FROM usage WHERE user = ? AND size >= ?", user, self._bytes_per_user):
            raise LimitExceeded(
                f"The commands and replies of {user} in this broker's log have reached {self._bytes_per_user:,} bytes, "
                "the limit for one user. Nothing was sent. Ask an admin to set BEDKEEPER_BROKER_LOG_RETENTION, or to "
                "raise BEDKEEPER_USER_BROKER_LOG_BYTES.",
                limit="BEDKEEPER_USER_BROKER_LOG_BYTES",
            )

    def delete_old_operations(self, retention_period: timedelta) -> AsyncIterator[int]:
        return self._delete_in_steps(_DELETE_OPERATIONS, retention_period)

    def delete_expired_refusals(self) -> AsyncIterator[int]:
        return self._delete_in_steps(_DELETE_REFUSALS, REQUEST_IDS_LAST)

    async def _delete_in_steps(self, statement: str, age: timedelta) -> AsyncIterator[int]:
        while deleted := await self._sql.run(statement, time.time() - age.total_seconds(), _ROWS_PER_STEP):
            yield len(deleted)

    async def begin(self, operation: Operation, *, digest: str, key: str, token: int | None) -> int:
        values = (
            *(operation.user, operation.request_id, digest, time.time(), key, operation.station),
            *(Purpose.Name(operation.purpose), operation.lease_id, token, "\n".join(operation.commands)),
            operation.acted_by,
        )
        with suppress(sqlite3.IntegrityError):
            for (serial,) in await self._sql.run(_BEGIN, *values):
                return int(serial)
        raise reused()

    async def finish(self, serial: int, answer: ExecuteResponse | None, trouble: str | None) -> None:
        encoded = None if answer is None else answer.SerializeToString()
        await self._sql.run("UPDATE operations SET answer = ?, trouble = ? WHERE serial = ?", encoded, trouble, serial)

    async def unread_replies(self, key: str, *, within: timedelta) -> int:
        """How many operations, since the last that was answered, were left unfinished or hid a query in a write."""
        query = "SELECT at, commands, answer FROM operations WHERE key = ? ORDER BY serial DESC LIMIT 100"
        unread = 0
        for at, commands, stored in await self._sql.run(query, key):
            answer = ExecuteResponse.FromString(stored or b"")
            if at < time.time() - within.total_seconds() or any(answer.replies) or answer.data:
                break
            unread += stored is None or "?" in commands
        return unread

    async def operations(self, key: str, *, user: str, before: int, limit: int) -> list[tuple[int, Operation]]:
        query = """
            SELECT serial, at, acted_by, request_id, user, station, purpose, lease_id, commands,
                answer IS NOT NULL, trouble
            FROM operations WHERE key = ? AND ? IN ('', user) AND serial < ? ORDER BY serial DESC LIMIT ?
        """
        found = []
        for serial, at, acted_by, *texts, commands, completed, trouble in await self._sql.run(
            query, key, user, before or 2**62, limit
        ):
            operation = Operation(commands=commands.split("\n"), completed=bool(completed), trouble=trouble or "")
            operation.request_id, operation.user, operation.station, purpose, operation.lease_id = texts
            operation.purpose, operation.acted_by = Purpose.Value(purpose), acted_by
            operation.at.FromMicroseconds(int(at * 1e6))
            found.append((serial, operation))
        return found

    async def pins(self) -> list[Pin]:
        return [
            Pin(pin_id, lease_id, bool(is_short), User.FromString(user), Instrument.FromString(instrument))
            for pin_id, lease_id, is_short, user, instrument in await self._sql.run("SELECT * FROM pins")
        ]

    async def add_pin(self, pin: Pin) -> None:
        encoded = pin.user.SerializeToString(), pin.instrument.SerializeToString()
        await self._sql.run("INSERT INTO pins VALUES (?, ?, ?, ?, ?)", pin.pin_id, pin.lease_id, pin.is_short, *encoded)

    async def remove_pin(self, pin: Pin) -> None:
        await self._sql.run("DELETE FROM pins WHERE pin_id = ?", pin.pin_id)

    async def short_leases(self) -> list[ShortLease]:
        rows = await self._sql.run("SELECT user, request FROM short_leases")
        return [ShortLease(User.FromString(user), AcquireLeaseRequest.FromString(request)) for user, request in rows]

    async def add_short_lease(self, asked: ShortLease) -> None:
        stored = asked.user.SerializeToString(), asked.request.SerializeToString()
        await self._sql.run("INSERT INTO short_leases VALUES (?, ?, ?)", asked.request.request_id, *stored)

    async def remove_short_lease(self, asked: ShortLease) -> None:
        await self._sql.run("DELETE FROM short_leases WHERE request_id = ?", asked.request.request_id)
