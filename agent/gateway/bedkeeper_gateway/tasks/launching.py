"""From a request to a running task, at most once.

The record comes first. The liveness lock is taken before the record says `starting`, and the runner inherits it. The
runner writes its start marker before anything else. So a record that says `starting`, with the lock free and no marker,
never ran and never will.
"""

import hashlib
import json
import shutil
import subprocess
import sys
import threading
import time
from contextlib import ExitStack
from typing import BinaryIO
from uuid import uuid4

from bedkeeper_common.durable_files import sync_folder, try_lock
from bedkeeper_gateway.journal import requests as journal
from bedkeeper_gateway.journal.database import Database
from bedkeeper_gateway.journal.requests import Record, State
from bedkeeper_gateway.server.arguments import Journaled
from bedkeeper_gateway.server.bed_lease import BedLease
from bedkeeper_gateway.server.refusals import Answer, Refusal, Stage
from bedkeeper_gateway.state_directory import Layout, TaskFiles
from bedkeeper_gateway.tasks.orders import is_running
from bedkeeper_gateway.tasks.staging import Work

RUNNER = (sys.executable, "-P", "-m", "bedkeeper_gateway.runner")
_LOOK_EVERY_S = 0.02
_LONGEST_EXCUSE = 800


class Launcher:
    def __init__(self, layout: Layout, database: Database, lease: BedLease) -> None:
        self._layout = layout
        self._database = database
        self._lease = lease
        # The records that a thread of this process is admitting. No other process admits any.
        self._in_hand: set[str] = set()

    def recover(self) -> None:
        with self._database.transaction() as transaction:
            records = journal.unsettled(transaction)
        for record in records:
            self.settled(record)

    def submit(self, subject: str, asked: Journaled, work: Work) -> Answer:
        options = hashlib.sha256(json.dumps(work.options, sort_keys=True).encode()).hexdigest()
        not_after = asked.not_after.timestamp() if asked.not_after else None
        new = Record(str(uuid4()), asked.request_id, subject, work.digest, options, not_after)
        self._in_hand.add(new.task_id)
        try:
            with self._database.transaction() as transaction:
                record = journal.admit(transaction, new)
            if record is None:
                raise Refusal(Stage.ADMISSION, "This request id belongs to another request. Use a new one.")
            if record.task_id == new.task_id and record.state == State.RECEIVED:
                record = self._start(record, asked, work)
        finally:
            self._in_hand.discard(new.task_id)
        while (record := self.settled(record)).state in (State.RECEIVED, State.STARTING):
            time.sleep(_LOOK_EVERY_S)
        return record.answer

    def settled(self, record: Record) -> Record:
        """The record, moved on as far as the facts on disk allow."""
        files = self._layout.task(record.task_id)
        # If it was in hand until a moment ago it has moved on, and then the moves below change nothing.
        if record.task_id in self._in_hand or record.state not in (State.RECEIVED, State.STARTING):
            return record
        may_yet_start = is_running(files)
        if files.start_marker.exists():
            return self._move(record, State.STARTED)
        if may_yet_start:
            return record
        excuse = files.output.read_text(errors="replace").strip() if files.output.exists() else ""
        why = excuse.rpartition("\n")[2] if len(excuse) < _LONGEST_EXCUSE else "see its output.log"
        files.remove_secrets()
        refusal = Refusal(Stage.LAUNCH, f"The runner did not start. {why or 'The gateway stopped before it could.'}")
        return self._move(record, State.NOT_STARTED, refusal)

    def _start(self, record: Record, asked: Journaled, work: Work) -> Record:
        files = self._layout.task(record.task_id)
        with ExitStack() as locks:
            try:
                work.admit()
                self._lease.require(record.subject, asked)
                work.precheck()
                bed_lock = locks.enter_context(self._lease.lock_bed())
                liveness_lock = locks.enter_context(_stage(work, files))
            except Refusal as refusal:
                for folder in (files.work, files.private):
                    shutil.rmtree(folder, ignore_errors=True)
                return self._move(record, State.REJECTED, refusal)
            record = self._move(record, State.STARTING)
            if record.state == State.STARTING:
                spawn(self._layout, files, bed_lock, liveness_lock)
        return record

    def _move(self, record: Record, state: State, refusal: Refusal | None = None) -> Record:
        with self._database.transaction() as transaction:
            return journal.move(transaction, record, state, refusal)


def _stage(work: Work, files: TaskFiles) -> BinaryIO:
    try:
        files.create()
        # Or a power cut could take the folder, and the marker in it, from a task that ran.
        sync_folder(files.private.parent)
        work.stage(files).save(files)
        lock = try_lock(files.liveness_lock)
    except OSError as error:
        raise Refusal(Stage.STAGING, f"The task could not be staged: {error.strerror}.") from error
    assert lock is not None
    return lock


def spawn(layout: Layout, files: TaskFiles, bed_lock: BinaryIO, liveness_lock: BinaryIO) -> None:
    with files.output.open("ab") as output:
        try:
            runner = subprocess.Popen(
                [*RUNNER, str(layout.state), files.private.name, str(bed_lock.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env={},
                cwd=files.private,
                pass_fds=(bed_lock.fileno(), liveness_lock.fileno()),
                # It outlives the gateway.
                start_new_session=True,
            )
        except OSError as error:
            output.write(f"{error.strerror}.".encode())
            return
    threading.Thread(target=runner.wait, daemon=True).start()
