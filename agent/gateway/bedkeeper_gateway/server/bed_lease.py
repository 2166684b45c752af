"""The gateway's own lease, which keeps its callers from each other, and the lock on the devices."""

import hmac
import secrets
import threading
from dataclasses import astuple, dataclass, replace
from datetime import timedelta
from typing import BinaryIO
from uuid import uuid4

from bedkeeper_common.durable_files import is_locked, try_lock
from bedkeeper_gateway.journal.database import Database, Transaction
from bedkeeper_gateway.server.arguments import Leased
from bedkeeper_gateway.server.refusals import Answer, Refusal, Stage
from bedkeeper_gateway.state_directory import StateDirectory


@dataclass(frozen=True)
class _Lease:
    subject: str
    lease_id: str
    token: str
    expires_at: float

    def answer(self, now: float) -> Answer:
        left = self.expires_at - now
        return {"lease_id": self.lease_id, "token": self.token, "holder": self.subject, "expires_in_s": left}


class BedLease:
    def __init__(self, database: Database, state_dir: StateDirectory, ttl: timedelta) -> None:
        self._database = database
        self._bed_lock = state_dir.bed_lock
        self._command_lock = state_dir.command_lock
        self._ttl = ttl.total_seconds()
        # Testing the bed lock takes it for an instant, which must not cause a submit to be refused.
        self._lock_probe = threading.Lock()

    def acquire(self, subject: str) -> Answer:
        with self._database.transaction() as transaction:
            live = _live(transaction)
            if live and live.subject != subject:
                left = live.expires_at - transaction.now
                raise Refusal(
                    Stage.LEASE, f"{live.subject} holds the gateway's lease, for {left:.0f} s unless renewed."
                )
            if not live:
                transaction.audit("lease_acquired", subject=subject)
            lease = live or _Lease(subject, str(uuid4()), secrets.token_hex(16), 0)
            return self._renew(transaction, lease) | {"renewed": live is not None}

    def heartbeat(self, subject: str, asked: Leased) -> Answer:
        with self._database.transaction() as transaction:
            return self._renew(transaction, _required(transaction, subject, asked))

    def release(self, subject: str, asked: Leased) -> Answer:
        with self._database.transaction() as transaction:
            if is_held := _is_held(_live(transaction), subject, asked):
                transaction.sql.execute("DELETE FROM lease")
                transaction.audit("lease_released", subject=subject)
        return {"released": is_held}

    def status(self, subject: str) -> Answer:
        with self._database.transaction() as transaction:
            live = _live(transaction)
        with self._lock_probe:
            status = {
                "leased": live is not None,
                "holder": live and live.subject,
                "bed_busy": is_locked(self._bed_lock) or is_locked(self._command_lock),
            }
        return status | (live.answer(transaction.now) if live and live.subject == subject else {})

    def require(self, subject: str, asked: Leased) -> None:
        with self._database.transaction() as transaction:
            _required(transaction, subject, asked)

    def lock_bed(self) -> BinaryIO:
        with self._lock_probe:
            if lock := try_lock(self._bed_lock):
                if not is_locked(self._command_lock):
                    return lock
                lock.close()
        raise Refusal(Stage.BED_BUSY, "A run or another operation is using the bed. Try again when it has ended.")

    def _renew(self, transaction: Transaction, lease: _Lease) -> Answer:
        lease = replace(lease, expires_at=transaction.now + self._ttl)
        transaction.sql.execute("DELETE FROM lease")
        transaction.sql.execute("INSERT INTO lease VALUES (?, ?, ?, ?)", astuple(lease))
        return lease.answer(transaction.now)


def _live(transaction: Transaction) -> _Lease | None:
    row = transaction.sql.execute("SELECT * FROM lease WHERE expires_at > ?", (transaction.now,)).fetchone()
    return _Lease(**row) if row else None


def _is_held(lease: _Lease | None, subject: str, asked: Leased) -> bool:
    if lease is None or (lease.subject, lease.lease_id) != (subject, asked.lease_id):
        return False
    return hmac.compare_digest(lease.token.encode(), str(asked.token).encode())


def _required(transaction: Transaction, subject: str, asked: Leased) -> _Lease:
    lease = _live(transaction)
    if lease is None or not _is_held(lease, subject, asked):
        raise Refusal(Stage.LEASE, "This is not your live lease. Call lease_acquire, and give its lease_id and token.")
    return lease
