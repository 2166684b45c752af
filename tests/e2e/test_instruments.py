"""The broker, judged by the bytes that each device received."""

import signal
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import psutil
import pytest

from bedkeeper import errors
from bedkeeper.api.inventory.v1.bed_pb2 import AVAILABILITY_FROZEN
from bedkeeper.api.inventory.v1.instrument_pb2 import Resource
from bedkeeper.api.inventory.v1.instrument_service_pb2 import LocateInstrumentResponse
from bedkeeper_broker import journal
from bedkeeper_broker.open_resources import OpenResources
from tests.support.backups import back_up, restore_and_reopen
from tests.support.bench import running_bench
from tests.support.lab import paused, read_until, run
from tests.support.postgres import query
from tests.support.proxy import lossy_proxy
from tests.support.waiting import wait_until

STATION = """
import sys
from bedkeeper import Client
with Client() as lab:
    dmm, me = lab.instrument(sys.argv[2], station=sys.argv[1]), sys.argv[1]
    print("ready")
    input()
    for n in range(15):
        assert dmm.sequence([f"RANGE {me}-{n}", "RANGE?"]) == ["", f"{me}-{n}"]
"""
HOLDER = """
from bedkeeper import Client
with Client().hold("one", ttl="1h") as bed:
    bed.instrument("psu").write("OUTP ON")
    print("on")
    input()
"""


@pytest.fixture(scope="module")
def whole_bench(shared_lab, tmp_path_factory):
    with running_bench(shared_lab, tmp_path_factory.mktemp("bench")) as bench, ExitStack() as stack:
        bench.ada = shared_lab.user("ada", features=["beds", "instruments"])
        bench.max = shared_lab.user("max", features=["beds", "instruments", "maintenance"])
        bench.user, bench.maintainer, bench.admin = (
            stack.enter_context(shell.client(retry_for="30s")) for shell in (bench.ada, bench.max, shared_lab.admin)
        )
        yield bench


@pytest.fixture
def bench(whole_bench, lab):
    for device in whole_bench.devices.values():
        device.received.clear()
    yield whole_bench
    whole_bench.put_right()
    for lease in whole_bench.admin.leases.live():
        whole_bench.admin.leases.force_release(lease, "the test is over")
    wait_until(lambda: not query(lab.database_url, "SELECT FROM leases.keys WHERE pins IS NOT NULL"))
    # Lets the last safe state arrive.
    whole_bench.admin.thaw("one", "the test is over")
    booking = whole_bench.user.book("one")
    psu = whole_bench.user.instrument("one/psu", booking)
    wait_until(lambda: psu.query("*OPC?"), ignoring=errors.DeviceUnavailable)
    whole_bench.user.release(booking)
    wait_until(lambda: not query(lab.database_url, "SELECT FROM leases.keys WHERE pins IS NOT NULL"))


@pytest.fixture
def threads():
    with ThreadPoolExecutor(4) as pool:
        yield pool


def test_four_stations_share_a_multimeter_with_no_interleaving_on_one_connection(bench):
    with ExitStack() as stack:
        stations = [
            stack.enter_context(bench.ada.python(STATION, n, "one/dmm" if n % 2 else "Shared/DMM")) for n in range(4)
        ]
        for station in stations:
            read_until(station, "ready")
        for station in stations:
            print(file=station.stdin, flush=True)
        for station in stations:
            assert station.wait() == 0, station.stdout.read()
    lines = bench.received("dmm").decode().splitlines()
    assert (lines[1::2], bench.devices["dmm"].connections) == (["RANGE?"] * 60, 1)
    assert sorted(lines[::2]) == sorted(f"RANGE {me}-{n}" for me in range(4) for n in range(15))
    assert len({line[6] for line in lines[:40:2]}) == 4, "nobody has to wait for another to finish"
    assert list(bench.admin.leases.live()) == []


