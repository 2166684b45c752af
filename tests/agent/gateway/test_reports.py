"""What a report's cases are taken for, whichever runner wrote it."""

import os
import shutil
import time

import pytest

from bedkeeper_gateway.server.masking import Mask
from bedkeeper_gateway.state_directory import TaskFiles
from bedkeeper_gateway.tasks.reports import read_report
from bedkeeper_gateway.tasks.result_pages import page_count, read_results, save_results
from bedkeeper_gateway.tasks.stale_reports import Origins
from tests.support.tools import ROOT

PASSING = '<testsuite><testcase name="a"/></testsuite>'


def report_of(folder, xml=None, started_at=0):
    if xml is not None:
        (folder / "report.xml").write_bytes(xml if isinstance(xml, bytes) else xml.encode())
    return read_report(folder / "report.xml", Origins(started_at, folder / "bundle", folder / "digests"), os.getuid())


def results_in(folder, xml, **options):
    return {case["case_id"]: case["result"] for case in report_of(folder, xml, **options).cases}


def with_property(name, value, inside="", case="a"):
    properties = f'<properties><property name="{name}" value="{value}"/></properties>'
    return f'<testcase name="{case}">{properties}{inside}</testcase>'


@pytest.mark.parametrize(
    ("log", "age", "result", "is_stale"),
    [
        ("end case: a\n", 0, "PASS", False),
        ("end case: a\n", 99, "PASS", True),
        ("cut", 0, None, False),
        (None, 0, None, True),
    ],
)
def test_a_log_that_is_old_unfinished_or_missing_is_marked(tmp_path, log, age, result, is_stale):
    if log:
        (tmp_path / "a.log").write_text(log)
        os.utime(tmp_path / "a.log", (100 - age, 100 - age))
    [case] = report_of(tmp_path, f"<testsuite>{with_property('log', 'a.log')}</testsuite>", started_at=100).cases
    assert (case["result"], case["log_stale"]) == (result, is_stale)


def test_a_runner_that_writes_end_markers_is_held_to_them(tmp_path):
    xml = (
        '<testsuite><testcase name="a"><system-out>end case: a</system-out></testcase><testcase name="b"/></testsuite>'
    )
    assert results_in(tmp_path, xml) == {"a": "PASS", "b": None}


def test_cases_that_share_a_case_id_keep_their_entries_and_the_failure(tmp_path):
    failed = with_property("case_id", "TC-2", '<failure message="no link"/>', "at 10")
    xml = f'<testsuite>{failed}<testcase name="b"/>{with_property("case_id", "TC-2", case="at 100")}</testsuite>'
    other, case = report_of(tmp_path, xml).cases
    assert (other["result"], case["case_id"], case["result"], case["message"]) == ("PASS", "TC-2", "FAIL", "no link")
    assert [entry["name"] for entry in case["entries"]] == ["at 10", "at 100"]
    assert case["log"] == "no link\nend case: TC-2\n"


def test_the_case_that_plain_pytest_was_stopped_in_is_listed(tmp_path):
    xml = '<testsuite><testcase name="a"/><testcase time="0.000"/></testsuite>'
    assert results_in(tmp_path, xml) == {"a": "PASS", "(an unfinished case)": None}


def test_a_report_from_before_the_run_or_from_the_bundle_gives_no_results(tmp_path):
    assert results_in(tmp_path, PASSING, started_at=time.time() + 99) == {"a": None}
    (shipped := tmp_path / "bundle/old/results.xml").parent.mkdir(parents=True)
    shutil.copy(tmp_path / "report.xml", shipped)
    assert results_in(tmp_path, PASSING, started_at=100) == {"a": "PASS"}, "this run wrote both"
    os.utime(shipped, (1, 1))
    [case] = report_of(tmp_path, PASSING, started_at=100).cases
    assert (case["result"], case["log_stale"], "old/results.xml" in case["message"]) == (None, True, True)


def test_an_earlier_runs_report_is_known_by_its_timestamp(tmp_path):
    dated = '<testsuite timestamp="1970-01-01T00:00:{:02}"><testcase name="a"/></testsuite>'
    reports = (PASSING, PASSING, dated.format(1), dated.format(2), dated.format(1))
    assert [results_in(tmp_path, xml)["a"] for xml in reports] == ["PASS"] * 4 + [None]


