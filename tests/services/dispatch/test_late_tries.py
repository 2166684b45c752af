"""A try that was lost on its way must not do, when it arrives, what its retry was refused."""

from contextlib import contextmanager

import pytest

from bedkeeper import Client, errors
from tests.support.gateway import PASSING, WAITING, zipped
from tests.support.proxy import lossy_proxy


@contextmanager
def first_try_held(shell, rpc):
    """Gives a client, and the proxy that holds its next call of that RPC."""
    with lossy_proxy(shell.env["BEDKEEPER_ADDRESS"]) as proxy:
        proxy.hold_next(rpc)
        with Client(proxy.address, shell.env["BEDKEEPER_TOKEN"]) as client:
            yield client, proxy


@pytest.mark.parametrize(
    ("rpc", "ask"),
    [
        ("AcquireLease", lambda lab: lab.leases.lock("licence")),
        ("StartRun", lambda lab: lab.book("rig")),
        ("StartRun", lambda lab: lab.jobs.submit(zipped(PASSING), "rig")),
    ],
    ids=["lock", "booking", "job"],
)
def test_a_refused_request_is_not_granted_later(rig, rpc, ask):
    in_the_way = rig.admin.book("rig"), rig.admin.leases.lock("licence")
    with first_try_held(rig.lab.alice, rpc) as (alice, proxy):
        with pytest.raises(errors.LeaseUnavailable):
            ask(alice)
        for lease in in_the_way:
            rig.admin.release(lease)
        assert proxy.deliver_held() == "LEASE_UNAVAILABLE"
    assert list(rig.admin.leases.live()) == []
    assert all(run.run_id for run in rig.alice.runs())


def test_a_job_that_was_refused_under_a_booking_does_not_run_later(rig):
    booking = rig.alice.book("rig")
    first = rig.submit(WAITING, run=booking)
    rig.gateway.waiting_task()
    with first_try_held(rig.lab.alice, "StartRun") as (alice, proxy):
        with pytest.raises(errors.JobConflict):
            alice.jobs.submit(zipped(PASSING), run=booking)
        rig.gateway.let_go()
        rig.ended(first)
        assert proxy.deliver_held() == "JOB_CONFLICT"
    assert rig.counts == (1, 1)


def test_a_refused_change_of_a_user_is_not_made_later(rig):
    with first_try_held(rig.lab.admin, "UpdateUser") as (admin, proxy):
        with pytest.raises(errors.NotFound):
            admin.users.update("newcomer", admin=True)
        admin.users.add("newcomer")
        assert proxy.deliver_held() == "NOT_FOUND"


def test_a_refusal_with_no_lost_answer_leaves_the_request_id_free(rig):
    booking = rig.admin.book("rig")
    with pytest.raises(errors.LeaseUnavailable):
        rig.alice.book("rig", request_id="again")
    rig.admin.release(booking)
    assert rig.alice.book("rig", request_id="again").bed == "rig"


def test_a_cancel_that_overtakes_its_request_stops_it(rig):
    rig.alice.cancel("overtaken")
    with pytest.raises(errors.RequestIdReused, match="was cancelled"):
        rig.submit(request_id="overtaken")
    assert list(rig.admin.leases.live()) == []
