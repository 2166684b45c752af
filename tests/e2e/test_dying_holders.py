"""Real processes hold, wait, pause and die. A long TTL shows that a take-over came from a reclaim and not from time."""

import os
import random
import signal
import subprocess
import sys
from contextlib import ExitStack
from itertools import pairwise

import pytest

from bedkeeper import errors
from bedkeeper.api.leases.v1.lease_pb2 import END_CAUSE_EXPIRED, END_CAUSE_RECLAIMED, Process
from bedkeeper.holding.dead_processes import identity_of, is_gone
from tests.support.lab import ended, read_until
from tests.support.postgres import query
from tests.support.waiting import wait_until

HOLDER = """
import sys
from bedkeeper import Client
with Client() as lab, lab.hold("bed-a", ttl=sys.argv[1], on_lost=lambda error: print("on_lost")) as bed:
    print("holding", bed.lease_id)
    input()
    bed.fence()
    print("touched")
"""
WORKER = """
import os, sys
from bedkeeper import Client
with Client(endpoints={"leases": sys.argv[1]}) as lab:
    device = os.open(sys.argv[2], os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    print("ready")
    input()
    for _ in range(50):
        with lab.leases.hold("device", wait="2m", ttl="1h") as held:
            os.write(device, f"in {held.lease.lease_id} {os.getpid()}\\n".encode())
            held.fence()
            os.write(device, f"out {held.lease.lease_id} {os.getpid()}\\n".encode())
"""


def overlaps(lines, killed):
    """The uses of the device that another one began or ended in the middle of."""
    return [
        line for line, after in pairwise(lines) if line[0] == "in" and after != ["out", *line[1:]] and line[2] != killed
    ] + [line for before, line in pairwise(lines) if line[0] == "out" and before != ["in", *line[1:]]]


def test_the_check_for_overlaps_rejects_a_bad_history():
    assert overlaps([line.split() for line in ("in a 1", "in b 2", "out b 2", "out a 1")], killed="1")


def test_four_workers_take_their_turns_across_two_replicas_although_a_fifth_is_killed(lab, alice, tmp_path):
    device = tmp_path / "device"
    with ExitStack() as stack:
        replicas = [lab.address_of("leases"), stack.enter_context(lab.replica("leases"))[0]]
        workers = [stack.enter_context(alice.python(WORKER, replicas[n % 2], device)) for n in range(5)]
        for worker in workers:
            read_until(worker, "ready")
        for worker in workers:
            print(file=worker.stdin, flush=True)
        victim, moment = workers.pop(random.randrange(5)), random.randrange(1, 200)
        wait_until(lambda: device.read_text().count("\n") >= moment, interval=0.005)
        victim.kill()
        for worker in workers:
            assert worker.wait() == 0, worker.stdout.read()

    lines = [line.split() for line in device.read_text().splitlines()]
    assert overlaps(lines, killed=str(victim.pid)) == []
    assert [sum(line[2] == str(worker.pid) for line in lines) for worker in workers] == [100] * 4
    grants = """
        SELECT e.lease_id::text, k.token FROM leases.events e JOIN leases.event_keys k USING (sequence)
        WHERE e.kind = 'EVENT_KIND_GRANTED' AND k.key = 'lock/device'
    """
    token_of = dict(query(lab.database_url, grants))
    tokens = [token_of[line[1]] for line in lines if line[0] == "in"]
    assert tokens == sorted(set(tokens))


@pytest.mark.parametrize(
    ("waiting_user", "ttl", "cause"), [("alice", "1h", END_CAUSE_RECLAIMED), ("bob", "4s", END_CAUSE_EXPIRED)]
)
def test_a_waiter_takes_over_from_a_killed_holder(lab, alice, waiting_user, ttl, cause):
    with alice.python(HOLDER, ttl) as holder, alice.client() as client:
        lease_id = read_until(holder, "holding").split()[-1]
        with getattr(lab, waiting_user).running("book", "bed-a", "--wait", "2m") as waiter:
            read_until(waiter, "number 1 in line: bed-a is held by alice, who renews it by heartbeat")
            holder.kill()
            assert waiter.wait() == 0
        assert client.leases.get(lease_id).ending.cause == cause


