"""The pytest plugin of the default runner: a list of the cases, and a log for each, which ends once the case has."""

import json
import os
from pathlib import Path

import pytest

from bedkeeper_common.durable_files import write_durably
from bedkeeper_gateway.tasks.case_files import CALL_PASSED, COLLECTED, NODE_ID, end_marker, log_name

# Read before any test can change the environment.
_OUT = Path(os.getenv("BEDKEEPER_OUT", "."))
# The cases whose outcome is known. With --setup-only a case is set up and torn down, and has none.
_decided: set[str] = set()
# Those whose test passed. JUnit lists a subtest's skip as if it were the test's own.
_passed: set[str] = set()


def pytest_collection_finish(session: pytest.Session) -> None:
    """pytest's report leaves out what it never reached. Under xdist each worker writes the same list."""
    write_durably(_OUT / COLLECTED, json.dumps([item.nodeid for item in session.items]).encode())


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    if os.getenv("PYTEST_XDIST_WORKER"):  # Its controller hears the same report.
        return
    # Only a subtest's report has a context, in pytest 9 and in pytest-subtests.
    is_subtest = hasattr(report, "context")
    if not is_subtest and (report.when == "call" or not report.passed):
        _decided.add(report.nodeid)
        if report.passed:
            _passed.add(report.nodeid)
    path = _OUT / log_name(report.nodeid)
    path.parent.mkdir(exist_ok=True)
    with path.open("a", encoding="utf-8", errors="replace") as log:
        print(f"--- {'subtest' if is_subtest else report.when} {report.outcome}", file=log)
        # A report also carries the sections of the phases before it.
        parts = [text for title, text in report.sections if title.endswith(f" {report.when}")]
        for part in filter(None, [*parts, report.longreprtext]):
            print(part.rstrip("\n"), file=log)
        if report.when == "teardown" and report.nodeid in _decided:
            print(end_marker(report.nodeid), file=log)
    # A case takes its properties from its teardown, or from its failure if its teardown fails too.
    if report.when == "teardown" or report.failed:
        report.user_properties = [*report.user_properties, (NODE_ID, report.nodeid)]
        if report.nodeid in _passed:
            report.user_properties.append((CALL_PASSED, "yes"))
