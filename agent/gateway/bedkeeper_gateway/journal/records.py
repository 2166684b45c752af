"""The record of each request, which can always say whether it reached the device."""

import sqlite3
from dataclasses import asdict, dataclass, replace
from enum import StrEnum, auto

from bedkeeper_gateway.journal.database import Transaction
from bedkeeper_gateway.server.refusals import Answer, Refusal, Stage


class State(StrEnum):
    RECEIVED = auto()
    REJECTED = auto()
    STARTING = auto()
    STARTED = auto()
    NOT_STARTED = auto()


@dataclass(frozen=True)
class Record:
    task_id: str
    request_id: str | None
    subject: str
    digest: str
    options_digest: str
    not_after: float | None
    received_at: float = 0
    state: str = State.RECEIVED
    stage: str | None = None
    error: str | None = None
    journal_id: str = ""

    @property
    def digests(self) -> Answer:
        return {"xlsx_sha256": self.digest, "bundle_sha256": self.digest}

    @property
    def answer(self) -> Answer:
        """The answer to the submit, and to every repeat of it."""
        ids = {
            "request_id": self.request_id,
            "request_record": "recorded" if self.request_id else "none",
            "journal_id": self.journal_id,
            "subject": self.subject,
        }
        if self.state == State.STARTED:
            # A bundle's cases are known only once its code has run.
            return {"ok": True, "task_id": self.task_id, "sha256": self.digest, "case_ids": []} | self.digests | ids
        return Refusal(Stage(self.stage or ""), self.error or "").answer | ids

    @property
    def query_answer(self) -> Answer:
        has_started = self.state == State.STARTED
        return {
            "request_id": self.request_id,
            "state": self.state,
            "stage": self.stage,
            "reached_device": has_started,
            "received_at": self.received_at,
            "not_after": self.not_after,
            **self.digests,
            **({"task_id": self.task_id} if has_started else {}),
        }


def admit(transaction: Transaction, new: Record) -> Record | None:
    """The record, which is an earlier one's if this is a repeat. None if the id is another request's."""
    if earlier := by_request_id(transaction, new.request_id):
        same = (earlier.subject, earlier.digest, earlier.options_digest) == (
            new.subject,
            new.digest,
            new.options_digest,
        )
        return earlier if same else None
    record = replace(new, received_at=transaction.now, journal_id=transaction.journal_id)
    fields = asdict(record)
    transaction.sql.execute(f"INSERT INTO requests VALUES ({', '.join(f':{name}' for name in fields)})", fields)
    _audit(transaction, record)
    if record.not_after is not None and transaction.now >= record.not_after:
        late = Refusal(Stage.ADMISSION, "not_after has passed by the gateway's time. Send a new request id.")
        return transition(transaction, record, State.REJECTED, late)
    return record


def transition(transaction: Transaction, record: Record, state: State, refusal: Refusal | None = None) -> Record:
    """Changes nothing if its state has changed meanwhile. Gives the current record."""
    moved = (
        replace(record, state=state, stage=refusal.stage, error=str(refusal))
        if refusal
        else replace(record, state=state)
    )
    changed = transaction.sql.execute(
        "UPDATE requests SET state = ?, stage = ?, error = ? WHERE task_id = ? AND state = ?",
        (moved.state, moved.stage, moved.error, record.task_id, record.state),
    )
    if changed.rowcount:
        _audit(transaction, moved)
    return by_task_id(transaction, record.task_id) or moved


def by_request_id(transaction: Transaction, request_id: str | None) -> Record | None:
    return _one(transaction.sql.execute("SELECT * FROM requests WHERE request_id = ?", (request_id,)))


def by_task_id(transaction: Transaction, task_id: str) -> Record | None:
    return _one(transaction.sql.execute("SELECT * FROM requests WHERE task_id = ?", (task_id,)))


def unfinished(transaction: Transaction) -> list[Record]:
    rows = transaction.sql.execute("SELECT * FROM requests WHERE state IN (?, ?)", (State.RECEIVED, State.STARTING))
    return [Record(**row) for row in rows]


def received_before(transaction: Transaction, cutoff: float) -> list[Record]:
    return [Record(**row) for row in transaction.sql.execute("SELECT * FROM requests WHERE received_at < ?", (cutoff,))]


def forget(transaction: Transaction, removed: list[Record]) -> None:
    transaction.gc_before = max([transaction.gc_before, *(record.not_after or 0 for record in removed)])
    transaction.sql.executemany("DELETE FROM requests WHERE task_id = ?", [(record.task_id,) for record in removed])
    transaction.sql.execute("UPDATE journal SET gc_before = ?", (transaction.gc_before,))
    transaction.audit("gc", removed=len(removed), gc_before=transaction.gc_before)


def _one(rows: sqlite3.Cursor) -> Record | None:
    return next((Record(**row) for row in rows.fetchall()), None)


def _audit(transaction: Transaction, record: Record) -> None:
    transaction.audit(
        record.state,
        request_id=record.request_id,
        task_id=record.task_id,
        subject=record.subject,
        digest=record.digest,
        stage=record.stage,
        reached_device=record.state == State.STARTED,
    )
