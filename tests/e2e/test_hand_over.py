"""Maintenance, freezing and waiting as people and scripts meet them."""

import json
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from bedkeeper import errors
from bedkeeper.contexts import read_context
from tests.support.booking import LAB
from tests.support.lab import BIN, CLEAN_ENV, read_until
from tests.support.waiting import wait_until


@pytest.fixture
def threads():
    with ThreadPoolExecutor(4) as pool:
        yield pool


def test_a_holder_yields_at_its_checkpoint_and_resumes_first(alice, bob, mia, threads):
    with alice.client() as lab, lab.hold("bed-a", addresses=2, ttl="1h") as bed:
        addresses = bed.addresses
        with bob.running("book", "bed-a", "--wait", "2m") as waiter:
            read_until(waiter, "number 1")
            with mia.running("book", "bed-a", "--maintenance", "--note", "new cable") as maintainer:
                read_until(maintainer, "This interrupts alice, whose lease is forced out at")
                wait_until(lambda: bed.lease.HasField("hand_over"), "the news, long before a heartbeat")
                assert "asked to yield to mia" in bob.ok("bed", "show", "bed-a")
                paused = threads.submit(bed.checkpoint)
                assert "Booked bed-a for maintenance until" in maintainer.communicate()[0]

            refused = bob("book", "bed-a", "--wait", "1h")
            assert (refused.returncode, "under maintenance by mia (new cable)" in refused.stderr) == (3, True)
            assert [row["user"] for row in bob.json("bed", "show", "bed-a")["waiters"]] == ["alice", "bob"]
            assert not paused.done()

            mia.ok("release", "bed-a")
            paused.result()
            bed.fence()
            assert (bed.addresses, waiter.poll()) == (addresses, None)
            lab.release(bed)
            assert waiter.wait() == 0


def test_a_checkpoint_waits_for_the_turns_of_other_threads(alice, mia, threads):
    in_turn, may_finish, order = threading.Event(), threading.Event(), []

    def use(name):
        with bed.device("LB0" if name == "second" else "lb0"):
            in_turn.set()
            may_finish.wait()
            bed.checkpoint()  # Inside a turn it must not yield.
            bed.fence()
            order.append(name)

    with alice.client() as lab, mia.client() as maintainer, lab.hold("bed-a", preempt=False) as bed:
        first = threads.submit(use, "first")
        in_turn.wait()
        work = threads.submit(maintainer.book, "bed-a", maintenance=True)
        wait_until(lambda: bed.lease.HasField("hand_over"))
        paused = threads.submit(bed.checkpoint)
        wait_until(lambda: bed._device_locks._pausing)
        second = threads.submit(use, "second")
        may_finish.set()
        work.result()
        order.append("maintenance")
        maintainer.release("bed-a")
        for each in (first, paused, second):
            each.result()
    assert order == ["first", "maintenance", "second"]


def test_a_checkpoint_gives_up_when_maintenance_outlasts_its_patience(alice, mia, threads):
    with alice.client() as lab, mia.client() as maintainer, lab.hold("bed-a") as bed:
        threads.submit(maintainer.book, "bed-a", maintenance=True)
        wait_until(lambda: bed.lease.HasField("hand_over"))
        with pytest.raises(errors.UnderMaintenance, match="given up"):
            bed.checkpoint(wait="1s")
        assert list(lab.leases.live(mine=True)) == []


def test_a_holder_does_not_resume_on_a_bed_that_maintenance_gave_another_build(lab, alice, mia, threads):
    with alice.client() as client, mia.client() as maintainer, lab.admin.client() as admin:
        bed = client.hold(build="Edge_10_6_0")
        work = threads.submit(maintainer.book, "bed-c", maintenance=True)
        wait_until(lambda: bed.lease.HasField("hand_over"))
        paused = threads.submit(bed.checkpoint)
        work.result()
        original = admin.documents.get("beds").content
        try:
            admin.documents.put("beds", LAB.replace(b"Edge_10_6_0", b"Edge_11"))
            maintainer.release("bed-c")
            with pytest.raises(errors.ManifestChanged):
                paused.result()
        finally:
            admin.documents.put("beds", original)
        assert list(client.leases.live()) == []


@pytest.fixture
def maintain(lab, mia):
    """Takes bed-c when its holder yields, publishes an edit and releases it."""
    with mia.client() as maintainer, lab.admin.client() as admin:
        original = admin.documents.get("beds").content

        def maintain(old, new):
            maintainer.book("bed-c", maintenance=True)
            assert old in original
            admin.documents.put("beds", original.replace(old, new))
            maintainer.release("bed-c")

        yield maintain
        lab.release_everything()
        admin.documents.put("beds", original)


CHECKPOINTS = (
    "echo ready; "
    f"until {BIN}/bedkeeper lease list --mine | grep -q 'asked to yield'; do :; done; "
    f"{BIN}/bedkeeper lease checkpoint $BEDKEEPER_LEASE; "
)


def test_exec_fails_if_maintenance_gave_its_bed_another_build_whatever_the_script_does(alice, maintain):
    with alice.running("exec", "--build", "Edge_10_6_0", "--", "sh", "-c", f"{CHECKPOINTS} true") as running:
        read_until(running, "ready")
        maintain(b"Edge_10_6_0", b"Edge_11")
        said = running.communicate()[0]
    assert (running.returncode, "MANIFEST_CHANGED" in said, "yours again" in said) == (1, True, False)
    assert alice.json("lease", "list")["leases"] == []


