"""A job as JUnit XML: the runner's own report, with Bedkeeper's verdicts.

What is not a pass, a fail or a skip is an error, so no CI takes it for a pass.
"""

import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import zip_longest
from pathlib import Path
from typing import IO
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from bedkeeper.api.dispatch.v1 import job_pb2 as api
from bedkeeper.api.dispatch.v1.dispatch_service_pb2 import CaseLog, GetJobLogsResponse, ReportEntry, ReportMessage
from bedkeeper.contract.enums import word_for
from bedkeeper.contract.job_words import case_words
from bedkeeper.errors import InvalidArgument

_FAULTS = ("failure", "error")
_COUNTS = {"failures": "failure", "errors": "error", "skipped": "skipped"}
# XML 1.0 cannot carry these, even escaped.
_FORBIDDEN = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


def write_junit(path: Path, job: api.Job, pages: Iterable[GetJobLogsResponse]) -> None:
    """`pages` is `Client.jobs.report(job)`. The file is not touched until all of them have been read."""
    try:
        # The suite's counts come before its cases, which may be too many to keep in memory.
        with tempfile.TemporaryFile() as cases:
            start, end = _encoded(_suite(job, pages, cases)).rsplit(b"</testsuite>", 1)
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("wb") as file:
                file.write(b'<?xml version="1.0" encoding="utf-8"?>\n<testsuites>\n' + start)
                cases.seek(0)
                shutil.copyfileobj(cases, file)
                file.write(b"</testsuite>" + end + b"</testsuites>\n")
    except OSError as error:
        raise InvalidArgument(f"Cannot write {path}: {error.strerror}.") from error


def _suite(job: api.Job, pages: Iterable[GetJobLogsResponse], cases: IO[bytes]) -> Element:
    """Writes the cases, and gives the suite without them."""
    properties, counts, seconds = list(_facts(job)), Counter[str](), 0.0

    def logs() -> Iterator[CaseLog]:
        for page in pages:
            properties.extend((each.name, each.value) for each in page.properties)
            yield from page.cases

    for case, log in zip_longest(job.cases, logs() if job.cases else ()):
        if case is None:
            break
        for element in _testcases(case, log if log and log.case_id == case.case_id else CaseLog(), job.bed):
            counts.update({"testcase", *(each.tag for each in element)})
            seconds += float(element.get("time", 0))
            cases.write(_encoded(element))
    if not job.succeeded and not any(counts[tag] for tag in _FAULTS):
        whole = Element("testcase", classname=job.bed, name="the job")
        SubElement(whole, "error", message=job.reason).text = job.log_tail
        counts.update(("testcase", "error"))
        cases.write(_encoded(whole))
    suite = Element("testsuite", name=f"bedkeeper {job.bed}", tests=str(counts["testcase"]), time=f"{seconds:.3f}")
    suite.attrib |= {name: str(counts[tag]) for name, tag in _COUNTS.items()}
    if job.attempts:
        suite.set("timestamp", job.attempts[-1].committed_at.ToJsonString())
    _add_properties(suite, properties)
    return suite


def _facts(job: api.Job) -> Iterator[tuple[str, str]]:
    builds = {each.device: ", ".join(each.values) for each in job.readings if each.probe == "build" and each.values}
    build = job.order.build or ", ".join(dict.fromkeys(builds.values()))
    yield from {"bed": job.bed, "build": build, "run_id": job.run_id, "job_id": job.job_id}.items()
    yield "outcome", word_for(api.Outcome, job.outcome)
    yield from ((f"build.{device}", read) for device, read in builds.items())


def _testcases(case: api.Case, log: CaseLog, bed: str) -> Iterator[Element]:
    entries = list(log.entries) or [ReportEntry()]
    for entry, messages in zip(entries, _messages(case, entries)):
        classname, name = (entry.classname, entry.name) if entry.name else _names_in(case.case_id, bed)
        element = Element("testcase", classname=classname, name=name)
        element.attrib |= {key: value for key, value in (("file", entry.file), ("line", entry.line)) if value}
        if entry.HasField("time"):
            element.set("time", f"{entry.time.ToTimedelta().total_seconds():.6f}".removesuffix("000"))
        _add_properties(element, [(each.name, each.value) for each in entry.properties])
        for each in messages:
            kind = {"type": each.type} if each.type else {}
            SubElement(element, each.kind, kind, message=each.message).text = each.text
        output = entry.output if entry.HasField("output") else log.log
        for tag, text in (("system-out", output), ("system-err", entry.error_output)):
            if text:
                SubElement(element, tag).text = text
        yield element


def _messages(case: api.Case, entries: list[ReportEntry]) -> list[list[ReportMessage]]:
    """For each entry, what the runner said, as far as the verdict bears it out."""
    if case.verdict == api.VERDICT_PASS:
        return [[] for _ in entries]
    if case.verdict not in (api.VERDICT_FAIL, api.VERDICT_SKIPPED):
        claims = ("\n".join(each.text or each.message for each in entry.messages) for entry in entries)
        return [[ReportMessage(kind="error", type="no_verdict", message=case_words(case), text=t)] for t in claims]
    is_skipped = case.verdict == api.VERDICT_SKIPPED
    kinds = ("skipped",) if is_skipped else _FAULTS
    kept = [
        # Some readers take a case with any <skipped> for a skip, even beside a failure.
        [each for each in entry.messages if each.kind in kinds]
        or [each for each in entry.messages if each.kind == "skipped"]
        for entry in entries
    ]
    if not any(each.kind in kinds for messages in kept for each in messages):
        kind = "skipped" if is_skipped else "error" if case.raw_result.lower() == "error" else "failure"
        kept[-1] = [ReportMessage(kind=kind, message=case_words(case))]
    return kept


def _names_in(case_id: str, bed: str) -> tuple[str, str]:
    """The class name and the name, as pytest would write them."""
    path, bracket, parameters = case_id.partition("[")
    *outer, name = path.split("::")
    if not outer:
        return bed, case_id
    if outer[0].endswith(".py"):
        outer[0] = outer[0].removesuffix(".py").replace("/", ".")
    return ".".join(outer), name + bracket + parameters


def _add_properties(owner: Element, properties: list[tuple[str, str]]) -> None:
    if properties:
        SubElement(owner, "properties").extend(Element("property", name=key, value=value) for key, value in properties)


def _encoded(element: Element) -> bytes:
    indent(element)
    return _FORBIDDEN.sub("\ufffd", tostring(element, "unicode")).encode() + b"\n"
