"""The `bed` fixture, in real pytest processes."""

import json
import os
import signal
from xml.etree import ElementTree

import pytest
import yaml

from tests.support.booking import LAB, bed, device
from tests.support.lab import BIN, Shell, read_until
from tests.support.tools import ROOT, lacking
from tests.support.waiting import wait_until

SUITE = """
import os, time, pytest
pytestmark = pytest.mark.bed(need="load-balancer", build="Edge_10_6_0")

@pytest.fixture
def tidied(bed):
    os.mkdir("in use")
    yield bed
    bed.fence()
    os.rmdir("in use")

@pytest.mark.parametrize("n", range(6))
def test_passes(tidied, n):
    time.sleep(0.05)
    assert tidied.facts.listeners[0].address == "203.0.113.10"

def test_fails():
    assert False
"""
UNNEEDED = ("anyio", "asyncio", "cacheprovider", "hypothesispytest", "timeout")
EXEC = [BIN / "bedkeeper", "exec", "--need", "load-balancer", "--build", "Edge_10_6_0", "--"]


@pytest.fixture
def suite(tmp_path):
    def start(shell, source, *arguments, under=()):
        (tmp_path / "test_suite.py").write_text(source)
        program, *rest = [*under, BIN / "pytest", *(f"-pno:{name}" for name in UNNEEDED), *arguments]
        return shell.running(*rest, program=program, cwd=tmp_path, process_group=0)

    return start


def leases_of(shell):
    with shell.client() as lab:
        return list(lab.leases.live())


@pytest.mark.parametrize(("under", "workers"), [([], "0"), ([], "2"), (EXEC, "2")])
def test_tests_get_the_bed_one_at_a_time_and_it_is_released_after_a_failure(alice, suite, tmp_path, under, workers):
    with suite(alice, SUITE, "-n", workers, "--junitxml", "junit.xml", under=under) as running:
        assert "1 failed, 6 passed in" in running.communicate()[0]
    assert (running.returncode, leases_of(alice)) == (1, [])

    cases = ElementTree.parse(tmp_path / "junit.xml").iter("testcase")
    properties = [{each.get("name"): each.get("value") for each in case.iter("property")} for case in cases]
    assert [(each["bed"], each["build"]) for each in properties] == [("bed-c", "Edge_10_6_0")] * 7
    assert len({each["run_id"] for each in properties}) == (7 if workers == "2" and not under else 1)


@pytest.mark.parametrize(("under", "workers"), [([], "0"), ([], "2"), (EXEC, "0")])
def test_ctrl_c_tears_fixtures_down_on_the_bed_and_then_releases_it(alice, suite, tmp_path, under, workers):
    source = """
import pathlib, time, pytest

@pytest.fixture
def tidied(bed):
    yield
    bed.fence()
    pathlib.Path("tidied").touch()

def test_hangs(tidied):
    pathlib.Path("started").touch()
    time.sleep(600)
"""
    with suite(alice, source, "-n", workers, under=under) as running:
        wait_until((tmp_path / "started").exists)
        os.killpg(running.pid, signal.SIGINT)
        output = running.communicate()[0]
    assert (running.returncode, (tmp_path / "tidied").exists(), leases_of(alice)) == (2, True, []), output


@pytest.mark.parametrize(("workers", "moment"), [("0", "setup"), ("1", "test")])
def test_a_test_is_stopped_and_torn_down_before_the_next_holder_starts(
    lab, alice, bob, suite, tmp_path, workers, moment
):
    source = f"""
import os, time, pytest

def work(moment):
    if moment == {moment!r}:
        os.mkdir("in use")
        time.sleep(600)

@pytest.fixture
def tidied(bed):
    yield
    os.rmdir("in use")

@pytest.fixture
def flashed(tidied):
    work("setup")

@pytest.mark.bed("bed-a", ttl="1h")
def test_long(flashed):
    work("test")
"""
    with suite(alice, source, "-n", workers) as running, bob.client() as other:
        wait_until((tmp_path / "in use").exists)
        lab.admin.ok("lease", "release", "bed-a", "--force", "--reason", "smoke")
        other.book("bed-a", wait="1m")
        assert not (tmp_path / "in use").exists()
        assert ("its bed was lost. FENCING_STALE" in running.communicate()[0], running.returncode) == (True, 1)


