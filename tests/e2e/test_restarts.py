"""Holders, the queue and watches outlast a crash of any service, and of PostgreSQL."""

import json
from contextlib import ExitStack

import psutil
import pytest

from bedkeeper import errors
from bedkeeper_launcher.tokens import database_of
from tests.support.lab import is_gone, read_until
from tests.support.postgres import query
from tests.support.waiting import wait_until


@pytest.fixture
def own_lab(shared_private_lab):
    shared_private_lab.await_recovery()
    yield shared_private_lab
    shared_private_lab.release_everything()


def streams_in_line(lab):
    with database_of(lab.state, None) as url:
        return {row[0] for row in query(url, "SELECT stream FROM leases.waiters WHERE in_line AND absent_at IS NULL")}


def crash_postgres(lab):
    [pid_file] = lab.state.rglob("postmaster.pid")
    server = psutil.Process(int(pid_file.read_text().split()[0]))
    assert server in lab.processes()
    server.kill()
    wait_until(lambda: is_gone(server))


@pytest.mark.parametrize("victim", ["leases", "orchestrator", "postgres"])
def test_holders_places_and_deadlines_survive(own_lab, victim):
    lab, admin = own_lab, own_lab.admin
    with ExitStack() as stack:
        stack.callback(lab.release_everything)
        client = stack.enter_context(admin.client(retry_for="1m"))
        watch = stack.enter_context(admin.running("lease", "watch", "bed-a", "--json"))
        read_until(watch, "Watching")
        held, booked = client.hold("bed-a", ttl="2m"), client.book("bed-c")
        waiters = []
        for place in (1, 2, 3):
            waiters.append(stack.enter_context(admin.running("book", "bed-a", "--wait", "1h", "--note", place)))
            read_until(waiters[-1], f"number {place}")
        before, broken_streams = list(client.leases.queue()), streams_in_line(lab)

        crash_postgres(lab) if victim == "postgres" else lab.kill(victim)
        lab.await_recovery()

        def order(queue):
            return [(waiter.note, waiter.queued_at, waiter.deadline) for waiter in queue]

        # A stream that only the database's crash passed by has no need to come back.
        gone = set() if victim == "postgres" else broken_streams
        wait_until(lambda: len(streams_in_line(lab) - gone) == 3, "the waiters to come back")
        assert order(client.leases.queue()) == order(before)
        assert client.leases.get(booked) == booked.lease
        held.fence()
        held.release()
        for waiter in waiters:
            assert waiter.wait() == 0, waiter.stdout.read()
            client.release("bed-a")

        events = list(client.leases.history(key_prefix="bed/bed-a/", within="1h"))
        since = [each.sequence for each in events if each.at.ToDatetime() >= held.lease.granted_at.ToDatetime()]
        assert [json.loads(watch.stdout.readline())["sequence"] for _ in since] == since[::-1]


def test_heartbeats_go_on_after_a_restart_of_the_lease_service(own_lab):
    with own_lab.admin.client() as client, client.hold("bed-a", ttl="24s") as bed:
        own_lab.kill("leases")
        expiry = bed.expires_at
        wait_until(lambda: bed.expires_at > expiry or bed.lost, "a heartbeat")
        bed.fence()


def test_a_holder_that_cannot_reach_the_lab_gives_up_before_its_ttl_ends(own_lab):
    service, losses = own_lab.service("leases"), []
    with own_lab.admin.client() as client:
        bed = client.hold("bed-a", ttl="3s", on_lost=losses.append)
        service.suspend()
        try:
            wait_until(lambda: losses)
        finally:
            service.resume()
        for call in (bed.checkpoint, bed.fence, bed.release):
            with pytest.raises(errors.LeaseExpired, match="not renewed in time"):
                call()
    assert len(losses) == 1
