"""`gc`: removes old records and their folders, and old environments."""

import shutil
from datetime import timedelta

from bedkeeper_gateway.journal import records
from bedkeeper_gateway.journal.database import Database
from bedkeeper_gateway.journal.records import Record, State
from bedkeeper_gateway.packages.cache import remove_old_environments
from bedkeeper_gateway.state_directory import StateDirectory
from bedkeeper_gateway.tasks.spec_and_status import is_running


def collect(state_dir: StateDirectory, database: Database, older_than: timedelta) -> tuple[int, float]:
    """How many records went, and `gc_before` after that."""

    def is_over(record: Record) -> bool:
        files = state_dir.task(record.task_id)
        # A long run's results get their full time, counted from its end.
        has_just_ended = files.ending.exists() and files.ending.stat().st_mtime > cutoff
        is_open = record.state in (State.RECEIVED, State.STARTING) or is_running(files) or has_just_ended
        return not is_open and (record.not_after or 0) < transaction.now

    with database.transaction() as transaction:
        cutoff = transaction.now - older_than.total_seconds()
        gone = list(filter(is_over, records.received_before(transaction, cutoff)))
        records.forget(transaction, gone)
        # A record comes before its folders, so a folder without one is left over, unless a restore took its record.
        folders = [*state_dir.work.iterdir(), *state_dir.tasks.iterdir()]
        unowned = [each for each in folders if not records.by_task_id(transaction, each.name)]
    for folder in unowned:
        if not is_running(state_dir.task(folder.name)):
            shutil.rmtree(folder, ignore_errors=True)
    remove_old_environments(state_dir.packages)
    return len(gone), transaction.gc_before