@pytest.mark.parametrize(("workers", "moment"), [("0", "test"), ("2", "teardown")])
def test_a_lost_lease_fails_even_a_test_that_may_fail(alice, suite, workers, moment):
    source = f"""
import pytest
from bedkeeper import Client

def lose(bed, moment):
    if moment == {moment!r}:
        with Client() as lab:
            lab.release(bed.lease_id)

@pytest.fixture
def tidied(bed):
    yield bed
    lose(bed, "teardown")

@pytest.mark.xfail
def test_loses_it(tidied):
    lose(tidied, "test")
    assert False

def test_gets_a_new_lease(bed):
    bed.fence()
"""
    with suite(alice, source, "-n", workers) as running:
        output = running.communicate()[0]
    assert running.returncode == 1
    assert "The bed was lost, so this result proves nothing" in output
    assert ("1 failed, 1 passed in" if moment == "test" else "1 passed, 1 xfailed, 1 error in") in output


@pytest.mark.parametrize("under", [[], EXEC], ids=["own lease", "under exec"])
def test_a_suite_yields_to_maintenance_between_tests(alice, mia, suite, under):
    source = """
import time, pytest
pytestmark = pytest.mark.bed("bed-c")

def test_first(bed):
    print("first", flush=True)
    while not bed.lease.HasField("hand_over"):
        time.sleep(0.02)
    bed.fence()

def test_second(bed):
    bed.fence()
"""
    with suite(alice, source, "-s", under=under) as running:
        read_until(running, "first")
        mia.ok("book", "bed-c", "--maintenance")
        assert running.poll() is None
        mia.ok("release", "bed-c")
        assert "2 passed" in running.communicate()[0]
    assert running.returncode == 0


def test_under_exec_a_marker_is_judged_again_after_maintenance(lab, alice, mia, suite):
    source = """
import time, pytest
pytestmark = pytest.mark.bed(build="Edge_10_6_0")

def test_first(bed):
    print("first", flush=True)
    while not bed.lease.HasField("hand_over"):
        time.sleep(0.02)

def test_second(bed): pass
"""
    with lab.admin.client() as admin, suite(alice, source, "-s", under=[*EXEC[:2], "bed-c", "--"]) as running:
        read_until(running, "first")
        mia.ok("book", "bed-c", "--maintenance")
        admin.documents.put("beds", LAB.replace(b"Edge_10_6_0", b"Edge_11"))
        try:
            mia.ok("release", "bed-c")
            output = running.communicate()[0]
        finally:
            admin.documents.put("beds", LAB)
    for words in ("1 passed, 1 error", "carries Edge_11, not Edge_10_6_0"):
        assert words in output, output


def test_a_test_is_not_run_on_an_enclosing_lease_that_does_not_meet_its_marker(alice, suite):
    source = """
import pytest

@pytest.mark.parametrize("_", [
    pytest.param(0, marks=pytest.mark.bed(**wish))
    for wish in [
        {"need": "Load Balancer"}, {"build": "Edge_10_6_2"}, {"need": "client"}, {"name": "bed-a"}, {"addresses": 1}
    ]
])
def test_it(bed, _): pass
"""
    with suite(alice, source, under=EXEC) as running:
        output = running.communicate()[0]
    for words in ("1 passed, 4 errors", "carries Edge_10_6_0, not Edge_10_6_2", "booked without client", "not bed-a"):
        assert words in output


