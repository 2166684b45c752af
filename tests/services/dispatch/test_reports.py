"""A job's JUnit file says what the runner's own does, for pytest and for other runners."""

import json
import shutil
import sys
from importlib.resources import files
from xml.etree import ElementTree

import pytest

from bedkeeper.api.dispatch.v1 import job_pb2 as api
from bedkeeper.contract.job_words import case_words
from bedkeeper.resources.junit import write_junit
from bedkeeper_simulation.devices import Device
from tests.support.jobs import edited, verdicts, with_arguments
from tests.support.tools import ROOT, tool

EVERY_KIND = """
import time, pytest

def test_measures(record_property, record_testsuite_property):
    time.sleep(0.1)
    record_property("throughput_mbps", 941)
    record_testsuite_property("chamber", "north")
    print("<measured> & \\x1b[31m")
def test_fails(): assert 3 == 12, "the supply read 3 V"
@pytest.mark.skip(reason="no chamber on this bed")
def test_skipped(): ...
@pytest.mark.xfail(reason="known bug 12")
def test_expected_failure(): assert 0
@pytest.mark.xfail(strict=True)
def test_unexpected_pass(): ...
@pytest.fixture
def console(): raise RuntimeError("no console")
def test_setup_breaks(console): ...
@pytest.fixture
def untidy():
    yield
    raise OSError("left dirty")
def test_fails_twice(untidy): assert False
class TestLink:
    @pytest.mark.parametrize("speed", [10, "a::b/c.py"])
    def test_speed(self, record_property, speed):
        record_property("case_id", "TC-2")
        assert speed != 10, "no link at 10 Mb/s"
def test_own_log_property(record_property): record_property("log", "link came up")
"""
SUBTESTS = """
import pytest
@pytest.mark.parametrize("broken", [None, 2])
def test_each_port(subtests, broken):
    for port in range(3):
        with subtests.test(port=port):
            if port == 1:
                pytest.skip("this port has no cable")
            assert port != broken
def test_skipped_after_all(subtests):
    with subtests.test(): pass
    pytest.skip()
"""
ROBOT = """
*** Test Cases ***
Link Comes Up
    Log    up
Supply Is Right
    Should Be Equal    3    12
Chamber
    Skip    no chamber
Gives Up
    Fatal Error    the device is gone
Never Begins
    Log    down
"""
NO_EARLY_EXIT = "--import=data:text/javascript,const exit=process.exit;process.exit=code=>exit(code||1)"
NODE = """
const {test, describe, it} = require('node:test');
test('skipped', {skip: 'no chamber'}, () => {});
test('known bug', {todo: true}, () => { throw new Error('still there') });
describe('front', () => it('links', () => {}));
describe('back', () => it('links', () => { throw new Error('no carrier') }));
"""


def cases_in(path):
    """All that a JUnit file says of each case."""
    return [
        (case.attrib, [(e.tag, e.attrib, e.text.strip() if e.text else "") for e in list(case.iter())[1:]])
        for case in ElementTree.parse(path).iter("testcase")
    ]


def own_report(rig, job, folder):
    rig.lab.alice.ok("job", "files", job.job_id, "--into", folder / "out")
    return folder / "out/report.xml"


def junit(rig, job, folder):
    write_junit(folder / "junit.xml", job, rig.alice.jobs.report(job))
    return folder / "junit.xml"


def judged(job):
    return dict(zip((case.case_id for case in job.cases), verdicts(job), strict=True))