def test_the_commands_and_the_log_say_who_sent_what(bench, alice):
    assert "needs your lease" in bench.ada("instrument", "write", "one/psu", "VOLT 5").stderr
    lease_id = bench.ada.json("book", "one", "--station", "desk-3")["lease_id"]
    bench.ada.ok("instrument", "write", "one/psu", "VOLT 5")
    assert bench.ada.ok("instrument", "query", "one/psu", "VOLT?", "--lease", lease_id) == "5\n"
    assert bench.max("instrument", "write", "one/psu", "VOLT 9", "--lease", lease_id).returncode == 6
    assert "NOT_AVAILABLE_TO_YOU" in alice("instrument", "query", "one/chamber", "MEAS:TEMP?").stderr
    assert "one/psu" in bench.ada("instrument", "query", "one/pus", "VOLT?").stderr
    assert bench.received("psu") == b"VOLT 5\nVOLT?\n"

    [_, write] = bench.ada.json("instrument", "log", "one/psu", "--limit", 2)["operations"]
    assert [write[name] for name in ("user", "station", "purpose", "lease_id")] == [
        "ada",
        "desk-3",
        "production",
        lease_id,
    ]
    assert "ada" not in bench.max.ok("instrument", "log", "one/psu")
    with closing(sqlite3.connect(bench.folder / "state" / "broker.sqlite")) as sql:
        assert sql.execute("SELECT token > 0 FROM operations WHERE commands = 'VOLT 5'").fetchall() == [(1,)]


def test_a_command_that_was_queued_before_a_hand_over_sends_no_byte_and_a_shared_read_still_works(bench, threads):
    with bench.user.hold("one") as bed:
        psu, slow = bed.instrument("psu"), bench.hold("psu", "MEAS:VOLT?")
        first = threads.submit(psu.query, "MEAS:VOLT?", timeout="1m")
        slow.reached.wait()
        queued = threads.submit(psu.write, "OUTP ON")
        work = threads.submit(bench.maintainer.book, "one", maintenance=True, need=["psu", "chamber", "dmm"])
        wait_until(lambda: bed.lease.HasField("hand_over"))
        bench.user.leases.give_way(bed)
        assert not any(state.lease_id for state in bench.user.bed("one").facts.key_states), "the pin holds it back"
        slow.let_go.set()
        assert (first.result(), isinstance(queued.exception(), (errors.FencingStale, errors.UnderMaintenance))) == (
            "5.0",
            True,
        )

        maintenance = work.result()
        for name in ("psu", "dmm", "chamber"):
            with pytest.raises(errors.FencingStale if name == "psu" else errors.UnderMaintenance):
                bed.instrument(name).write("OUTP ON")
            assert bed.instrument(name).query("meas:temp?") == "23.5"
            assert bench.maintainer.instrument(f"one/{name}", maintenance).query("*OPC?") == "1"
    assert bench.received("psu") == b"MEAS:VOLT?\nOUTP OFF\nmeas:temp?\n*OPC?\n"
    assert bench.received("dmm") == bench.received("chamber") == b"meas:temp?\n*OPC?\n"


def test_maintenance_does_not_begin_while_the_broker_is_paused_after_its_fence_check(bench, threads):
    booking = bench.user.book("one")
    (bench.folder / "pause").touch()
    sent = threads.submit(bench.user.instrument("one/psu", booking).sequence, ["OUTP ON", "VOLT 9"])
    wait_until(lambda: psutil.Process(bench.process.pid).status() == psutil.STATUS_STOPPED)
    try:
        bench.admin.leases.force_release(booking, "rewiring")
        with pytest.raises(errors.LeaseUnavailable, match="pinned by the broker"):
            bench.maintainer.book("one", maintenance=True, wait="1s")
    finally:
        bench.process.send_signal(signal.SIGCONT)
    maintenance = bench.maintainer.book("one", maintenance=True)
    bench.maintainer.instrument("one/psu", maintenance).query("*OPC?")
    assert "command 2 of 2" in sent.exception().message
    assert bench.received("psu") == b"OUTP ON\nOUTP OFF\n*OPC?\n"


