"""A job's verdicts as JUnit XML. What is not a pass, a fail or a skip is an error, so no CI takes it for a pass."""

import re
from collections.abc import Iterable
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from bedkeeper.api.dispatch.v1 import job_pb2 as api
from bedkeeper.api.dispatch.v1.dispatch_service_pb2 import CaseLog
from bedkeeper.contract.enums import word_for
from bedkeeper.contract.job_words import case_words

_TAGS = {api.VERDICT_PASS: "", api.VERDICT_FAIL: "failure", api.VERDICT_SKIPPED: "skipped"}
# XML 1.0 cannot carry these, even escaped.
_FORBIDDEN = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


def junit_of(job: api.Job, logs: Iterable[CaseLog]) -> bytes:
    log_of = {each.case_id: each.log for each in logs}
    suite = SubElement(root := Element("testsuites"), "testsuite", name=f"bedkeeper {job.bed}")
    properties = SubElement(suite, "properties")
    facts = {"bed": job.bed, "build": job.order.build, "run_id": job.run_id, "job_id": job.job_id}
    for name, value in (facts | {"outcome": word_for(api.Outcome, job.outcome)}).items():
        SubElement(properties, "property", name=name, value=value)
    for case in job.cases:
        where, _, name = case.case_id.partition("::")
        element = SubElement(suite, "testcase", classname=where if name else job.bed, name=name or where)
        if tag := _TAGS.get(case.verdict, "error"):
            SubElement(element, tag, message=case_words(case))
        SubElement(element, "system-out").text = log_of.get(case.case_id, "")
    if not job.succeeded and not any(suite.findall(f"testcase/{tag}") for tag in ("failure", "error")):
        whole = SubElement(suite, "testcase", classname=job.bed, name="the job")
        SubElement(whole, "error", message=job.reason).text = job.log_tail
    counts = {"tests": ".", "failures": "failure", "errors": "error", "skipped": "skipped"}
    suite.attrib |= {name: str(len(suite.findall(f"testcase/{path}"))) for name, path in counts.items()}
    indent(root)
    return _FORBIDDEN.sub("\ufffd", '<?xml version="1.0" encoding="utf-8"?>\n' + tostring(root, "unicode")).encode()
