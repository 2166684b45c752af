"""The gateway's SQLite file, with the time and the audit log that every transaction shares."""

import os
import sqlite3
import time
from collections import deque
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from uuid import uuid4

from bedkeeper.errors import InvalidArgument
from bedkeeper_common import logs
from bedkeeper_common.durable_files import write_durably
from bedkeeper_gateway.journal import audit_log
from bedkeeper_gateway.state_directory import StateDirectory

_FORMAT = 1
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
_LOCK_TIMEOUT_S = 60
# How fast the gateway's time runs after the system clock steps back.
# At 0 no deadline or lease would end, and at 1 the system clock would never catch up.
_CLOCK_RATE_WHILE_AHEAD = 0.75


@dataclass
class Transaction:
    sql: sqlite3.Connection
    now: float
    journal_id: str
    gc_before: float

    def audit(self, event: str, **fields: object) -> None:
        """The line commits with the change that it is about."""
        head, pending = self.sql.execute("SELECT audit_head, audit_pending FROM journal").fetchone()
        line = audit_log.line_after(head, {"time": self.now, "event": event, **fields})
        self.sql.execute(
            "UPDATE journal SET audit_head = ?, audit_pending = ?", (audit_log.hash_of(line), pending + line)
        )


class Database:
    """Safe across threads and processes."""

    def __init__(self, state_dir: StateDirectory) -> None:
        self._state_dir = state_dir
        # The gateway's time and the monotonic clock's, at this process's last transaction.
        self._last_seen = (0.0, time.monotonic())

    def prepare(self) -> None:
        """Creates the journal, or gives a new id to one that was restored, or may have been."""
        # The demo also runs where there is no /proc.
        boot, last_boot = _BOOT_ID.read_bytes() if _BOOT_ID.exists() else b"", self._state_dir.last_boot
        with self._locked() as sql:
            if is_new := self._format(sql) == 0:
                for statement in (files(__package__) / "schema.sql").read_text().split(";\n"):
                    sql.execute(statement)
                sql.execute("INSERT INTO journal VALUES ('', 0, 0, ?, x'', 0, '', 0)", (audit_log.FIRST,))
                sql.execute(f"PRAGMA user_version = {_FORMAT}")
            self._state_dir.audit_log.open("ab").close()
            if is_new or self._is_restored(sql):
                self._assign_new_id(sql, "journal_created" if is_new else "journal_restored")
            elif last_boot.exists() and last_boot.read_bytes() != boot:
                # A disk that was rolled back to a snapshot shows no other sign of it.
                self._assign_new_id(sql, "host_restarted")
        write_durably(last_boot, boot, mode=0o644)  # `gc` may run as root.
        self._write_audit()

    @contextmanager
    def transaction(self) -> Iterator[Transaction]:
        """Queries take the write lock too, and commit the time that they saw, so no admission sees an earlier one."""
        with self._locked() as sql:
            transaction = self._transaction_at_current_time(sql)
            yield transaction
            has_lines = sql.execute("SELECT length(audit_pending) FROM journal").fetchone()[0]
        if has_lines:
            try:
                self._write_audit()
            except (OSError, sqlite3.Error) as error:  # The change stands, and its lines are written with the next.
                logs.fault("audit_not_written", error)

    def verify_audit(self) -> tuple[int, str]:
        """The number of sound lines, and the first fault. It changes nothing."""
        with self._locked() as sql:
            self._format(sql)
            head, pending, size = sql.execute("SELECT audit_head, audit_pending, audit_size FROM journal").fetchone()
            content = b""
            with suppress(FileNotFoundError):
                content = self._state_dir.audit_log.read_bytes()
        if pending.startswith(content[size:]):
            content = content[:size] + pending
        return audit_log.first_fault(content.splitlines(keepends=True), head)

    @contextmanager
    def _locked(self) -> Iterator[sqlite3.Connection]:
        with closing(sqlite3.connect(self._state_dir.journal, timeout=_LOCK_TIMEOUT_S, isolation_level=None)) as sql:
            sql.row_factory = sqlite3.Row
            # With a rollback journal the database is one file. EXTRA also syncs the folder, which makes a commit last.
            sql.execute("PRAGMA synchronous = EXTRA")
            sql.execute("BEGIN IMMEDIATE")
            yield sql
            sql.execute("COMMIT")

    def _format(self, sql: sqlite3.Connection) -> int:
        found: int = sql.execute("PRAGMA user_version").fetchone()[0]
        if found > _FORMAT:
            raise InvalidArgument(f"{self._state_dir.journal} is from a newer gateway. Run that version.")
        return found

    def _is_restored(self, sql: sqlite3.Connection) -> bool:
        # No copy of a file can have the original's change time.
        known, found = sql.execute("SELECT * FROM journal").fetchone(), self._state_dir.audit_log.stat()
        if str(found.st_ino) != known["audit_inode"]:
            return True
        if known["audit_pending"]:  # It stopped while it wrote these.
            return not 0 <= found.st_size - known["audit_size"] <= len(known["audit_pending"])
        return (found.st_size, found.st_ctime_ns) != (known["audit_size"], known["audit_changed_ns"])

    def _assign_new_id(self, sql: sqlite3.Connection, event: str) -> None:
        """Records may be missing, so "not found" must prove nothing about any request from before now."""
        expected_size = sql.execute("SELECT audit_size FROM journal").fetchone()[0]
        with self._state_dir.audit_log.open("rb") as file:
            last, found = deque(file, maxlen=1), os.fstat(file.fileno())
        sql.execute(
            """UPDATE journal SET journal_id = ?, gc_before = max(gc_before, latest_time, ?), audit_head = ?,
                audit_pending = x'', audit_size = ?, audit_inode = ?""",
            (
                str(uuid4()),
                time.time(),
                audit_log.hash_of(last[0]) if last else audit_log.FIRST,
                found.st_size,
                str(found.st_ino),
            ),
        )
        began = self._transaction_at_current_time(sql)
        began.audit(event, journal_id=began.journal_id, log_size=found.st_size, expected_log_size=expected_size)

    def _write_audit(self) -> None:
        """Safe to repeat after a crash: it completes what it finds begun, and never writes over anything."""
        with self._locked() as sql, self._state_dir.audit_log.open("a+b") as file:
            pending, size = sql.execute("SELECT audit_pending, audit_size FROM journal").fetchone()
            if not pending:
                return
            file.seek(size)
            file.write(pending.removeprefix(file.read()))
            file.flush()
            os.fsync(file.fileno())
            found = os.fstat(file.fileno())
            sql.execute(
                "UPDATE journal SET audit_pending = x'', audit_size = ?, audit_changed_ns = ?",
                (found.st_size, found.st_ctime_ns),
            )

    def _transaction_at_current_time(self, sql: sqlite3.Connection) -> Transaction:
        """The gateway's time never moves back and never stands still, whatever the clock does."""
        (then, tick_then), tick = self._last_seen, time.monotonic()
        at_least = then + _CLOCK_RATE_WHILE_AHEAD * (tick - tick_then)
        sql.execute("UPDATE journal SET latest_time = max(latest_time, ?, ?)", (time.time(), at_least))
        present = Transaction(sql, *sql.execute("SELECT latest_time, journal_id, gc_before FROM journal").fetchone())
        self._last_seen = (present.now, tick)
        return present
