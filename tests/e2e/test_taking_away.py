"""However a lease is taken from its process, the old holder stops before the next one starts, and has no success."""

import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from uuid import uuid4

import psutil
import pytest

from bedkeeper import errors
from tests.support.booking import LAB
from tests.support.lab import is_gone, read_until
from tests.support.postgres import query
from tests.support.waiting import wait_until

# At SIGTERM it begins a clean-up that never ends. It would exit with 0 if it were left alone.
CLEANS_UP = "trap 'echo cleaning' TERM; echo $$ ready; while :; do sleep 600 & wait; done"
COMMAND = f"{sys.executable} -m bedkeeper"
# Leaves the tables of a standby that never heard of a lease, which is the first one on its keys.
FORGET = """
    WITH keys AS (DELETE FROM leases.keys WHERE lease_id::text = $1 RETURNING key),
        indexed AS (DELETE FROM leases.event_keys WHERE key IN (SELECT key FROM keys)),
        events AS (DELETE FROM leases.events WHERE lease_id::text = $1)
    DELETE FROM leases.leases WHERE lease_id::text = $1
"""


@contextmanager
def executing(shell, script=CLEANS_UP, *options):
    """With a TTL so long that only a word from `exec`, or its death, can free the bed."""
    with shell.running("exec", "bed-a", "--ttl", "1h", *options, "--", "sh", "-c", script) as running:
        yield running, psutil.Process(int(read_until(running, "ready").split()[-2]))


@pytest.fixture
def threads():
    with ThreadPoolExecutor(1) as pool:
        yield pool


def await_hand_over(shell):
    with shell.client() as lab:
        wait_until(lambda: lab.leases.get("bed-a").HasField("hand_over"))


@pytest.mark.parametrize("how", ["pre-emption", "lease yield", "lease checkpoint", "release"])
def test_maintenance_starts_only_when_the_command_has_stopped(lab, alice, mia, threads, how):
    with executing(alice) as (running, command), mia.client() as maintainer:
        started = threads.submit(lambda: maintainer.book("bed-a", maintenance=True) and is_gone(command))
        await_hand_over(alice)
        if how == "pre-emption":
            query(lab.database_url, "UPDATE leases.leases SET yield_by = now() WHERE yield_by IS NOT NULL")
        else:
            alice(*how.split(), "bed-a")
        assert started.result()
        assert ("cleaning" in running.communicate()[0], running.returncode) == (True, 6)


def test_a_forced_release_says_what_still_holds_the_bed_and_a_dead_process_is_not_waited_for(lab, alice, bob):
    with executing(alice) as (running, command):
        running.send_signal(signal.SIGSTOP)
        answer = lab.admin.ok("lease", "release", "bed-a", "--force", "--reason", "smoke")
        for said in (answer, bob.ok("bed", "show", "bed-a")):
            assert "Pinned until the process of alice has stopped" in said
            assert "Next: queue with `bedkeeper book bed-a --wait 1h`. If that process is gone for good" in said
        assert "until the process of alice has stopped" in bob("book", "bed-a").stderr
        assert "the process of alice may still be running" in bob.json("bed", "show", "bed-a")["status"]["reason"]
        running.kill()
        alice.ok("book", "bed-a", "--wait", "1m")
        assert is_gone(command)


def test_releasing_the_lease_of_a_dead_process_frees_the_bed_at_once(alice, bob):
    with alice.python(
        "from bedkeeper import Client; Client().hold('bed-a', ttl='1h'); print('held'); input()"
    ) as holder:
        read_until(holder, "held")
    assert alice.json("release", "bed-a")["still"] == []
    bob.ok("book", "bed-a")


def test_a_command_is_killed_before_a_short_lease_can_expire(alice, bob):
    with executing(alice, CLEANS_UP, "--ttl", "6s") as (running, command), bob.client() as lab:
        running.send_signal(signal.SIGSTOP)
        lab.book("bed-a", wait="1m")
        assert is_gone(command)


def test_if_the_guardian_is_killed_the_bed_is_released_only_after_all_that_the_command_started(alice, bob):
    with executing(alice, "setsid sleep 600 & echo $! ready; wait") as (running, daemon), bob.client() as lab:
        psutil.Process(running.pid).children()[0].kill()
        lab.book("bed-a", wait="1m")
        assert (is_gone(daemon), running.wait()) == (True, 5)


def test_a_script_that_goes_on_after_its_checkpoint_gave_up_is_stopped(alice, mia):
    script = f"echo $$ ready; read line; {COMMAND} lease checkpoint $BEDKEEPER_LEASE --wait 1s; sleep 600"
    with executing(alice, script) as (running, _), mia.running("book", "bed-a", "--maintenance"):
        await_hand_over(alice)
        running.communicate("\n", timeout=60)
        assert running.returncode == 6


def test_a_command_that_ends_while_its_bed_is_yielded_is_no_success(alice, mia):
    script = f"echo $$ ready; read line; {COMMAND} lease checkpoint $BEDKEEPER_LEASE & read line; kill -9 $!"
    with executing(alice, script) as (running, _), mia.running("book", "bed-a", "--maintenance"):
        await_hand_over(alice)
        print(file=running.stdin, flush=True)
        read_until(running, "yielded to maintenance")
        assert ("proves nothing" in running.communicate("\n")[0], running.returncode) == (True, 6)


def test_a_freeze_stops_the_command(lab, alice):
    with executing(alice, "trap 'exit 0' TERM; echo $$ ready; sleep 600 & wait") as (running, _):
        lab.admin.ok("bed", "freeze", "bed-a", "--reason", "smoke")
        assert "KEY_FROZEN: bed-a was frozen by admin" in running.communicate(timeout=60)[0]
    assert (running.returncode, alice.json("lease", "list")["leases"]) == (6, [])


