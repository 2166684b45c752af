"""Turns a run's JUnit report and its logs into cases, from the task's own folder alone.

The report is read twice, so that it is never in memory: once to check it and to name its cases, and once to give them.
"""

import io
import json
import re
import stat
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bedkeeper_gateway.server.excerpts import excerpt
from bedkeeper_gateway.tasks.case_files import CALL_PASSED, COLLECTED, NODE_ID, end_marker, log_name
from bedkeeper_gateway.tasks.junit_xml import PASS, SKIP, Entry, entries_in, worst
from bedkeeper_gateway.tasks.stale_reports import Origins

Case = dict[str, Any]

_KIB = 1024
_LARGEST_REPORT = 64 * _KIB * _KIB
_LONGEST_TEXT, _ALL_LOGS, _SHORTEST_LOG = 256 * _KIB, 8 * _KIB * _KIB, _KIB
_MOST_CASES = 20_000
# A case may be listed more than once.
_MOST_ENTRIES = 5 * _MOST_CASES
_MOST_SUITE_PROPERTIES = 1000


@dataclass(frozen=True)
class Report:
    # Read as they are asked for, and only once. Without a report, those that the run set out to run, if that is known.
    cases: Iterable[Case] = ()
    is_written: bool = False
    # Why it cannot be read.
    problem: str = ""
    properties: list[dict[str, str]] = field(default_factory=list)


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

    def bounded_file(self, name: str) -> Path | None:
        if (path := self.own_file(name)) and path.stat().st_size > _LARGEST_REPORT:
            raise _TooLarge(f"The report is over {_LARGEST_REPORT // _KIB // _KIB} MiB.")
        return path

    def log(self, source: Path | str) -> str:
        text = _shortened(source, max(min(_LONGEST_TEXT, self.bytes_left), _SHORTEST_LOG))
        self.bytes_left -= len(text)
        return text


@dataclass
class _Survey:
    """What must be known of the whole report before any case of it is given."""

    # Of each entry that is a case, in order: its id, or None to leave it out.
    ids: list[str | None] = field(default_factory=list)
    # The runner writes end markers itself, so a case without one has not finished.
    has_markers: bool = False
    is_dated: bool = False
    why_stale: str = ""
    properties: list[dict[str, str]] = field(default_factory=list)


def read_report(report: Path, origins: Origins, owner: int) -> Report:
    # Not resolved below the work folder, which the command could have filled with links.
    folder = _Folder(report.parent.parent.resolve() / report.parent.name, origins.started_at, owner)
    try:
        collected, path = _collected(folder), folder.bounded_file(report.name)
        survey = _survey(path, collected) if path else _Survey()
        if len({*filter(None, survey.ids), *(collected or ())}) > _MOST_CASES:
            raise _TooLarge(f"The report has more than {_MOST_CASES:,} cases.")
        if path:
            survey.why_stale = origins.why_stale(path, is_dated=survey.is_dated and collected is None)
    except _TooLarge as error:
        return Report(problem=str(error))
    except (OSError, SyntaxError, ValueError, LookupError, RecursionError) as error:
        return Report(problem=f"The report is not JUnit XML that can be read: {error}")
    return Report(_cases(path, survey, collected, folder), is_written=bool(path), properties=survey.properties)


def _collected(folder: _Folder) -> list[str] | None:
    """None unless the default runner's plugin ran."""
    if (path := folder.bounded_file(COLLECTED)) is None:
        return None
    ids = json.loads(path.read_bytes())
    if not isinstance(ids, list) or not all(isinstance(each, str) for each in ids):
        raise ValueError(f"{COLLECTED} is not a list of case ids")
    return ids


def _survey(report: Path, collected: list[str] | None) -> _Survey:
    survey = _Survey()
    # Of each case: its name, the id that a property gives it, and its suites.
    listed: list[tuple[str, str, tuple[str, ...]]] = []
    for entry in entries_in(report):
        survey.is_dated |= bool(entry.element.get("timestamp"))
        if entry.is_suite:
            survey.properties += _properties(entry)[: _MOST_SUITE_PROPERTIES - len(survey.properties)]
        if entry.is_case:
            given = next(iter(entry.values_of("case_id" if collected is None else NODE_ID)), "")
            name = entry.name or ("(the suite)" if entry.has_fault else "")
            listed.append((name, given, entry.suites))
            survey.has_markers |= _has_end(_own_words(entry), given or name)
        if len(listed) > _MOST_ENTRIES:
            raise _TooLarge(f"The report has more than {_MOST_CASES:,} cases.")
    survey.ids = _ids_of_any_runner(listed) if collected is None else _ids_of_pytest(listed, collected)
    return survey


def _ids_of_any_runner(listed: list[tuple[str, str, tuple[str, ...]]]) -> list[str | None]:
    """Node's runner gives every case the same class name, so only their suites tell two of one name apart."""
    places = Counter(name for name, _ in {(name, suites) for name, given, suites in listed if not given})
    return [
        given or "::".join(filter(None, [*suites, name] if places[name] > 1 else [name])) or "(an unfinished case)"
        for name, given, suites in listed
    ]