def test_an_enclosing_lease_is_judged_by_the_devices_that_it_holds(lab, alice, suite):
    pair = bed("pair", device("lb0", build="R1"), device("lb1", build="R2"))
    source = """
import pytest

@pytest.mark.parametrize("_", [
    pytest.param(0, marks=pytest.mark.bed(need="load-balancer", build=build)) for build in ("R1", "R2", "SecureR1")
])
def test_it(_): pass
"""
    secure = bed("secure", device("lb0", installed={"build": "SecureR1", "base": "R1"}))
    under = [*EXEC[:2], "pair", "--need", "load-balancer", "--build", "R1", "--"]
    with lab.admin.client() as admin:
        beds = yaml.safe_load(LAB)
        admin.documents.put("beds", json.dumps(beds | {"beds": [*beds["beds"], pair, secure]}).encode())
        try:
            with suite(alice, source, under=under) as running:
                output = running.communicate()[0]
        finally:
            admin.documents.put("beds", LAB)
    for words in ("2 passed, 1 error", "carries R1, not R2"):
        assert words in output, output


def test_with_only_a_context_file_or_with_no_use_of_it_the_plugin_needs_no_lab(alice, suite, tmp_path):
    context = tmp_path / "context.json"
    alice.ok(*EXEC[1:], "sh", "-c", f'cp "$BEDKEEPER_CONTEXT" {context}')
    with suite(Shell({"BEDKEEPER_CONTEXT": str(context)}), SUITE) as running:
        assert "1 failed, 6 passed in" in running.communicate()[0]

    unused = "import sys\ndef test_it(): assert not {'grpc', 'bedkeeper.errors', 'google.protobuf'} & set(sys.modules)"
    with suite(Shell({}), unused) as running:
        assert "1 passed" in running.communicate()[0]


MARKED = """
import pytest
from bedkeeper import Client

pytestmark = pytest.mark.bed(build="Edge_10_6_2")

@pytest.mark.bed(need="load-balancer")
def test_has_the_modules_build(bed):
    assert (bed.bed in ("bed-a", "bed-b"), [device.name for device in bed.devices]) == (True, ["lb0"])

@pytest.mark.bed("bed-a", addresses=1)
class Base: pass

@pytest.mark.bed("bed-b")
class TestDerived(Base):
    def test_has_its_own_class_bed(self, bed):
        assert (bed.bed, len(bed.addresses), bed.build.builds) == ("bed-b", 1, ["SecureEdge_10_6_2"])

    @pytest.mark.bed(name="bed-a", addresses=0)
    @pytest.mark.parametrize("name", ["bed-a", pytest.param("bed-c", marks=pytest.mark.bed("bed-c", build=None))])
    def test_has_the_nearest(self, bed, name):
        assert (bed.bed, bed.addresses) == (name, [])

@pytest.mark.xfail
def test_loses_it(bed):
    with Client() as lab:
        lab.release(bed.lease_id)
    assert False
"""
ONE_PARAMETER = """
import pytest
from bedkeeper import Client

@pytest.mark.parametrize("n, leases", [(1, 0), pytest.param(2, 1, marks=pytest.mark.bed), (3, 0)])
def test_it(n, leases):
    with Client() as lab:
        assert len(list(lab.leases.live())) == leases
"""


