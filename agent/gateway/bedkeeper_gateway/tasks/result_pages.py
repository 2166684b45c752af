"""Keeps a task's cases in pages of about a megabyte, so that no process need hold them all."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bedkeeper_common.durable_files import write_durably
from bedkeeper_gateway.state_directory import TaskFiles
from bedkeeper_gateway.tasks.reports import Case, Report

_PAGE_BYTES = 1024 * 1024
# Of one case's entries. Past it, the case is given without them.
_MOST_ENTRY_BYTES = 8 * _PAGE_BYTES


def save_results(files: TaskFiles, report: Report) -> None:
    """The first page is saved last, with what is true of the whole report."""
    try:
        saved = {"problem": report.problem} if report.problem else _save_later_pages(files, report)
    except OSError as error:
        saved = {"problem": f"The report's logs cannot be read and kept: {error}"}
    write_durably(files.results, json.dumps(saved))


def _save_later_pages(files: TaskFiles, report: Report) -> dict[str, Any]:
    first: list[Case] = []
    results: set[str | None] = set()
    for number, page in enumerate(_pages(report)):
        results |= {case["result"] for case in page}
        if number:
            write_durably(_later_page(files, number), json.dumps(page))
        else:
            first = page
    name = "cases" if report.is_written else "unreported"
    return {name: first, "results": list(results), "properties": report.properties}


def page_count(files: TaskFiles) -> int:
    return 1 + sum(1 for _ in files.private.glob(_later_page(files, "*").name))


def read_results(files: TaskFiles, page: int | None) -> dict[str, Any]:
    """One page. For None, every case, without the entries that would make that too large for one answer."""
    report: dict[str, Any] = json.loads(files.results.read_bytes())
    name = "cases" if "cases" in report else "unreported"
    if "problem" in report:
        return report
    if page:
        report |= {name: json.loads(_later_page(files, page).read_bytes()), "properties": []}
    elif page is None and name in report:
        later = (json.loads(_later_page(files, number).read_bytes()) for number in range(1, page_count(files)))
        report[name] = [*map(_without_entries, report[name]), *(_without_entries(c) for each in later for c in each)]
    return report


def _pages(report: Report) -> Iterator[list[Case]]:
    page: list[Case] = []
    size = 0
    for case in report.cases:
        if size >= _PAGE_BYTES:
            yield page
            page, size = [], 0
        length = len(json.dumps(case))
        page.append(case if length <= _MOST_ENTRY_BYTES else _without_entries(case))
        size += length
    yield page


def _without_entries(case: Case) -> Case:
    return {name: value for name, value in case.items() if name != "entries"}


def _later_page(files: TaskFiles, number: int | str) -> Path:
    return files.results.with_name(f"results-{number}.json")