def _ids_of_pytest(listed: list[tuple[str, str, tuple[str, ...]]], collected: list[str]) -> list[str | None]:
    # pytest gives a case its properties only at its end. Until then there is its name, as JUnit spells it.
    unfinished = set(collected) - {given for _, given, _ in listed}
    by_spelling = {re.sub(r"\.py(?=::)|\W", "", case_id): case_id for case_id in unfinished}
    return [given or by_spelling.get(re.sub(r"\W", "", name)) or name or None for name, given, _ in listed]


def _cases(report: Path | None, survey: _Survey, collected: list[str] | None, folder: _Folder) -> Iterator[Case]:
    awaited, tests = Counter(survey.ids), set(collected or ())
    begun: dict[str, list[Entry]] = {}
    entries = (each for each in entries_in(report) if each.is_case) if report else ()
    for entry, case_id in zip(entries, survey.ids, strict=True):
        if case_id is None:
            continue
        begun.setdefault(case_id, []).append(entry)
        if len(begun[case_id]) == awaited[case_id]:
            if collected is None:
                logs = entry.values_of("log")
            else:
                logs = [log_name(case_id)] if case_id in tests or entry.values_of(NODE_ID) else []
            yield _case(case_id, begun.pop(case_id), next(iter(logs), None), survey, folder)
    for case_id in dict.fromkeys(collected or ()):
        if case_id not in awaited:
            log = folder.log(folder.own_file(log_name(case_id)) or "The run ended before this case began.")
            yield {"case_id": case_id, "result": None, "log": log, "log_stale": False, "sessions": {}}


def _case(case_id: str, entries: list[Entry], log_file: str | None, survey: _Survey, folder: _Folder) -> Case:
    result = worst(*(PASS if each.result == SKIP and each.values_of(CALL_PASSED) else each.result for each in entries))
    if log_file is not None:
        path = folder.own_file(log_file)
        log, is_stale = folder.log(path or ""), path is None or path.stat().st_mtime < folder.started_at
    else:
        log, is_stale = folder.log("\n".join(filter(None, map(_own_words, entries)))), False
        # A whole report vouches for its cases, unless its runner does that case by case.
        if result and not (survey.has_markers or survey.why_stale):
            log = "\n".join(filter(None, [log.rstrip(), end_marker(case_id)])) + "\n"
    # JUnit says "passed" by saying nothing, which it also does of a case that never finished.
    if survey.why_stale or (result == PASS and not _has_end(log, case_id)):
        result = None
    transcripts = {name: folder.own_file(name) for each in entries for name in each.values_of("session")}
    return {
        "case_id": case_id,
        "result": result,
        "log": log,
        "log_stale": is_stale or bool(survey.why_stale),
        "sessions": {name: folder.log(path) for name, path in transcripts.items() if path},
        "message": survey.why_stale or ("" if result == PASS else _cause(entries)),
        "entries": [_described(each, has_log_file=log_file is not None) for each in entries],
    }


def _has_end(log: str, case_id: str) -> bool:
    return log.rstrip().endswith(end_marker(case_id).rstrip())


def _own_words(entry: Entry) -> str:
    said = [each.text if (each.text or "").strip() else each.get("message") for each in entry.messages]
    return "\n".join(filter(None, [*said, entry.output("system-err"), entry.output("system-out")]))


def _cause(entries: list[Entry]) -> str:
    """One whole line, since a password that is cut in two would escape its mask."""
    messages = [each for entry in entries for each in entry.messages]
    if not messages:
        return ""
    first = min(messages, key=lambda each: each.tag not in ("failure", "error"))
    said, text = first.get("message", "").strip(), (first.text or "").strip()
    if said == "collection failure":  # pytest's. The exception is at the end of its traceback.
        raised = re.findall(r"(?m)^E {3}(\S.*)", text)
        said = next((each for each in reversed(raised) if re.match(r"[\w.]+(:|$)", each)), text or said)
    return _shortened((said or text).partition("\n")[0], _SHORTEST_LOG).strip()


def _described(entry: Entry, *, has_log_file: bool) -> dict[str, Any]:
    messages = [
        {
            "kind": "skipped" if each.tag == "ignored" else each.tag,
            "type": each.get("type", ""),
            "message": _shortened(each.get("message", "")),
            "text": _shortened(each.text or ""),
        }
        for each in entry.messages
    ]
    output = _shortened(entry.output("system-out"))
    described = {name: entry.element.get(name) for name in ("classname", "name", "file", "line")} | {
        "time_s": entry.time_s,
        "messages": messages or None,
        "properties": _properties(entry) or None,
        "output": None if has_log_file and not output else output,
        "error_output": _shortened(entry.output("system-err")) or None,
    }
    return {name: value for name, value in described.items() if value is not None}


def _properties(entry: Entry) -> list[dict[str, str]]:
    return [
        {"name": name, "value": _shortened(value)}
        for name, value in entry.properties
        if name not in (NODE_ID, CALL_PASSED)
    ]


def _shortened(source: Path | str, most: int = _LONGEST_TEXT) -> str:
    with source.open("rb") if isinstance(source, Path) else io.BytesIO(source.encode()) as file:
        return excerpt(file, head=most // 4, tail=most * 3 // 4)