@pytest.mark.parametrize("ending", ["pre-empted", "expired", "killed", "released", "killed with the broker"])
def test_a_holder_that_is_cut_short_is_followed_by_the_safe_state_before_any_other_command(bench, lab, threads, ending):
    with bench.ada.python(HOLDER) as holder:
        read_until(holder, "on")
        [lease] = bench.admin.leases.live()
        if ending == "pre-empted":
            following = threads.submit(bench.maintainer.book, "one", maintenance=True, wait="1m")
            wait_until(
                lambda: query(
                    lab.database_url, "UPDATE leases.leases SET yield_by = now() WHERE yield_by > now() RETURNING 1"
                )
            )
            wait_until(lambda: bench.admin.leases.get(lease).HasField("ending"))
            print(file=holder.stdin, flush=True)  # Maintenance waits for its process to stop.
        elif ending == "expired":
            query(lab.database_url, "UPDATE leases.leases SET expires_at = now() WHERE ended_at IS NULL")
        elif ending == "released":
            print(file=holder.stdin, flush=True)
        else:
            holder.kill()
            if ending == "killed with the broker":
                bench.kill()
                bench.start()
        client = bench.maintainer if ending == "pre-empted" else bench.user
        booking = following.result() if ending == "pre-empted" else client.book("one", wait="1m")
    client.instrument("one/psu", booking).query("*OPC?")
    with pytest.raises(errors.BedkeeperError):
        bench.user.instrument("one/psu", lease).write("OUTP ON")
    assert bench.received("psu") == b"OUTP ON\n" + b"OUTP OFF\n" * (ending != "released") + b"*OPC?\n"


@pytest.mark.parametrize("is_busy", [False, True])
def test_a_booking_whose_instrument_was_used_is_transferred_and_the_safe_state_comes_between(bench, threads, is_busy):
    booking, slow = bench.user.book("one"), bench.hold("psu", "MEAS:VOLT?")
    old, new = (lab.instrument("one/psu", booking) for lab in (bench.user, bench.maintainer))
    old.write("OUTP ON")
    if is_busy:
        running = threads.submit(old.sequence, ["MEAS:VOLT?", "VOLT 24"], timeout="1m")
        slow.reached.wait()
    assert bench.user.leases.transfer(booking, "max").holder == "max"
    if is_busy:
        with pytest.raises(errors.LeaseStateConflict, match="pinned"):
            bench.maintainer.leases.check_fence(booking)
        slow.let_go.set()
        assert "command 2 of 2" in running.exception().message
    else:
        wait_until(lambda: bench.received("psu").endswith(b"OUTP OFF\n"))
    assert new.query("OUTP?") == "OFF"
    with pytest.raises(errors.FencingStale):
        old.write("OUTP ON")
    bench.maintainer.leases.check_fence(booking)
    assert bench.received("psu") == b"OUTP ON\n" + b"MEAS:VOLT?\n" * is_busy + b"OUTP OFF\nOUTP?\n"
    assert not bench.admin.leases.audit().differing_keys


def test_a_colleague_commands_an_instrument_and_the_end_of_the_share_leaves_it_on(bench):
    bench.user.leases.share(booking := bench.user.book("one"), "max")
    own, colleagues = (lab.instrument("one/psu", "one") for lab in (bench.user, bench.maintainer))
    colleagues.write("OUTP ON")
    bench.user.leases.unshare(booking, "max")
    with pytest.raises(errors.FencingStale):
        colleagues.write("VOLT 24")
    assert own.query("OUTP?") == "ON"
    assert bench.received("psu") == b"OUTP ON\nOUTP?\n"


def test_a_lease_for_one_operation_does_not_outlast_a_crash_before_its_pin(bench):
    (bench.folder / "crash").touch()
    with bench.ada.client(retry_for="0s") as lab, pytest.raises(errors.BedkeeperError):
        lab.instrument("shared/dmm").query("MEAS:VOLT?", timeout="10m")
    bench.kill()
    assert len(list(bench.admin.leases.live())) == 1
    bench.start()
    wait_until(lambda: not list(bench.admin.leases.live()))
    assert bench.maintainer.instrument("shared/dmm").query("MEAS:TEMP?") == "23.5"