def test_a_hold_is_told_of_each_freeze_even_one_that_has_been_lifted(lab, alice):
    with alice.client() as client, lab.admin.client() as admin:
        bed = client.hold("bed-a")
        admin.freeze("bed-a", "smoke")
        wait_until(lambda: bed.frozen)
        for _ in range(2):
            with pytest.raises(errors.KeyFrozen, match="smoke"):
                bed.checkpoint()
        admin.thaw("bed-a", "aired")
        bed.checkpoint()

        admin.freeze("bed-a", "sparks")
        admin.thaw("bed-a", "fused")
        with pytest.raises(errors.KeyFrozen, match="sparks"), bed:
            pass


@pytest.mark.parametrize("maintenance", [False, True])
def test_a_hold_that_is_forced_out_keeps_the_next_holder_out_until_its_block_ends(lab, mia, bob, maintenance):
    with mia.client() as client, lab.admin.client() as admin, bob.client() as other:
        bed = client.hold("bed-a", ttl="1h", maintenance=maintenance)
        admin.leases.force_release(bed, "smoke")
        wait_until(lambda: bed.lost)
        with pytest.raises(errors.LeaseUnavailable, match="process of mia"):
            other.book("bed-a")
        with pytest.raises(errors.FencingStale), bed:
            pass
        assert other.book("bed-a").bed == "bed-a"


def test_a_program_that_yields_or_releases_its_own_hold_by_name_is_not_waited_for(alice, mia, threads):
    with alice.client() as lab, mia.client() as maintainer:
        bed = lab.hold("bed-a", ttl="1h")
        work = threads.submit(maintainer.book, "bed-a", maintenance=True)
        await_hand_over(alice)
        lab.leases.give_way("bed-a")
        maintainer.release(work.result())
        bed.checkpoint()
        lab.release("bed-a")
        assert maintainer.book("bed-a").bed == "bed-a"


def test_a_hold_that_the_lab_no_longer_knows_ends_without_waiting_for_a_heartbeat(lab, alice):
    told = threading.Event()
    with alice.client() as client:
        beating = client.leases.hold("forgotten-1", ttl="1h", on_lost=lambda _: told.set())
        query(lab.database_url, FORGET, beating.lease.lease_id)
        lab.kill("leases")
        assert told.wait(60)
        with pytest.raises(errors.LeaseExpired, match="NOT_FOUND"), beating:
            pass


def test_a_command_is_stopped_at_the_first_heartbeat_that_finds_its_lease_unknown(lab, alice):
    with executing(alice, CLEANS_UP, "--ttl", "15s") as (running, _):
        query(lab.database_url, "UPDATE leases.keys SET lease_id = NULL WHERE lease_id IS NOT NULL")
        query(lab.database_url, "DELETE FROM leases.leases WHERE ended_at IS NULL")
        assert ("The lab answered NOT_FOUND" in running.communicate(timeout=60)[0], running.returncode) == (True, 6)
    lab.admin.ok("lease", "audit", "--rebuild")


def test_a_lock_that_is_granted_as_its_caller_is_interrupted_is_given_back(alice, monkeypatch):
    with alice.client() as lab:
        call = lab._connection.call

        def interrupted(request, answer):
            call(request, answer)
            raise KeyboardInterrupt

        monkeypatch.setattr(lab._connection, "call", interrupted)
        with pytest.raises(KeyboardInterrupt):
            lab.leases.lock("licence")
        monkeypatch.undo()
        assert not list(lab.leases.live())


@pytest.mark.parametrize("call", ["fence", "release"])
def test_any_call_that_finds_the_lease_unknown_reports_it_as_lost(lab, alice, call):
    with alice.client() as client:
        held = client.leases.hold(f"forgotten-{call}", ttl="1h")
        query(lab.database_url, FORGET, held.lease.lease_id)
        with pytest.raises(errors.LeaseExpired, match="NOT_FOUND"):
            getattr(held, call)()
        assert held.lost


def test_a_hold_ends_at_the_first_heartbeat_after_its_token_is_revoked(lab):
    with lab.user("leaver").client() as client, lab.admin.client() as admin:
        held = client.leases.hold("of-a-leaver", ttl="1h")
        admin.users.revoke_all_tokens("leaver")
        assert "UNAUTHENTICATED" in wait_until(lambda: held._heartbeats.wake() or held.lost).message
        admin.leases.force_release(held, "they have left")
        admin.leases.thaw(held.lease.keys, "they have left", force=True)


def test_a_bed_that_is_named_like_an_id_is_found_by_its_name(lab, alice):
    name = uuid4().hex
    with lab.admin.client() as admin:
        original = admin.documents.get("beds").content
        admin.documents.put("beds", LAB.replace(b"bed-c", name.encode()))
        try:
            booked = alice.json("book", name)
            assert alice.json("run", "show", name)["run_id"] == booked["run_id"]
            for command in (["lease", "show"], ["extend"], ["lease", "yield"], ["release"]):
                assert alice.json(*command, name)["lease_id"] == booked["lease_id"]
            assert "NOT_FOUND" in alice("release", name).stderr
            alice.ok("book", name)
            with alice.client() as own:
                assert own.leases.transfer(name, "bob").holder == "bob"
            assert admin.leases.force_release(name, "smoke").label == name
        finally:
            lab.release_everything()
            admin.documents.put("beds", original)
