"""The pytest plugin of the default runner: one log per case, with an end marker once the case has finished."""

import hashlib
import os
from pathlib import Path

import pytest


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    if os.getenv("PYTEST_XDIST_WORKER"):  # Its controller hears the same report.
        return
    name = f"logs/{hashlib.sha256(report.nodeid.encode(errors='replace')).hexdigest()[:32]}.log"
    path = _OUT / name
    path.parent.mkdir(exist_ok=True)
    with path.open("a", encoding="utf-8", errors="replace") as log:
        print(f"--- {report.when} {report.outcome}", file=log)
        # A report also carries the sections of the phases before it.
        parts = [text for title, text in report.sections if title.endswith(f" {report.when}")]
        for part in filter(None, [*parts, report.longreprtext]):
            print(part.rstrip("\n"), file=log)
        if report.when == "teardown":
            print(f"end case: {report.nodeid}", file=log)
            report.user_properties += [("case_id", report.nodeid), ("log", name)]


# Read before any test can change the environment.
_OUT = Path(os.getenv("BEDKEEPER_OUT", "."))