@pytest.mark.parametrize("lost", ["the lease", "only its pin"])
def test_the_safe_state_is_sent_when_a_restore_has_lost_a_holder(bench, lab, tmp_path, lost):
    if lost == "the lease":
        back_up(lab, tmp_path / "dump")
    booking = bench.user.book("one")
    if lost == "only its pin":
        back_up(lab, tmp_path / "dump")
    bench.user.instrument("one/psu", booking).write("OUTP ON")
    restore_and_reopen(lab, tmp_path / "dump")
    if lost == "only its pin":
        bench.admin.leases.force_release(booking, "she has gone home")
    psu = bench.maintainer.instrument("one/psu", bench.maintainer.book("one", wait="1m"))
    assert wait_until(lambda: psu.query("OUTP?"), ignoring=errors.Unavailable) == "OFF"
    assert bench.received("psu") == b"OUTP ON\nOUTP OFF\nOUTP?\n"


def test_a_safe_state_that_fails_freezes_the_device(bench):
    booking = bench.user.book("one")
    bench.user.instrument("one/psu", booking).query("*OPC?")
    bench.unplug("psu")
    bench.admin.leases.force_release(booking, "smoke")
    wait_until(lambda: bench.user.bed("one").status.availability == AVAILABILITY_FROZEN)
    assert "its safe state failed" in bench.ada.ok("bed", "show", "one")


def test_a_queued_command_is_not_sent_once_its_user_is_revoked(bench, lab, threads):
    dmm, slow = bench.user.instrument("shared/dmm"), bench.hold("dmm", "MEAS:VOLT?")
    with lab.user("rex", features=["beds", "instruments"]).client() as rex:
        assert rex.instrument("shared/dmm").query("MEAS:TEMP?") == "23.5"
        first = threads.submit(dmm.query, "MEAS:VOLT?", timeout="1m")
        slow.reached.wait()
        queued = threads.submit(rex.instrument("shared/dmm").write, "RANGE 10")
        bench.admin.users.revoke_all_tokens("rex")
        assert "revoked" in queued.exception(60).message
    slow.let_go.set()
    assert (first.result(), dmm.query("MEAS:TEMP?")) == ("5.0", "23.5")
    assert b"RANGE 10" not in bench.received("dmm")


def test_a_repeated_operation_runs_once_and_one_that_a_crash_interrupts_is_unknown(bench, threads):
    scope = bench.user.instrument("one/scope", bench.user.book("one"))
    assert {each.result() for each in [threads.submit(scope.query, "*OPC?", request_id="a") for _ in range(3)]} == {"1"}
    with pytest.raises(errors.RequestIdReused):
        scope.write("TRIG", request_id="a")

    slow = bench.hold("scope", "MEAS:VOLT?")
    interrupted = threads.submit(scope.query, "MEAS:VOLT?", idempotent=True, timeout="1m", request_id="b")
    slow.reached.wait()
    bench.kill()
    slow.let_go.set()
    bench.start()
    assert isinstance(interrupted.exception(), errors.CommandUnknown)
    assert (scope.query("*OPC?", request_id="a"), bench.received("scope")) == ("1", b"*OPC?\nMEAS:VOLT?\n")


@pytest.mark.parametrize("name", ["psu", "scope"], ids=["serial", "socket"])
@pytest.mark.parametrize("late", ["MEAS:VOLT?", "*idn?", "*OPC?"])
def test_a_reply_that_comes_after_its_timeout_is_never_given_to_the_next_query(bench, threads, name, late):
    instrument, slow = bench.user.instrument(f"one/{name}", bench.user.book("one")), bench.hold(name, late)
    instrument.query("MEAS:TEMP?")
    bench.devices[name].received.clear()
    with pytest.raises(errors.CommandUnknown, match="no reply"):
        instrument.query(late, timeout="1s")
    with pytest.raises(errors.DeviceUnavailable, match="not caught up"):
        instrument.query("MEAS:TEMP?", timeout="0.1s")
    following = threads.submit(instrument.query, "MEAS:TEMP?")
    slow.let_go.set()
    assert following.result() == "23.5"
    assert bench.received(name).count(b"MEAS:TEMP?") == 1


