"""Reads a run's JUnit report and its logs, from the task's own folder alone."""

import hashlib
import io
import json
import re
import stat
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from bedkeeper_gateway.server.excerpts import excerpt

PASS, SKIP, ERROR, FAIL = "PASS", "SKIP", "ERROR", "FAIL"
# Where a report lists a case twice, as pytest does for a failure and then a teardown error, the later here counts.
_FROM_BEST_TO_WORST = (PASS, SKIP, None, ERROR, FAIL)
_FAULTS = {"failure": FAIL, "error": ERROR}
_ELEMENTS = _FAULTS | {"skipped": SKIP, "ignored": SKIP}
# In a case's `status` or `result`, where gtest, CTest, Bazel and others say what they have no element for.
_STATUS_WORDS = {
    **dict.fromkeys(("run", "completed", "pass", "passed", "ok", "success", "successful", "succeeded"), PASS),
    **dict.fromkeys(("notrun", "notexecuted", "untested", "skip", "skipped", "xfail"), SKIP),
    **dict.fromkeys(("disabled", "ignored", "suppressed", "filtered", "excluded", "pending", "todo"), SKIP),
    **dict.fromkeys(("fail", "failed", "failure"), FAIL),
    "error": ERROR,
}
# Beside the report: the ids of all the cases that the run set out to run, as a JSON list.
COLLECTED = "bedkeeper-collected.json"
_KIB = 1024
_LARGEST_REPORT = 64 * _KIB * _KIB
_LONGEST_LOG, _ALL_LOGS, _SHORTEST_LOG = 256 * _KIB, 8 * _KIB * _KIB, _KIB
_MOST_CASES = 20_000


def end_marker(case_id: str) -> str:
    return f"end case: {case_id}"


def log_name(case_id: str) -> str:
    """Of a case of the default runner."""
    return f"logs/{hashlib.sha256(case_id.encode(errors='replace')).hexdigest()[:32]}.log"


class _TooLarge(Exception):
    pass