def test_a_request_that_does_not_wait_reclaims_too_but_never_from_a_live_process(alice):
    with alice.python(HOLDER, "1h") as holder, alice.client() as client:
        read_until(holder, "holding")
        holder.send_signal(signal.SIGSTOP)
        with pytest.raises(errors.LeaseUnavailable):
            client.book("bed-a", wait="2s")
        holder.kill()
        holder.wait()
        assert client.book("bed-a").bed == "bed-a"


def test_a_process_counts_as_gone_only_where_that_can_be_proved():
    me = identity_of(os.getpid())

    def changed(process, **fields):
        copy = Process(**fields)
        return Process(**{field.name: value for each in (process, copy) for field, value in each.ListFields()})

    with ended(subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE)) as child:
        other = identity_of(child.pid)
        assert not is_gone(other, me)
        earlier_owner_of_its_id = changed(other, start_time=other.start_time - 1)
        assert is_gone(earlier_owner_of_its_id, me)
        child.kill()
        wait_until(lambda: is_gone(other, me), "a zombie to count as gone")
    assert is_gone(other, me)
    for elsewhere in ("host", "boot_id", "pid_namespace"):
        assert not is_gone(changed(other, **{elsewhere: "other"}), me)


def test_a_process_that_reuses_a_dead_holders_id_keeps_its_own_lease(lab, alice):
    with alice.client() as client, client.hold("bed-a") as live:
        dead = client.hold("bed-c")
        earlier = "UPDATE leases.leases SET process = process || '{\"start_time\": 1}' WHERE lease_id = $1::text::uuid"
        query(lab.database_url, earlier, dead.lease_id)
        assert alice("book", "bed-a").returncode == 3
        live.fence()
        with pytest.raises(errors.LeaseExpired, match="reclaimed"):
            dead.release()


def test_a_holder_that_was_paused_past_its_ttl_is_told_once_and_touches_nothing(alice, bob):
    with alice.python(HOLDER, "2s") as holder, alice.client() as client:
        lease_id = read_until(holder, "holding").split()[-1]
        holder.send_signal(signal.SIGSTOP)
        bob.ok("book", "bed-a", "--wait", "1m")
        with pytest.raises(errors.FencingStale):
            client.leases.check_fence(lease_id)
        holder.send_signal(signal.SIGCONT)
        output = holder.communicate("\n")[0]
    assert (holder.returncode, output.count("on_lost\n"), "touched\n" in output) == (1, 1, False)
    assert "LeaseExpired" in output


@pytest.mark.parametrize("death", [signal.SIGKILL, signal.SIGINT, signal.SIGTERM])
def test_a_waiter_that_dies_is_never_given_the_bed_for_good(alice, bob, death):
    alice.ok("book", "bed-a")
    with bob.running("book", "bed-a", "--wait", "1h") as first:
        read_until(first, "number 1")
        with alice.running("book", "bed-a", "--wait", "1h") as second:
            read_until(second, "number 2")
            first.send_signal(death)
            assert first.wait() == (-death if death == signal.SIGKILL else 128 + death)
            alice.ok("release", "bed-a")
            assert second.wait() == 0


def test_the_waiters_of_a_replica_that_is_gone_for_good_are_passed_over(lab, alice, bob):
    waits = """
import sys
from bedkeeper import Client
lab = Client(endpoints={"leases": sys.argv[1]})
lab.leases.lock("a", "b", wait="1h", on_wait=lambda place: print("queued"))
"""
    with lab.replica("leases") as (address, replica), alice.client() as client:
        client.leases.lock("a")
        with bob.python(waits, address) as waiter:
            read_until(waiter, "queued")
            replica.kill()
            assert client.leases.lock("b", wait="1m").HasField("queued_at")