def test_a_block_reaches_its_caller_as_bytes_and_a_repeat_gets_the_same(bench, tmp_path):
    bench.devices["dmm"].values["TRACE"] = "#211ab\n4.20\n\u00e9\n"
    dmm, data = bench.user.instrument("shared/dmm"), b"ab\n4.20\n\xc3\xa9\n"
    assert [dmm.query_bytes("TRACE?", request_id="trace") for _ in range(2)] == [data, data]
    assert bench.maintainer.instrument("shared/dmm").query("MEAS:VOLT?") == "5.0"
    assert bench.ada.json("instrument", "query", "shared/dmm", "TRACE?", "--output", tmp_path / "trace")["bytes"] == 11
    assert ((tmp_path / "trace").read_bytes(), bench.received("dmm").count(b"TRACE?")) == (data, 2)


def test_a_device_that_is_behind_is_sent_its_safe_state_all_the_same_and_frozen(bench):
    booking, slow = bench.user.book("one"), bench.hold("psu", "MEAS:VOLT?")
    with pytest.raises(errors.CommandUnknown):
        bench.user.instrument("one/psu", booking).query("MEAS:VOLT?", timeout="1s")
    bench.admin.leases.force_release(booking, "smoke")
    wait_until(lambda: bench.user.bed("one").status.availability == AVAILABILITY_FROZEN)
    slow.let_go.set()
    wait_until(lambda: bench.received("psu").endswith(b"OUTP OFF\n"))


def test_only_an_idempotent_command_is_tried_again_and_a_query_sent_as_a_write_confuses_nobody(bench):
    psu = bench.user.instrument("one/psu", bench.user.book("one"))
    for command, is_idempotent in (("ONCE?", False), ("TWICE?", True)):
        with pytest.raises(errors.CommandUnknown):
            psu.query(command, idempotent=is_idempotent, timeout="1s")
    psu.write("MEAS:VOLT?")
    assert psu.query("MEAS:TEMP?") == "23.5"
    assert [bench.received("psu").count(each) for each in (b"ONCE?", b"TWICE?")] == [1, 2]


@pytest.mark.parametrize(
    "command", ["MEAS:TEMP?\nTEMP 99", "MEAS:TEMP?\r", "MEAS:TEMP?\x85", "MEAS:TEMP?;TEMP 99", "TEMP 99"]
)
def test_a_read_cannot_smuggle_in_a_write(bench, command):
    chamber = bench.user.instrument("one/chamber")
    with pytest.raises((errors.InvalidArgument, errors.FencingStale)):
        chamber.query(command)
    assert (chamber.query("MEAS:TEMP?"), bench.received("chamber")) == ("23.5", b"MEAS:TEMP?\n")


def test_a_shared_read_device_is_written_to_under_a_lease_that_names_it(bench):
    chamber = bench.user.instrument("shared/chamber", bench.user.book(need="chamber"))
    assert chamber.sequence(["TEMP 40", "TEMP?"]) == ["", "40"]
    assert bench.maintainer.instrument("one/chamber").query("MEAS:TEMP?") == "23.5"


@pytest.mark.parametrize("name", ["psu", "scope"], ids=["serial", "socket"])
def test_an_unplugged_device_says_so_holds_up_no_other_and_recovers(bench, threads, name):
    instrument = bench.user.instrument(f"one/{name}", bench.user.book("one"))
    instrument.query("*OPC?")
    bench.unplug(name)
    with pytest.raises(errors.DeviceUnavailable, match=f"Cannot use one/{name}.*Nothing was sent"):
        instrument.write("OUTP ON")
    bench.plug(name)
    assert wait_until(lambda: instrument.query("MEAS:VOLT?"), ignoring=errors.DeviceUnavailable) == "5.0"

    slow = bench.hold(name, "MEAS:VOLT?")
    hung = threads.submit(instrument.query, "MEAS:VOLT?", timeout="1m")
    slow.reached.wait()
    assert bench.user.instrument("one/dmm").query("*OPC?") == "1"
    slow.let_go.set()
    assert (hung.result(), b"OUTP ON" in bench.received(name)) == ("5.0", False)