def test_the_junit_file_has_what_pytests_own_has(rig, tmp_path):
    (suite := tmp_path / "suite" / "tests").mkdir(parents=True)
    (suite / "test_kinds.py").write_text(EVERY_KIND)
    # A public suite, which comes with its package.
    for name in ("test_core.py", "test_exceptions.py"):
        shutil.copy(files("referencing.tests") / name, suite)
    done = rig.lab.alice(
        *("job", "submit", suite.parent, "rig", "--json", "--junit", ours := tmp_path / "ours.xml"),
        *("--", "-o", "junit_logging=out-err"),
    )
    job = rig.alice.jobs.get(json.loads(done.stdout)["job_id"])
    theirs = ElementTree.parse(own_report(rig, job, tmp_path))
    for case in theirs.iter("testcase"):
        for properties in case.findall("properties"):
            properties[:] = [each for each in properties if not each.get("name").startswith("bedkeeper.")]
            case[:] = [each for each in case if each is not properties or len(each)]
        # pytest writes a skipped case's output in two parts.
        for tag in ("system-out", "system-err"):
            for later in case.findall(tag)[1:]:
                case.find(tag).text += later.text
                case.remove(later)
    theirs.write(tmp_path / "theirs.xml")
    expected, found = cases_in(tmp_path / "theirs.xml"), cases_in(ours)
    # Where pytest gives no output, the case's log stands in for it.
    found = [
        (names, [each for each in inside if not (each[0] == "system-out" and "\nend case: " in each[2])])
        for names, inside in found
    ]
    assert len(found) > 100
    for case, expected_case in zip(found, expected, strict=True):
        assert case == expected_case
    assert [verdict for name, verdict in judged(job).items() if "test_kinds" in name] == [
        *("pass", "fail", "skipped", "skipped", "fail", "fail", "fail", "fail", "pass", "pass")
    ]
    head = ElementTree.parse(ours).find("testsuite")
    properties = {each.get("name"): each.get("value") for each in head.find("properties")}
    assert (properties["build"], properties["build.lb1"], properties["chamber"]) == ("R1", "R1", "north")
    for count in ("failures", "errors", "skipped"):
        assert head.get(count) == theirs.find("testsuite").get(count)


def test_a_skipped_subtest_does_not_skip_its_test_and_a_name_is_never_masked(rig, tmp_path):
    password = Device.read(rig.gateway.bed.device("lb0")).password
    named = f"import pytest\n@pytest.mark.parametrize('word', [{password!r}])\ndef test_login(word): assert not word"
    job = rig.run({"test_ports.py": SUBTESTS, "test_z.py": named})
    assert verdicts(job) == ["pass", "fail", "skipped", "fail"]
    cases = cases_in(junit(rig, job, tmp_path))
    assert [{each[0] for each in inside[:-1]} for _, inside in cases] == [set(), {"failure"}, {"skipped"}, {"failure"}]
    assert (job.cases[3].case_id, cases[3][0]["name"]) == (
        f"test_z.py::test_login[{password}]",
        f"test_login[{password}]",
    )
    assert (job.cases[3].message, password in str(cases[3][1][0])) == ("AssertionError: assert not '***'", False)


def test_a_collection_error_shows_its_cause(rig, tmp_path):
    (tmp_path / "test_a.py").write_text("import no_such_module")
    (tmp_path / "test_b.py").write_text("def test_b(): pass")
    done = rig.lab.alice("job", "submit", tmp_path, "rig", "--junit", report := tmp_path / "out" / "junit.xml")
    cause = "ModuleNotFoundError: No module named 'no_such_module'"
    assert [line.split(None, 1) for line in done.stdout.splitlines()[1:2]] == [["fail", f"test_a{' ' * 13}{cause}"]]
    broken, unfinished = ElementTree.parse(report).iter("testcase")
    assert (done.returncode, cause in broken.findtext("error")) == (7, True)
    assert (unfinished.get("classname"), unfinished.find("error").get("type")) == ("test_b", "no_verdict")


def test_a_gateway_that_gives_only_logs_still_gets_a_junit_file(rig, tmp_path):
    case = {"case_id": "a/test_b.py::C::test_d[e::f]", "result": "ERROR", "log_stale": False}
    rig.faults["case_status"] = edited(result_pages=...)
    rig.faults["case_results"] = edited(cases=[case | {"log": f"end case: {case['case_id']}"}], page=...)
    [(names, [error, output])] = cases_in(junit(rig, rig.run(), tmp_path))
    assert names == {"classname": "a.test_b.C", "name": "test_d[e::f]"}
    assert (error[0], output[2]) == ("error", f"end case: {case['case_id']}")