@dataclass
class _Folder:
    path: Path
    started_at: float
    owner: int
    bytes_left: int = _ALL_LOGS

    def own_file(self, name: str) -> Path | None:
        """None for what a link brings in from elsewhere."""
        try:
            path = (self.path / name).resolve(strict=True)
        except (OSError, ValueError, RuntimeError):
            return None
        found = path.stat()
        is_plain = stat.S_ISREG(found.st_mode) and found.st_nlink == 1 and found.st_uid == self.owner
        return path if is_plain and path.is_relative_to(self.path) else None

    def whole(self, name: str) -> bytes | None:
        if (path := self.own_file(name)) is None:
            return None
        if path.stat().st_size > _LARGEST_REPORT:
            raise _TooLarge
        return path.read_bytes()

    def text(self, source: Path | str) -> str:
        most = max(min(_LONGEST_LOG, self.bytes_left), _SHORTEST_LOG)
        with source.open("rb") if isinstance(source, Path) else io.BytesIO(source.encode()) as file:
            text = excerpt(file, head=most // 4, tail=most * 3 // 4)
        self.bytes_left -= len(text)
        return text


def read_report(report: Path, started_at: float, owner: int) -> dict[str, Any]:
    """`cases`, or the `problem` with the report. With no report, the `unreported` cases if they are known."""
    # Not resolved below the work folder, which the command could have filled with links.
    folder = _Folder(report.parent.parent.resolve() / report.parent.name, started_at, owner)
    try:
        collected = _collected(folder)
        content = folder.whole(report.name)
        listed = [] if content is None else _listed(content)
        if max(len(listed), len(collected)) > _MOST_CASES:
            return {"problem": f"The report has more than {_MOST_CASES:,} cases."}
        cases = _cases(listed, collected, folder)
    except _TooLarge:
        return {"problem": f"The report is over {_LARGEST_REPORT // _KIB // _KIB} MiB."}
    except (OSError, SyntaxError, ValueError, LookupError, RecursionError) as error:
        return {"problem": f"The report is not JUnit XML that can be read: {error}"}
    if content is None:
        return {"unreported": cases} if cases else {}
    return {"cases": cases}


def _collected(folder: _Folder) -> list[str]:
    ids = json.loads(folder.whole(COLLECTED) or "[]")
    if not isinstance(ids, list) or not all(isinstance(each, str) for each in ids):
        raise ValueError(f"{COLLECTED} is not a list of case ids")
    return ids


def _listed(content: bytes) -> list[Element]:
    """The cases, and each suite that has a failure of its own."""
    # This parser loads no external entity, by which a job could have the runner read a file for it.
    root = ElementTree.fromstring(content)
    if root.tag not in ("testsuites", "testsuite"):
        raise ValueError(f"it begins with <{root.tag}>")
    return [
        each
        for each in root.iter()
        # With no name, it is a test that pytest was interrupted in, or a failed set-up of a gtest suite.
        if (each.tag == "testcase" and each.get("name"))
        or (each.tag in ("testcase", "testsuite", "testsuites") and any(child.tag in _FAULTS for child in each))
    ]


def _cases(listed: list[Element], collected: list[str], folder: _Folder) -> list[dict[str, Any]]:
    closed = {name for case in listed for name in _properties(case, "log")}
    unfinished = [case_id for case_id in collected if log_name(case_id) not in closed]
    # pytest gives a case its properties only at its end. Until then there is its name, as JUnit spells it.
    by_spelling = {re.sub(r"\.py(?=::)|\W", "", case_id): case_id for case_id in unfinished}
    ids = {_name(case): found[0] for case in listed if (found := _properties(case, "case_id"))}
    cases: dict[str, dict[str, Any]] = {}
    for case in listed:
        case_id, logs = ids.get(_name(case)), _properties(case, "log")
        if case_id is None and (case_id := by_spelling.get(re.sub(r"\W", "", _name(case)))):
            logs = [log_name(case_id)]
        case_id = case_id or _name(case)
        cases[case_id] = _merged(cases.get(case_id), _case(case, case_id, logs, folder))
    for case_id in unfinished:
        if case_id not in cases:
            log = folder.text(folder.own_file(log_name(case_id)) or "The run ended before this case began.")
            cases[case_id] = {"case_id": case_id, "result": None, "log": log, "log_stale": False, "sessions": {}}
    return list(cases.values())


def _case(case: Element, case_id: str, logs: list[str], folder: _Folder) -> dict[str, Any]:
    result = _result(case)
    if logs:
        path = folder.own_file(logs[0])
        log, is_stale = folder.text(path or ""), path is None or path.stat().st_mtime < folder.started_at
        # JUnit says "passed" by saying nothing, which it also does of a case that never finished.
        if result == PASS and not log.rstrip().endswith(end_marker(case_id).rstrip()):
            result = None
    else:
        said = [each.text or each.get("message") for each in case if each.tag in _ELEMENTS]
        said += [case.findtext("system-err"), case.findtext("system-out")]
        log, is_stale = folder.text("\n".join(filter(None, said))), False
    transcripts = {name: folder.own_file(name) for name in _properties(case, "session")}
    sessions = {name: folder.text(path) for name, path in transcripts.items() if path}
    return {"case_id": case_id, "result": result, "log": log, "log_stale": is_stale, "sessions": sessions}


def _result(case: Element) -> str | None:
    """By the case's elements, or else by its words. A word that is not known is no result."""
    elements = [_ELEMENTS[each.tag] for each in case if each.tag in _ELEMENTS]
    words = [re.sub(r"[\s_-]", "", case.get(name, "")).lower() for name in ("status", "result")]
    said = [] if elements else [_STATUS_WORDS.get(word) for word in words if word]
    flagged = [SKIP] if case.get("ignored") == "true" else []
    return max([PASS, *elements, *said, *flagged], key=_FROM_BEST_TO_WORST.index)


def _merged(earlier: dict[str, Any] | None, later: dict[str, Any]) -> dict[str, Any]:
    results = [each["result"] for each in (earlier, later) if each]
    return later | {"result": max(results, key=_FROM_BEST_TO_WORST.index)}


def _name(case: Element) -> str:
    return "::".join(filter(None, [case.get("classname"), case.get("name")])) or "(the suite)"


def _properties(case: Element, name: str) -> list[str]:
    return [each.get("value", "") for each in case.iterfind("properties/property") if each.get("name") == name]