def test_with_the_lease_service_down_nothing_that_needs_a_lease_is_sent(bench, lab):
    booking = bench.user.book("one")
    bench.user.instrument("one/psu", booking).query("*OPC?")
    with paused(psutil.Process(lab.launcher.pid)), bench.ada.client(retry_for="0s") as client:
        lab.kill("leases")
        for name in ("psu", "dmm"):
            with pytest.raises(errors.Unavailable):
                client.instrument(f"one/{name}", booking if name == "psu" else None).write("OUTP ON")
        assert client.instrument("one/chamber").query("MEAS:TEMP?") == "23.5"
    lab.await_recovery()
    assert (bench.received("psu"), bench.received("dmm")) == (b"*OPC?\n", b"")


def test_two_stations_use_two_channels_of_one_can_card_at_once_each_within_its_ids(bench, threads):
    one, two = (
        bench.user.instrument("one/card", bench.user.book("one")),
        bench.maintainer.instrument("two/card/ch1", bench.maintainer.book("two")),
    )
    answers = [
        threads.submit(card.query, frame, timeout="1m") for card, frame in ((one, "110#AA"), (two, "210#AA 218"))
    ]
    assert [each.result() for each in answers] == ["118#AA", "218#AA"]
    for frame in ("210#01", "110#01 218", "110#1"):
        with pytest.raises(errors.InvalidArgument):
            one.query(frame)
    assert sorted((bench.folder / "frames").read_text().split()) == ["110#aa", "210#aa"]


def test_a_second_broker_gets_neither_the_name_nor_a_device(bench, tmp_path):
    twin = run("bedkeeperd", "serve", "broker", env=bench.env | {"BEDKEEPER_BROKER_STATE": str(tmp_path)})
    assert "another broker on this host has it" in twin.stderr
    bench.user.instrument("one/dmm").query("*OPC?")
    resource, connections = Resource(visa=bench.resources["dmm"]), bench.devices["dmm"].connections
    with pytest.raises(OSError, match="another broker"):
        OpenResources(bench.folder, "@py").of(resource)._open(resource)
    assert bench.devices["dmm"].connections == connections


def test_a_command_that_was_refused_is_not_sent_when_its_first_try_arrives_late(bench):
    booking = bench.maintainer.book("two", need="dmm", maintenance=True)
    with lossy_proxy(bench.address) as proxy:
        proxy.hold_next("Execute")
        bench.user._connection._brokers["shared/dmm"] = LocateInstrumentResponse(broker="rack", address=proxy.address)
        with pytest.raises(errors.UnderMaintenance):
            bench.user.instrument("shared/dmm").write("TRIG")
        bench.maintainer.release(booking)
        assert proxy.deliver_held() == "UNDER_MAINTENANCE"
    assert b"TRIG" not in bench.received("dmm")


def test_a_lost_answer_stays_unknown_when_the_device_can_no_longer_be_located(bench):
    with lossy_proxy(bench.address) as proxy, bench.ada.client(retry_for="0.3s") as lab:
        proxy.hold_next("Execute")
        lab._connection._brokers["shared/gone"] = LocateInstrumentResponse(broker="rack", address=proxy.address)
        with pytest.raises(errors.OutcomeUnknown):
            lab.instrument("shared/gone").write("TRIG")


async def test_a_journal_of_the_first_format_opens_whole(tmp_path):
    with closing(sqlite3.connect(tmp_path / "journal")) as sql:
        sql.executescript(f"""
            {journal._MIGRATIONS[0]} PRAGMA user_version = 1;
            INSERT INTO operations VALUES (1, 'ada', 'r', 'd', 0, 'k', '', 'p', '', 1, 'TRIG', NULL, 'x')
        """)
    with closing(journal.Journal(tmp_path / "journal")) as opened:
        assert await opened.earlier("ada", "r") == journal.EarlierRequest("d", None, "x", None)


def test_the_log_names_the_service_that_acted_for_a_person(bench, lab):
    portal = lab.user("bench-portal", features=["beds", "instruments"])
    bench.admin.users.update("bench-portal", acts_for=["ada"])
    assert portal.ok("--as", "ada", "instrument", "query", "shared/dmm", "MEAS:TEMP?") == "23.5\n"
    assert "ada via bench-portal" in bench.ada.ok("instrument", "log", "shared/dmm", "--limit", 1)
