"""Reads a run's JUnit report and its logs, from the task's own folder alone."""

import io
import stat
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from junitparser import Error, Failure, JUnitXml, JUnitXmlError, Skipped, TestCase

from bedkeeper_gateway.excerpts import excerpt

PASS, SKIP, ERROR, FAIL = "PASS", "SKIP", "ERROR", "FAIL"
# Where a report lists a case twice, as pytest does for a failure and then a teardown error, the later here counts.
_FROM_BEST_TO_WORST = (PASS, SKIP, None, ERROR, FAIL)
_KIB = 1024
_LARGEST_REPORT = 64 * _KIB * _KIB
_LONGEST_LOG, _ALL_LOGS, _SHORTEST_LOG = 256 * _KIB, 8 * _KIB * _KIB, _KIB
_MOST_CASES = 20_000


def end_marker(case_id: str) -> str:
    return f"end case: {case_id}"


@dataclass
class _Folder:
    path: Path
    started_at: float
    owner: int
    room: int = _ALL_LOGS

    def own_file(self, name: str) -> Path | None:
        """None for what a link brings in from elsewhere."""
        try:
            path = (self.path / name).resolve(strict=True)
        except (OSError, ValueError, RuntimeError):
            return None
        found = path.stat()
        is_plain = stat.S_ISREG(found.st_mode) and found.st_nlink == 1 and found.st_uid == self.owner
        return path if is_plain and path.is_relative_to(self.path) else None

    def text(self, source: Path | str) -> str:
        most = max(min(_LONGEST_LOG, self.room), _SHORTEST_LOG)
        with source.open("rb") if isinstance(source, Path) else io.BytesIO(source.encode()) as file:
            text = excerpt(file, head=most // 4, tail=most * 3 // 4)
        self.room -= len(text)
        return text


def read_report(report: Path, started_at: float, owner: int) -> dict[str, Any]:
    """`cases`, or the `problem` with the report, or neither if there is none."""
    # Not resolved below the work folder, which the command could have filled with links.
    folder = _Folder(report.parent.parent.resolve() / report.parent.name, started_at, owner)
    try:
        if (path := folder.own_file(report.name)) is None:
            return {}
        if path.stat().st_size > _LARGEST_REPORT:
            return {"problem": f"The report is over {_LARGEST_REPORT // _KIB // _KIB} MiB."}
        # pytest lists a test that it was interrupted in with no name, and no failure.
        listed = [case for suite in JUnitXml.fromfile(str(path)) for case in suite if case.name]
        if len(listed) > _MOST_CASES:
            return {"problem": f"The report has more than {_MOST_CASES:,} cases."}
        cases: dict[str, dict[str, Any]] = {}
        ids = {(case.classname, case.name): found[0] for case in listed if (found := _properties(case, "case_id"))}
        for case in listed:
            case_id = ids.get((case.classname, case.name)) or "::".join(filter(None, [case.classname, case.name]))
            cases[case_id] = _merged(cases.get(case_id), _case(case, case_id, folder))
    except (OSError, SyntaxError, ValueError, LookupError, RecursionError, JUnitXmlError) as error:
        return {"problem": f"The report is not JUnit XML that can be read: {error}"}
    return {"cases": list(cases.values())}


def _case(case: TestCase, case_id: str, folder: _Folder) -> dict[str, Any]:
    kinds = {type(each) for each in case.result}
    result: str | None = FAIL if Failure in kinds else ERROR if Error in kinds else SKIP if Skipped in kinds else PASS
    if names := _properties(case, "log"):
        path = folder.own_file(names[0])
        log, is_stale = folder.text(path or ""), path is None or path.stat().st_mtime < folder.started_at
        # JUnit says "passed" by saying nothing, which it also does of a case that never finished.
        if result == PASS and not log.rstrip().endswith(end_marker(case_id).rstrip()):
            result = None
    else:
        said = [each.text or each.message for each in case.result] + [case.system_err, case.system_out]
        log, is_stale = folder.text("\n".join(filter(None, said))), False
    transcripts = {name: folder.own_file(name) for name in _properties(case, "session")}
    sessions = {name: folder.text(path) for name, path in transcripts.items() if path}
    return {"case_id": case_id, "result": result, "log": log, "log_stale": is_stale, "sessions": sessions}


def _merged(earlier: dict[str, Any] | None, later: dict[str, Any]) -> dict[str, Any]:
    results = [each["result"] for each in (earlier, later) if each]
    return later | {"result": max(results, key=_FROM_BEST_TO_WORST.index)}


def _properties(case: TestCase, name: str) -> list[str]:
    return [each.get("value", "") for each in case._elem.iterfind("properties/property") if each.get("name") == name]