class TestOtherRunners:
    @pytest.fixture(scope="class", autouse=True)
    @staticmethod
    def bundles_name_their_runner(shared_rig):
        gateway = shared_rig.gateway

        def restart(config):
            gateway.kill()
            gateway.bed.config.write_text(config)
            gateway.start()

        before = gateway.bed.config.read_text()
        runner = '[runner]\ncommand = ["sh", "run-tests", "{report}", "{out}"]'
        restart(f'{before}\n{runner}\n[isolation]\nreadable = ["{ROOT}/.tools"]\n')
        yield
        restart(before)

    def test_stock_robot_framework_gets_verdicts_and_its_unfinished_cases_none(self, rig, tmp_path):
        run = f'{sys.executable} -m robot --outputdir "$2" --xunit "$1" bed.robot'
        job = rig.run({"bed.robot": ROBOT, "run-tests": run})
        assert judged(job) == {
            "Bed::Link Comes Up": "pass",
            "Bed::Supply Is Right": "fail",
            "Bed::Chamber": "skipped",
            "Bed::Gives Up": "fail",
            "Bed::Never Begins": "no_verdict",
        }
        assert cases_in(junit(rig, job, tmp_path))[:4] == cases_in(own_report(rig, job, tmp_path))[:4]

    def test_nodes_own_runner_gets_verdicts(self, rig):
        node = f'{tool("node")} "{NO_EARLY_EXIT}"'
        run = f'{node} --test --test-reporter=junit --test-reporter-destination="$1" bed.test.js'
        job = rig.run({"bed.test.js": NODE, "run-tests": run})
        assert (verdicts(job), job.cases[3].message) == (["skipped", "skipped", "pass", "fail"], "no carrier")
        leaves = "require('node:test')('leaves', () => new Promise(() => setTimeout(() => process.exit(0), 300)));"
        passes = "require('node:test')('passes', () => {});"
        assert rig.run({"bed.test.js": passes, "run-tests": run}).succeeded
        assert not rig.run({"bed.test.js": passes + leaves, "run-tests": run}).succeeded

    @pytest.mark.parametrize("how", ["cp", "mv"])
    def test_a_report_that_came_in_the_bundle_gives_no_verdict(self, rig, how):
        job = rig.run({"old.xml": '<testsuite><testcase name="a"/></testsuite>', "run-tests": f'{how} old.xml "$1"'})
        assert (job.succeeded, verdicts(job), job.cases[0].missing) == (False, ["no_verdict"], api.CONDITION_LOG_FRESH)
        assert case_words(job.cases[0]).startswith("The report ")

    def test_a_whole_report_of_a_run_that_was_stopped_gives_no_verdict(self, rig):
        run = """echo '<testsuite><testcase name="a"/></testsuite>' > "$1"; echo yes > ../waiting; sleep 600"""
        job = rig.submit({"run-tests": run})
        rig.gateway.waiting_task()
        rig.alice.jobs.cancel(job)
        assert verdicts(rig.ended(job)) == ["no_verdict"]

    def test_every_page_of_a_long_report_counts_and_one_that_comes_twice_is_read_again(self, rig, tmp_path):
        output = f"<system-out>{'x' * 200_000}</system-out>"
        cases = [f'<testcase name="{n}">{"<failure/>" * (n == 6)}{output}</testcase>' for n in range(7)]
        asked = []

        def repeat_the_first_page_once(request, forward):
            asked.append(request["params"]["arguments"]["page"])
            return with_arguments(page=0)(request, forward) if asked == [0, 1] else forward(request)

        rig.faults["case_results"] = repeat_the_first_page_once
        job = rig.run({"cases": "".join(cases), "run-tests": 'echo "<testsuite>$(cat cases)</testsuite>" > "$1"'})
        assert (asked, verdicts(job), job.succeeded) == ([0, 1, 0, 1, 2], ["pass"] * 6 + ["fail"], False)
        assert [each.case_id for each in rig.alice.jobs.logs(job).cases] == list("0123456")
        assert [len(inside[-1][2]) for _, inside in cases_in(junit(rig, job, tmp_path))] == [200_000] * 7