@pytest.mark.parametrize(
    "content",
    [
        *(b"", b"<testsuite", b"<html/>", b"\xff\xfe<", b'<?xml version="1.0" encoding="x"?><a/>'),
        *(b'<testsuite><testcase name="a"/>', b"<testsuite>" * 101 + b"</testsuite>" * 101),
    ],
    ids=range(7),
)
def test_a_report_that_is_not_junit_is_a_problem_and_no_result(tmp_path, content):
    report = report_of(tmp_path, content)
    assert ("not JUnit XML" in report.problem, list(report.cases)) == (True, [])


@pytest.mark.parametrize(
    ("attributes", "inside", "result"),
    [
        ('status="run" result="completed"', "", "PASS"),
        ('xmlns="urn:example"', "<failure/>", "FAIL"),
        ('status="notrun"', "", "SKIP"),
        ('status="notrun" result="suppressed"', "", "SKIP"),
        ('status="run" result="skipped"', "", "SKIP"),
        ('status="disabled"', "", "SKIP"),
        ('status="untested"', "", "SKIP"),
        ('status="NOT_RUN"', "", "SKIP"),
        ('ignored="true"', "", "SKIP"),
        ("", "<ignored/>", "SKIP"),
        ('status="fail"', "", "FAIL"),
        ('status="notrun"', "<failure/>", "FAIL"),
        ('status="run" result="interrupted"', "", None),
        ('status="a word of its own"', "", None),
    ],
)
def test_a_case_that_another_runner_did_not_run_is_no_pass(tmp_path, attributes, inside, result):
    xml = f'<testsuites><testsuite><testcase name="a" {attributes}>{inside}</testcase></testsuite></testsuites>'
    assert results_in(tmp_path, xml) == {"a": result}


@pytest.mark.parametrize(
    ("sample", "results"),
    [
        ("gtest-1.12.1.xml", ["PASS", "FAIL", "SKIP", "SKIP", "SKIP"]),
        ("ctest-3.25.1.xml", ["PASS", "FAIL", "SKIP", "SKIP"]),
    ],
)
def test_reports_that_other_runners_wrote(tmp_path, sample, results):
    assert list(results_in(tmp_path, (ROOT / "tests/samples" / sample).read_text()).values()) == results


@pytest.mark.parametrize("failure", ['<testcase name=""><failure/></testcase>', "<failure/>"])
def test_a_failure_of_a_whole_suite_is_not_lost(tmp_path, failure):
    xml = f'<testsuite name="s"><testcase name="a"/>{failure}</testsuite>'
    assert list(results_in(tmp_path, xml).values()) == ["PASS", "FAIL"]


def test_a_report_cannot_have_the_runner_read_another_file(tmp_path):
    (tmp_path / "secret").write_text("hunter2")
    entity = f'<!DOCTYPE a [<!ENTITY e SYSTEM "file://{tmp_path}/secret">]>'
    found = report_of(tmp_path, f'{entity}<testsuite><testcase name="a"><error>&e;</error></testcase></testsuite>')
    assert "undefined entity" in found.problem


def test_a_caller_that_asks_for_no_page_gets_every_case(tmp_path):
    cases = "".join(f'<testcase name="{n}"><system-out>{"x" * 200_000}</system-out></testcase>' for n in range(7))
    save_results(files := TaskFiles(tmp_path, tmp_path), report_of(tmp_path, f"<testsuite>{cases}</testsuite>"))
    pages = [[case["case_id"] for case in read_results(files, page)["cases"]] for page in range(page_count(files))]
    assert pages == [list("012"), list("345"), list("6")]
    assert [case["case_id"] for case in read_results(files, None)["cases"]] == list("0123456")


@pytest.mark.parametrize("password", ["admin", "case"])
def test_masking_leaves_names_and_the_end_marker(tmp_path, password):
    name = f"test_{password}_page"
    inside = with_property(password, password, f'<failure message="{password}">{password}</failure>', name)
    [case] = Mask([password]).apply(list(report_of(tmp_path, f"<testsuite>{inside}</testsuite>").cases))
    assert (case["case_id"], case["log"], case["message"]) == (name, f"***\nend case: {name}\n", "***")
    [entry] = case["entries"]
    assert (entry["name"], entry["properties"]) == (name, [{"name": password, "value": "***"}])
    assert entry["messages"] == [{"kind": "failure", "type": "", "message": "***", "text": "***"}]
