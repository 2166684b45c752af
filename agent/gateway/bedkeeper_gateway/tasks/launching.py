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
from bedkeeper_gateway.journal import records
from bedkeeper_gateway.journal.database import Database
from bedkeeper_gateway.journal.records import Record, State
from bedkeeper_gateway.server.arguments import Journaled
from bedkeeper_gateway.server.bed_lease import BedLease
from bedkeeper_gateway.server.refusals import Answer, Refusal, Stage
from bedkeeper_gateway.state_directory import StateDirectory, TaskFiles
from bedkeeper_gateway.tasks.spec_and_status import is_running
from bedkeeper_gateway.tasks.staging import Submission

RUNNER = (sys.executable, "-P", "-m", "bedkeeper_gateway.runner")
_POLL_INTERVAL_S = 0.005
_LONGEST_ERROR = 800


class Launcher:
    def __init__(self, state_dir: StateDirectory, database: Database, lease: BedLease) -> None:
        self._state_dir = state_dir
        self._database = database
        self._lease = lease
        # The records that a thread of this process is admitting. No other process admits any.
        self._being_admitted: set[str] = set()

    def recover(self) -> None:
        with self._database.transaction() as transaction:
            unfinished = records.unfinished(transaction)
        for record in unfinished:
            self.reconciled(record)

    def submit(self, subject: str, asked: Journaled, submission: Submission) -> Answer:
        options = hashlib.sha256(json.dumps(submission.options, sort_keys=True).encode()).hexdigest()
        not_after = asked.not_after.timestamp() if asked.not_after else None
        new = Record(str(uuid4()), asked.request_id, subject, submission.digest, options, not_after)
        self._being_admitted.add(new.task_id)
        try:
            with self._database.transaction() as transaction:
                record = records.admit(transaction, new)
            if record is None:
                raise Refusal(Stage.ADMISSION, "This request id belongs to another request. Use a new one.")
            if record.task_id == new.task_id and record.state == State.RECEIVED:
                record = self._start(record, asked, submission)
        finally:
            self._being_admitted.discard(new.task_id)
        while (record := self.reconciled(record)).state in (State.RECEIVED, State.STARTING):
            time.sleep(_POLL_INTERVAL_S)
        return record.answer

    def is_over(self, task_id: str) -> bool:
        """Whether it has ended, or will never start."""
        files = self._state_dir.task(task_id)
        return task_id not in self._being_admitted and (files.ending.exists() or not is_running(files))

    def reconciled(self, record: Record) -> Record:
        """The record, with its state brought up to date from the task's files."""
        files = self._state_dir.task(record.task_id)
        # If its admission has only just ended, its state has changed, and the transitions below do nothing.
        if record.task_id in self._being_admitted or record.state not in (State.RECEIVED, State.STARTING):
            return record
        may_yet_start = is_running(files)
        if files.start_marker.exists():
            return self._transition(record, State.STARTED)
        if may_yet_start:
            return record
        failure = files.output.read_text(errors="replace").strip() if files.output.exists() else ""
        why = failure.rpartition("\n")[2] if len(failure) < _LONGEST_ERROR else "see its output.log"
        files.remove_secrets()
        files.image.unlink(missing_ok=True)
        refusal = Refusal(Stage.LAUNCH, f"The runner did not start. {why or 'The gateway stopped before it could.'}")
        return self._transition(record, State.NOT_STARTED, refusal)

    def _start(self, record: Record, asked: Journaled, submission: Submission) -> Record:
        files = self._state_dir.task(record.task_id)
        with ExitStack() as locks:
            try:
                submission.admit()
                self._lease.require(record.subject, asked)
                submission.precheck()
                bed_lock = locks.enter_context(self._lease.lock_bed())
                liveness_lock = locks.enter_context(_stage(submission, files))
            except Refusal as refusal:
                for folder in (files.work, files.private):
                    shutil.rmtree(folder, ignore_errors=True)
                return self._transition(record, State.REJECTED, refusal)
            record = self._transition(record, State.STARTING)
            if record.state == State.STARTING:
                spawn(self._state_dir, files, bed_lock, liveness_lock)
        return record

    def _transition(self, record: Record, state: State, refusal: Refusal | None = None) -> Record:
        with self._database.transaction() as transaction:
            return records.transition(transaction, record, state, refusal)


def _stage(submission: Submission, files: TaskFiles) -> BinaryIO:
    try:
        files.create()
        # Or a power cut could take the folder, and the marker in it, from a task that ran.
        sync_folder(files.private.parent)
        submission.stage(files).save(files)
        lock = try_lock(files.liveness_lock)
    except OSError as error:
        raise Refusal(Stage.STAGING, f"The task could not be staged: {error.strerror}.") from error
    assert lock is not None
    return lock


def spawn(state_dir: StateDirectory, files: TaskFiles, bed_lock: BinaryIO, liveness_lock: BinaryIO) -> None:
    with files.output.open("ab") as output:
        try:
            runner = subprocess.Popen(
                [*RUNNER, str(state_dir.state), files.private.name, str(bed_lock.fileno())],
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
