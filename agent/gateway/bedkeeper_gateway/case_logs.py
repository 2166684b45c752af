"""The pytest plugin of the default runner: a list of the cases, and a log for each, which ends once the case has."""

import json
import os
from pathlib import Path

import pytest

from bedkeeper_common.durable_files import write_durably
from bedkeeper_gateway.tasks.reports import COLLECTED, end_marker, log_name

# Read before any test can change the environment.
_OUT = Path(os.getenv("BEDKEEPER_OUT", "."))
# The cases whose outcome is known. With --setup-only a case is set up and torn down, and has none.
_decided: set[str] = set()


def pytest_collection_finish(session: pytest.Session) -> None:
    """pytest's report leaves out what it never reached. Under xdist each worker writes the same list."""
    write_durably(_OUT / COLLECTED, json.dumps([item.nodeid for item in session.items]).encode())


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    if os.getenv("PYTEST_XDIST_WORKER"):  # Its controller hears the same report.
        return
    if report.when == "call" or not report.passed:
        _decided.add(report.nodeid)
    name = log_name(report.nodeid)
    path = _OUT / name
    path.parent.mkdir(exist_ok=True)
    with path.open("a", encoding="utf-8", errors="replace") as log:
        print(f"--- {report.when} {report.outcome}", file=log)
        # A report also carries the sections of the phases before it.
        parts = [text for title, text in report.sections if title.endswith(f" {report.when}")]
        for part in filter(None, [*parts, report.longreprtext]):
            print(part.rstrip("\n"), file=log)
        if report.when == "teardown":
            if report.nodeid in _decided:
                print(end_marker(report.nodeid), file=log)
            report.user_properties += [("case_id", report.nodeid), ("log", name)]