def test_after_a_checkpoint_the_context_file_tells_of_the_bed_as_it_now_is(alice, maintain):
    with alice.running("exec", "bed-c", "--", "sh", "-c", f'{CHECKPOINTS} cat "$BEDKEEPER_CONTEXT"') as running:
        read_until(running, "ready")
        maintain(b"Edge_10_6_0", b"Edge_11")
        said = running.communicate()[0]
    assert (running.returncode, "Edge_11" in said) == (0, True)


@pytest.mark.parametrize("kind", ["book", "hold"])
def test_a_lease_that_was_yielded_from_elsewhere_is_rechecked_once_it_has_resumed(alice, maintain, threads, kind):
    with alice.client() as client:
        bed = getattr(client, kind)(build="Edge_10_6_0")
        work = threads.submit(maintain, b"Edge_10_6_0", b"Edge_11")
        wait_until(lambda: client.leases.get(bed).HasField("hand_over"))
        client.leases.give_way(bed)
        work.result()
        with pytest.raises(errors.ManifestChanged):
            client.leases.checkpoint(bed)
        if kind == "hold":
            wait_until(lambda: bed.has_yielded)
            with pytest.raises(errors.ManifestChanged):
                bed.fence()
            with pytest.raises(errors.ManifestChanged), bed:
                pass


def test_a_person_yields_a_booking_and_gets_it_back(alice, mia):
    alice.ok("book", "bed-a")
    assert "still yours" in alice.ok("lease", "yield", "bed-a")
    with mia.running("book", "bed-a", "--maintenance") as maintainer:
        read_until(maintainer, "keeps the bed until it yields or ends")
        assert "Next: `bedkeeper lease yield bed-a`" in alice.ok("bed", "show", "bed-a")
        assert "maintenance" in alice.ok("lease", "queue")
        assert "Do not touch it" in alice.ok("lease", "yield", "bed-a")
        assert maintainer.wait() == 0
    mia.ok("release", "bed-a")
    assert [lease["state"] for lease in alice.json("lease", "list")["leases"]] == ["active"]


def test_leaving_the_block_raises_if_the_lease_was_forced_out(lab, alice):
    with alice.client() as client, lab.admin.client() as admin:
        bed = client.hold("bed-a")
        admin.leases.force_release(bed, "smoke")
        with pytest.raises(errors.FencingStale, match=r"forced out by admin \(smoke\)"), bed:
            pass


def test_a_frozen_bed_is_ranked_last_and_says_why_and_what_to_do(lab, alice, bob):
    bob.ok("book", "bed-b")
    assert alice("bed", "freeze", "bed-a", "--reason", "x").returncode == 1
    lab.admin.ok("bed", "freeze", "bed-a", "--reason", "burnt fuse")

    rows = alice.json("search", "--build", "Edge_10_6_2")["beds"]
    assert (rows[-1]["bed"], rows[-1]["availability"]) == ("bed-a", "frozen")
    assert "burnt fuse" in rows[-1]["reason"]
    shown = alice.ok("bed", "show", "bed-a")
    assert "burnt fuse" in shown
    assert "Next: ask an admin to check the bed, then `bedkeeper bed thaw bed-a --reason TEXT`" in shown
    assert "burnt fuse" in alice("book", "bed-a").stderr
    taken = lab.admin("book", "bed-a", "--maintenance", "--override", "--reason", "to mend it")
    assert "may still be running" in taken.stderr
    lab.admin.ok("release", "bed-a")

    assert lab.admin.ok("bed", "thaw", "bed-a", "--reason", "new fuse") == "Thawed bed-a. It is free.\n"


def test_waiting_for_any_bed_that_matches_with_addresses(alice, bob):
    for name in ("bed-a", "bed-b"):
        alice.ok("book", name)
    timed_out = json.loads(bob("book", "--build", "Edge_10_6_2", "--wait", "1s", "--json").stdout)["error"]
    assert (timed_out["reason"], timed_out["metadata"]["holder"]) == ("LEASE_UNAVAILABLE", "alice")
    assert "NO_MATCHING_BED" in bob("book", "--need", "toaster", "--wait", "1h").stderr

    with bob.running("book", "--build", "Edge_10_6_2", "--addresses", 2, "--wait", "1h") as waiter:
        read_until(waiter, "bed-a is held by alice")
        assert alice.json("book", "bed-c")["bed"] == "bed-c"
        alice.ok("release", "bed-b")
        assert "198.51.100.2/24, 198.51.100.3/24" in waiter.communicate()[0]


def test_book_prints_exports_that_a_shell_can_evaluate(alice, tmp_path):
    script = f'eval $({BIN}/bedkeeper book bed-a --addresses 2 --shell); echo "$BEDKEEPER_BED: $BEDKEEPER_ADDRESSES"'
    env = CLEAN_ENV | alice.env | {"TMPDIR": str(tmp_path)}
    assert subprocess.check_output(["sh", "-c", script], env=env, text=True) == "bed-a: 192.0.2.13 192.0.2.14\n"
    [context] = tmp_path.iterdir()
    with alice.client() as lab:
        assert read_context(context).granted == lab.run("bed-a").run.result.booking
