"""The tools that read and stop what was submitted."""

from typing import Any

from bedkeeper_gateway.journal import records
from bedkeeper_gateway.journal.database import Database
from bedkeeper_gateway.journal.records import Record, State
from bedkeeper_gateway.server import arguments
from bedkeeper_gateway.server.auth import ADMIN, Caller
from bedkeeper_gateway.server.excerpts import excerpt
from bedkeeper_gateway.server.refusals import Answer, Refusal, Stage
from bedkeeper_gateway.state_directory import StateDirectory, TaskFiles
from bedkeeper_gateway.tasks.junit_xml import ERROR, FAIL, PASS, SKIP
from bedkeeper_gateway.tasks.launching import Launcher
from bedkeeper_gateway.tasks.result_pages import page_count, read_results
from bedkeeper_gateway.tasks.spec_and_status import RunState, Status, TaskSpec

_TAIL = 16 * 1024


class TaskTools:
    def __init__(self, state_dir: StateDirectory, database: Database, launcher: Launcher) -> None:
        self._state_dir = state_dir
        self._database = database
        self._launcher = launcher

    def request(self, caller: Caller, asked: arguments.OfRequest) -> Answer:
        with self._database.transaction() as seen:
            record = records.by_request_id(seen, asked.request_id)
        always = {"gateway_time": seen.now, "gc_before": seen.gc_before, "journal_id": seen.journal_id}
        always |= {"subject": caller.subject}
        if record is None or record.subject != caller.subject:
            return {"found": False} | always
        return {"found": True} | always | self._launcher.reconciled(record).query_answer

    def status(self, caller: Caller, asked: arguments.OfTask) -> Answer:
        record = self._own(caller, asked)
        files = self._state_dir.task(record.task_id)
        status = Status.of(files)
        with files.output.open("rb") as output:
            tail = excerpt(output, head=0, tail=_TAIL)
        pages = {"result_pages": page_count(files)} if _has_results(files, status) else {}
        has_problem = status.state == RunState.DONE and files.problem.exists()
        problem = {"problem": files.problem.read_text()} if has_problem else {}
        return {"task_id": record.task_id, "state": status.state, "rc": status.rc, "log_tail": tail} | pages | problem

    def results(self, caller: Caller, asked: arguments.OfResults) -> Answer:
        record = self._own(caller, asked)
        files = self._state_dir.task(record.task_id)
        status = Status.of(files)
        if (asked.page or 0) >= page_count(files):
            raise Refusal(Stage.ADMISSION, "The results have no such page. case_status says how many there are.")
        report = read_results(files, asked.page) if _has_results(files, status) else {}
        ids = {"request_id": record.request_id, "task_id": record.task_id, "ownership": "staging_directory"}
        page = {} if asked.page is None else {"page": asked.page}
        return ids | page | record.digests | {"state": status.state, "rc": status.rc} | results_of(status, report)

    def cancel(self, caller: Caller, asked: arguments.OfTask) -> Answer:
        record = self._own(caller, asked)
        files = self._state_dir.task(record.task_id)
        if TaskSpec.of(files).is_change:
            raise Refusal(Stage.PRECHECK, "A change is never interrupted. Wait for its end.")
        if Status.of(files).state == RunState.RUNNING and not files.cancel_request.exists():
            with self._database.transaction() as transaction:
                transaction.audit(
                    "cancel", request_id=record.request_id, task_id=record.task_id, subject=caller.subject
                )
            files.cancel_request.touch()
        return self.status(caller, asked)

    def files_of(self, caller: Caller, asked: arguments.OfTask) -> TaskFiles:
        return self._state_dir.task(self._own(caller, asked).task_id)

    def _own(self, caller: Caller, asked: arguments.OfTask) -> Record:
        with self._database.transaction() as transaction:
            record = records.by_task_id(transaction, asked.task_id)
        is_theirs = record is not None and (record.subject == caller.subject or caller.role == ADMIN)
        if record is None or not is_theirs or self._launcher.reconciled(record).state != State.STARTED:
            raise Refusal(Stage.ADMISSION, "You have no task with this id.")
        return record


def _has_results(files: TaskFiles, status: Status) -> bool:
    return files.ending.exists() and status.state != RunState.RUNNING


def results_of(status: Status, report: dict[str, Any]) -> Answer:
    # For a run that was cut short. The logs say what was done to the devices, and no result counts.
    known = report.get("cases") or report.get("unreported")
    logs = {"cases": [case | {"result": None} for case in known]} if known else {}
    if status.state != RunState.DONE:
        return {"channel": "runner_lost" if status.state == RunState.LOST else "not_completed"} | logs
    if "not_installed" in report:
        return {"channel": "packages_not_installed", "error": report["not_installed"]}
    if "problem" in report:
        return {"channel": "query_error", "error": report["problem"]}
    if "cases" not in report:
        return {"channel": "missing_after_done"} | logs
    # Those of the other pages too.
    results = {*report.get("results", ()), *(case["result"] for case in report["cases"])}
    found = {"summary": _summary(status.rc, results), "properties": report.get("properties", [])}
    return {"channel": "ready", "cases": report["cases"]} | found


def _summary(rc: int | None, results: set[str | None]) -> str:
    if not results:
        return "no_cases"
    if FAIL in results:
        return "failed"
    if rc != 0 or ERROR in results or None in results:
        return "error"
    return "passed" if PASS in results else "skipped" if SKIP in results else "error"
