"""The gateway is killed, restored and tidied."""

import shutil

import pytest

from bedkeeper_gateway.journal.database import Database
from bedkeeper_gateway.state_directory import StateDirectory
from tests.support.gateway import WAITING, in_seconds, request_for, running_gateway


def crash(gateway, caller, moment, request):
    gateway.steer("crash", moment)
    with pytest.raises(ConnectionError):
        caller.leased("case_submit", **request)
    assert gateway.process.wait() == -9
    gateway.start()
    return caller("case_request", request_id=request["request_id"])


@pytest.mark.parametrize("moment", ["before staging", "before the runner"])
def test_killed_before_the_runner_is_not_started_for_good(gateway, caller, starts, moment):
    journal_id, request = caller("case_request", request_id="any")["journal_id"], request_for()
    record = crash(gateway, caller, moment, request)
    assert (record["state"], record["reached_device"], record["journal_id"]) == ("not_started", False, journal_id)
    assert (caller.leased("case_submit", **request)["stage"], starts()) == ("launch", 0)
    assert not caller("lease_status")["bed_busy"]


@pytest.mark.parametrize("is_slow", [False, True])
def test_killed_after_the_runner_is_started_and_the_job_finishes(gateway, caller, starts, is_slow):
    request = request_for(WAITING)
    gateway.steer("slow", "" if is_slow else None)
    record = crash(gateway, caller, "after the runner", request)
    if is_slow:
        assert (record["state"], starts()) == ("starting", 0)
        assert caller.submit()["stage"] == "bed_busy"
        gateway.steer("slow", None)
    gateway.waiting_task()
    assert caller("case_request", request_id=request["request_id"])["state"] == "started"

    gateway.let_go()
    assert (caller.results(caller.leased("case_submit", **request))["summary"], starts()) == ("passed", 1)
    assert gateway.command("audit-verify").returncode == 0


@pytest.fixture
def database(tmp_path):
    StateDirectory(tmp_path).create()
    database = Database(StateDirectory(tmp_path))
    database.prepare()
    for number in range(3):
        write(database, number)
    return database


def write(database, number):
    with database.transaction() as transaction:
        transaction.audit("event", number=number)
    return transaction


@pytest.mark.parametrize(
    ("tamper", "fault"),
    [
        (lambda log: log.replace(b'"number": 1', b'"number": 7'), "line 4 does not follow"),
        (lambda log: log.replace(b'"number": 2', b'"number": 7'), "the last line"),
        (lambda log: b"".join(log.splitlines(True)[:-1]), "the last line"),
        (lambda log: b"".join(log.splitlines(True)[1:]), "line 1 does not follow"),
        (lambda log: log + b"[]\n", "line 5 is not an audit line"),
    ],
)
def test_an_edited_audit_log_fails(database, tmp_path, tamper, fault):
    log = StateDirectory(tmp_path).audit_log
    assert database.verify_audit() == (4, "")
    log.write_bytes(tamper(log.read_bytes()))
    assert fault in database.verify_audit()[1]


@pytest.mark.parametrize("written", [0, 20, None], ids=["nothing", "half a line", "all of it"])
def test_a_crash_while_an_audit_line_is_written_loses_nothing(database, tmp_path, monkeypatch, written):
    journal_id = write(database, 3).journal_id
    with monkeypatch.context() as patch:
        patch.setattr(Database, "_write_audit", lambda _: None)
        write(database, 4)
    with database._locked() as sql, StateDirectory(tmp_path).audit_log.open("ab") as log:
        log.write(sql.execute("SELECT audit_pending FROM journal").fetchone()[0][:written])
    assert database.verify_audit() == (6, "")
    database.prepare()
    assert (write(database, 5).journal_id, database.verify_audit()) == (journal_id, (7, ""))


@pytest.mark.parametrize("restored", [["journal.sqlite"], ["journal.sqlite", "audit.log"], []], ids=str)
def test_a_restored_or_new_journal_has_a_new_id(database, tmp_path, restored):
    private = StateDirectory(tmp_path).private
    backup = shutil.copytree(private, tmp_path / "backup")
    before = write(database, 3)
    (private / "journal.sqlite").write_bytes(b"")
    for name in restored:
        shutil.copy2(backup / name, private / name)
    database.prepare()

    after = write(database, 4)
    assert after.journal_id != before.journal_id
    assert after.gc_before >= before.now
    assert database.verify_audit()[1] == ""


def test_a_journal_has_a_new_id_after_a_boot_since_its_disk_may_have_been_rolled_back(database, tmp_path):
    last_boot, before = StateDirectory(tmp_path).last_boot, write(database, 3)
    last_boot.unlink()  # As 0.1.0 left it.
    database.prepare()
    assert write(database, 4).journal_id == before.journal_id

    last_boot.write_text("an earlier boot")
    database.prepare()
    after = write(database, 5)
    assert (after.journal_id != before.journal_id, after.gc_before >= before.now) == (True, True)
    database.prepare()
    assert (write(database, 6).journal_id, database.verify_audit()[1]) == (after.journal_id, "")


@pytest.mark.whole_lab
def test_gc_keeps_what_it_must_and_raises_gc_before():
    with running_gateway() as gateway:
        caller = gateway.caller().take_lease()
        over, ahead = caller.run(not_after=in_seconds(100)), caller.run(not_after=in_seconds(9000))
        unrecorded, running = caller.run(request_id=None, not_after=None), caller.submit(WAITING)
        before = caller("case_request", request_id=over["request_id"])
        assert "Removed 0 records" in gateway.command("gc").stdout

        gateway.steer("clock", 1000)
        caller("lease_status")
        assert "Removed 2 records" in gateway.command("gc", "--older-than", "10m").stdout
        after = caller("case_request", request_id=over["request_id"])
        assert (after["found"], after["journal_id"]) == (False, before["journal_id"])
        assert before["gc_before"] < after["gc_before"] == before["not_after"]
        for folder in (gateway.layout.work, gateway.layout.tasks):
            assert {each.name for each in folder.iterdir()} == {ahead["task_id"], running["task_id"]}
        assert not caller("case_status", task_id=unrecorded["task_id"])["ok"]

        gateway.layout.audit_log.write_text(gateway.layout.audit_log.read_text().replace("started", "stopped", 1))
        verified = gateway.command("audit-verify")
        assert (verified.returncode, "was edited" in verified.stdout) == (1, True)
