"""Reads each case's log, and what the runner's report says of it, from a page of a gateway's results."""

from collections.abc import Iterator
from datetime import timedelta

from bedkeeper.api.dispatch.v1.dispatch_service_pb2 import CaseLog, ReportEntry, ReportMessage, ReportProperty
from bedkeeper.contract.timestamps import to_duration
from bedkeeper_definitions.model import Results
from bedkeeper_dispatch.rules.replies import Fields, Reply, clean

_LONGEST_TIME = timedelta(days=365)


def logs_in(reply: Reply, fields: Results, *, with_entries: bool = False) -> Iterator[CaseLog]:
    for case in reply.items(fields.cases):
        found = case.at(fields.case.sessions)
        sessions = found if isinstance(found, dict) else {}
        yield CaseLog(
            case_id=case.text(fields.case.id) or "",
            log=case.text(fields.case.log) or "",
            sessions={clean(name): clean(text) for name, text in sessions.items() if isinstance(text, str)},
            entries=map(_entry, case.items(fields.case.entries)) if with_entries else (),
        )


def properties_at(owner: Fields, pointer: str | None) -> list[ReportProperty]:
    return [ReportProperty(name=_text(each, "name"), value=_text(each, "value")) for each in owner.items(pointer)]


def _entry(entry: Fields) -> ReportEntry:
    seconds = entry.number("/time_s")
    is_timed = seconds is not None and 0 <= seconds < _LONGEST_TIME.total_seconds()
    return ReportEntry(
        classname=_text(entry, "classname"),
        name=_text(entry, "name"),
        time=to_duration(timedelta(seconds=seconds or 0)) if is_timed else None,
        messages=map(_message, entry.items("/messages")),
        properties=properties_at(entry, "/properties"),
        output=entry.text("/output"),
        error_output=_text(entry, "error_output"),
        file=_text(entry, "file"),
        line=_text(entry, "line"),
    )


def _message(said: Fields) -> ReportMessage:
    return ReportMessage(
        kind=_text(said, "kind"), type=_text(said, "type"), message=_text(said, "message"), text=_text(said, "text")
    )


def _text(owner: Fields, name: str) -> str:
    return owner.text(f"/{name}") or ""