@pytest.mark.parametrize("version", ["6.2.5", "7.0.1", pytest.__version__])
def test_markers_merge_and_one_on_a_parameter_books_for_that_alone(alice, tmp_path, version):
    folder = ROOT / f".tools/pytest-{version}"
    if version != pytest.__version__ and not folder.exists():
        lacking(f"pytest {version}")
    (tmp_path / "test_parameter.py").write_text(ONE_PARAMETER)
    (tmp_path / "test_suite.py").write_text(MARKED)
    shell = Shell(alice.env | {"PYTHONPATH": str(folder), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"})
    with shell.running("-m", "pytest", "-pbedkeeper", program="python", cwd=tmp_path) as running:
        output = running.communicate()[0]
    for words in (f"pytest-{version}", "1 failed, 7 passed", "The bed was lost"):
        assert words in output, output
    assert leases_of(alice) == []


def test_a_child_that_outlives_its_test_does_not_keep_the_next_one_waiting(alice, suite):
    source = """
import multiprocessing, signal

def test_first(bed):
    multiprocessing.get_context("fork").Process(target=signal.pause, daemon=True).start()

def test_second(bed): pass
"""
    with suite(alice, source, under=EXEC) as running:
        assert "2 passed" in running.communicate()[0]


FLASHED_ONCE = """
import pytest
pytestmark = pytest.mark.bed(build="Edge_10_6_0")

@pytest.fixture(scope="module")
def flashed(module_bed):
    with open("flashes", "a") as file:
        print(module_bed.bed, file=file)
    yield module_bed
    module_bed.fence()

def test_first(flashed): pass
def test_with_bed_alone(bed): assert bed.bed == "bed-c"
@pytest.mark.bed(addresses=1)
def test_that_asks_for_more(flashed, bed): assert (bed is flashed, len(bed.addresses)) == (True, 1)
@pytest.mark.bed(build="Edge_10_6_2")
def test_that_asks_for_another_build(flashed): pass
"""


@pytest.mark.parametrize("under", [[], [*EXEC[:2], "bed-c", "--addresses", "1", "--"]])
def test_a_module_prepares_one_bed_once_and_each_test_is_still_judged(alice, suite, tmp_path, under):
    with suite(alice, FLASHED_ONCE, "--junitxml", "junit.xml", under=under) as running:
        output = running.communicate()[0]
    assert "3 passed, 1 error" in output
    assert "carries Edge_10_6_0, not Edge_10_6_2" in output
    assert ((tmp_path / "flashes").read_text(), leases_of(alice)) == ("bed-c\n", [])
    properties = ElementTree.parse(tmp_path / "junit.xml").iter("property")
    assert len({each.get("value") for each in properties if each.get("name") == "run_id"}) == 1


def test_a_shared_bed_is_let_go_with_its_scope_and_no_test_passes_on_one_that_was_lost(alice, suite):
    source = """
import pytest, bedkeeper
lab = bedkeeper.Client()

@pytest.mark.bed("bed-a")
class TestShared:
    def test_on_it(self, class_bed): pass
    @pytest.mark.bed("bed-b")
    def test_beside_it(self, bed): assert len(list(lab.leases.live())) == 2

def test_between(): assert not list(lab.leases.live())

class TestOwnFixture:
    @pytest.fixture
    def module_bed(self): return "the suite's own"
    def test_takes_no_bed(self, module_bed): assert not list(lab.leases.live())

def test_loses(session_bed): lab.release(session_bed.lease_id)
def test_after_the_loss(session_bed): pass
"""
    with suite(alice, source) as running:
        assert "1 failed, 4 passed, 1 error" in running.communicate()[0]
    assert leases_of(alice) == []


def test_workers_under_exec_do_not_flash_over_each_other(alice, suite):
    source = """
import os, pytest

@pytest.fixture(scope="module")
def flashed(module_bed):
    os.mkdir("flashed")
    yield
    os.rmdir("flashed")

@pytest.mark.parametrize("n", range(8))
def test_it(flashed, n): pass
"""
    with suite(alice, source, "-n", "2", under=EXEC) as running:
        assert "8 passed in" in running.communicate()[0]


def test_maintenance_gets_a_shared_bed_only_after_the_last_test_on_it(alice, mia, suite):
    source = f"""
import time, pytest, bedkeeper
pytestmark = pytest.mark.bed("bed-a", preempt=False)

def test_maintenance_asks(module_bed):
    bedkeeper.Client(token={mia.env["BEDKEEPER_TOKEN"]!r}).waits.book("bed-a", maintenance=True, wait="1h")
    while not module_bed.lease.HasField("hand_over"):
        time.sleep(0.05)

def test_still_asking(module_bed): assert module_bed.lease.HasField("hand_over")
"""
    with suite(alice, source) as running:
        assert "2 passed in" in running.communicate()[0]
    with mia.client() as lab:
        lab.release(lab.waits.booking(next(lab.waits.all())))
