"""A job goes by the rights that its owner has now, and not by those that they had when they submitted it."""

from itertools import count

import pytest

from bedkeeper import errors
from bedkeeper.api.dispatch.v1 import job_pb2 as api
from bedkeeper.api.dispatch.v1.record_pb2 import Record
from bedkeeper.api.identity.v1 import identity_service_pb2 as identity
from bedkeeper_dispatch.rules.rights import missing_right
from tests.support.gateway import PASSING, zipped
from tests.support.jobs import dropped, outcome
from tests.support.waiting import wait_until

BEDS, JOBS, UPGRADES = identity.FEATURE_BEDS, identity.FEATURE_JOBS, identity.FEATURE_UPGRADES
_numbers = count()


@pytest.fixture
def owner(rig):
    with rig.lab.user(name := f"owner{next(_numbers)}", features=["beds", "jobs", "upgrades"]).client() as client:
        client.name = name
        yield client


def unsent(rig, start):
    rig.faults["lease_acquire"] = dropped
    job = rig.ended(start())
    assert outcome(job) == "not_sent"
    rig.reset()
    return job


@pytest.mark.parametrize(
    ("kind", "then", "features", "missing"),
    [
        (api.JOB_KIND_RUN, None, [BEDS, JOBS], ""),
        (api.JOB_KIND_RUN, None, [JOBS], "the beds feature"),
        (api.JOB_KIND_OBSERVE, None, [BEDS, UPGRADES], "the jobs feature"),
        (api.JOB_KIND_UPGRADE, None, [BEDS, UPGRADES], ""),
        (api.JOB_KIND_UPGRADE, None, [BEDS, JOBS], "the upgrades feature"),
        (api.JOB_KIND_UPGRADE, api.Order(), [BEDS, UPGRADES], "the jobs feature"),
        (api.JOB_KIND_CONFORMANCE, None, [BEDS, JOBS, UPGRADES], "no longer an admin"),
    ],
)
def test_each_kind_of_job_needs_its_own_rights(kind, then, features, missing):
    record = Record(job={"owner": "ann", "order": {"kind": kind}}, then=then)
    words = missing_right(record, identity.User(name="ann", features=features))
    assert missing in words if missing else not words
    assert not missing_right(record, identity.User(name="ann", role=identity.ROLE_ADMIN))


@pytest.mark.parametrize("what", ["upgrade", "job that allows one"])
def test_a_retry_needs_the_rights_that_a_submit_would(rig, owner, what):
    if what == "upgrade":
        job = unsent(rig, lambda: owner.jobs.upgrade("rig", build="R3"))
    else:
        job = unsent(rig, lambda: owner.jobs.submit(zipped(PASSING), "rig", build="R3", allow_upgrade=True))
    rig.admin.users.update(owner.name, features=["beds", "jobs"])
    with pytest.raises(errors.NotAvailableToYou):
        owner.jobs.retry(job)
    assert (rig.admin.jobs.get(job).state, rig.heard) == (api.JOB_STATE_ENDED, [])


def test_an_upgrade_that_a_job_allowed_is_not_made_once_the_feature_is_gone(rig, owner):
    def take_it(request, forward):
        rig.admin.users.update(owner.name, features=["beds", "jobs"])
        return forward(request)

    rig.once("probe_show", take_it)
    last = owner.jobs.wait(owner.jobs.submit(zipped(PASSING), "rig", build="R3", allow_upgrade=True))
    assert (last.order.kind, outcome(last)) == (api.JOB_KIND_UPGRADE, "not_sent")
    assert "no longer has the upgrades feature" in last.reason
    assert ("change_apply" in rig.heard, rig.counts, rig.bed_is()) == (False, (0, 0), "free")


def test_a_job_whose_owner_is_revoked_while_it_probes_is_not_sent_here_or_elsewhere(rig, owner):
    rig.once(
        "case_request", lambda request, forward: (rig.admin.users.revoke_all_tokens(owner.name), forward(request))[1]
    )
    job = rig.ended(owner.jobs.submit(zipped(PASSING), need="load-balancer"))
    assert (outcome(job), "no longer has a valid token" in job.reason, job.next_job_id) == ("not_sent", True, "")
    assert (rig.counts, rig.bed_is()) == ((0, 0), "free")


def test_a_retry_that_waits_for_its_bed_leaves_the_queue_when_its_owner_is_revoked(rig, owner):
    job = unsent(rig, lambda: owner.jobs.submit(zipped(PASSING), "rig", wait="10m"))
    rig.alice.book("rig")
    owner.jobs.retry(job)
    wait_until(lambda: list(rig.admin.leases.queue()))
    rig.admin.users.revoke_all_tokens(owner.name)
    assert "no longer has a valid token" in rig.ended(job).reason
    assert (list(rig.admin.leases.queue()), rig.heard) == ([], [])


def test_a_job_that_gets_its_bed_after_its_owner_lost_the_feature_touches_nothing(rig, owner):
    in_the_way = rig.alice.book("rig")

    def lose_it(_place):
        rig.admin.users.update(owner.name, features=["beds"])
        rig.alice.release(in_the_way)

    job = rig.ended(owner.jobs.submit(zipped(PASSING), "rig", wait="1m", on_wait=lose_it))
    assert (outcome(job), "no longer has the jobs feature" in job.reason) == ("not_sent", True)
    assert (rig.heard, rig.bed_is()) == ([], "free")


def test_a_job_is_not_sent_once_its_service_may_no_longer_act_for_the_owner(rig, owner):
    portal = rig.lab.user(name := f"portal{next(_numbers)}")
    rig.admin.users.update(name, acts_for=[owner.name])
    booking = rig.admin.book("rig")
    with portal.client(act_for=owner.name) as acting:
        job = acting.jobs.submit(zipped(PASSING), "rig", wait="1h", detach=True)
    assert (job.owner, job.acted_by) == (owner.name, name)
    rig.admin.users.update(name, acts_for=[])
    job = rig.ended(job)
    rig.admin.release(booking.lease_id)
    assert outcome(job) == "not_sent"
    assert f"{name} may no longer act for {owner.name}" in job.reason
