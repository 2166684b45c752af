"""An earlier release runs a lab and stops in mid-work. Today's code opens what it stored, and goes on."""

import pytest

from bedkeeper import errors
from bedkeeper.api.dispatch.v1.job_pb2 import JOB_STATE_ENDED
from bedkeeper.api.orchestrator.v1.orchestrator_service_pb2 import GetEndpointsRequest, GetEndpointsResponse
from bedkeeper_launcher.tokens import database_of
from tests.support.jobs import outcome, verdicts
from tests.support.lab import Shell
from tests.support.postgres import query
from tests.support.releases import TODAY
from tests.support.waiting import wait_until
from tests.support.whole_site import empty_site

pytestmark = pytest.mark.timeout(600)

PASSING = "def test_passes(): print('all is well')"
# It notes each start, and runs until its folder of signals has the file "go", or is gone.
WAITING = """
import os, time
def test_waits():
    print("started", file=open("{0}/starts", "a"), flush=True)
    while os.path.exists("{0}") and not os.path.exists("{0}/go"):
        time.sleep(0.1)
"""


def sql(site, statement):
    with database_of(site.hub.state, None) as url:
        return query(url, statement)


def freezes_of(lab, bed):
    return {freeze.freeze_id for state in lab.bed(bed).facts.key_states for freeze in state.freezes}


def ended(lab, job):
    return wait_until(lambda: (found := lab.jobs.get(job)).state == JOB_STATE_ENDED and found, "the job's end")


def work_under(old, site):
    site.start_hub(old, BEDKEEPER_JOB_PATIENCE="1s")
    site.start_devices(old)
    site.start_gateway(old)
    site.start_broker(old)
    site.admin = site.hub.admin
    tokens = site.call(old, site.admin, "set_up", site.manifest().decode(), site.gateway_url)
    site.alice, site.bob, site.gone = (Shell(site.admin.env | {"BEDKEEPER_TOKEN": each}) for each in tokens.values())
    site.answers = site.call(old, site.alice, "repeatable_requests")
    site.reading = site.call(old, site.alice, "repeatable_commands")

    site.signals = site.folder / "signals"
    site.signals.mkdir()
    site.passing, waiting = site.folder / "test_passing.py", site.folder / "test_waiting.py"
    site.passing.write_text(PASSING)
    waiting.write_text(WAITING.format(site.signals))
    tokens["admin"] = site.admin.env["BEDKEEPER_TOKEN"]
    site.jobs = site.call(old, site.alice, "leave_work_open", tokens, str(site.passing), str(waiting))


def client_of_old_hub(shell):
    """Its orchestrator passes no calls on, so today's client is told each service's own port."""
    with shell.client() as lab:
        found = lab._connection.call(GetEndpointsRequest(), GetEndpointsResponse)
    return shell.client(endpoints={name: getattr(found, name) for name in ("leases", "dispatch")})


def stop_in_mid_work(old, site):
    with client_of_old_hub(site.admin) as admin:
        # The gateway goes while a job runs, so dispatch freezes the bed.
        wait_until((site.signals / "starts").exists, "the runner")
        wait_until(lambda: outcome(admin.jobs.get(site.jobs["running"])) == "accepted", "the receipt")
        site.gateway.terminate()
        site.gateway.wait()
        wait_until(lambda: admin.jobs.get(site.jobs["running"]).frozen, "the job's freeze")

        # The broker goes after it has frozen a supply that it cannot make safe, and before it has unpinned it.
        sql(site, "ALTER TABLE leases.pins ADD CONSTRAINT no_unpin CHECK (retired_at IS NULL) NOT VALID")
        site.unplug("bed-e")
        admin.leases.force_release("bed-e", "its user has left")
        site.brokers_freezes = wait_until(lambda: freezes_of(admin, "bed-e"), "the broker's freeze")
        site.stored = site.call(old, site.admin, "read_everything")
        site.operations = site.call(old, site.admin, "read_operations")
        site.broker.kill()
        site.broker.wait()

        # The orchestrator goes after it has extended a booking, and before it has stored that run.
        [run] = [each for each in admin.runs() if each.parameters.bed_booking.HasField("extend")]
        sql(site, f"DELETE FROM orchestrator.runs WHERE run_id = '{run.run_id}'")
        del site.stored[f"run {run.run_id}"]
        [site.waiter] = admin.leases.queue()
    assert site.hub.stop() == 0
    sql(site, "ALTER TABLE leases.pins DROP CONSTRAINT no_unpin")


@pytest.fixture(scope="module")
def site(shared_release):
    with empty_site() as site:
        work_under(shared_release, site)
        stop_in_mid_work(shared_release, site)
        site.configuration = site.config.read_bytes()
        site.start_hub(TODAY)
        site.start_gateway(TODAY)
        with pytest.raises(AssertionError, match="service-token broker --name rack"):
            site.start_broker(TODAY, site.broker_token)
        site.start_broker(TODAY)
        # Before any test changes it. The old client reads both times, so that new fields do not count.
        site.found = site.call(shared_release, site.admin, "read_everything")
        yield site


@pytest.fixture
def admin(site):
    """With the token from the earlier release's admin.env, at the address that it had then."""
    with site.admin.client(retry_for="1m") as client:
        yield client


def test_all_that_was_stored_reads_the_same(site, admin):
    kinds = {name.split()[0] for name in site.stored}
    assert kinds >= {"event", "lease", "run", "user", "token", "document", "state", "job", "evidence"}
    assert site.stored["observed build of lb0"]["values"] == ["Edge_10_6_2"]
    assert {name: site.found.get(name) for name in site.stored} == site.stored
    assert site.call(TODAY, site.admin, "read_operations") == site.operations
    assert verdicts(admin.jobs.get(site.jobs["finished"])) == ["pass"]
    audit = admin.leases.audit()
    assert not [*audit.differing_keys, *audit.differing_lease_ids]
    assert "revoked" in site.gone("bed", "list").stderr


def test_each_stored_booking_replays_to_the_same_request(admin):
    whole = [admin.run(each.run_id).run for each in admin.runs()]
    runs = [run for run in whole if run.HasField("lease_request") and not run.context.longest_tie]
    assert "any of several equal beds" in [run.lease_request.note for run in runs]
    assert [admin.replay(run.run_id).lease_request for run in runs] == [run.lease_request for run in runs]


def test_a_repeated_request_gets_its_first_answer_and_the_booking_goes_on(site, shared_release, admin):
    supply = site.supplies["bed-b"]
    assert site.call(shared_release, site.alice, "repeatable_requests") == site.answers
    assert site.call(TODAY, site.alice, "repeatable_commands") == site.reading
    assert (supply.received.count(b"OUTP ON"), supply.received.count(b"OUTP?")) == (1, 1)
    assert site.bob("book", "bed-b").returncode == 3
    assert site.alice.ok("instrument", "query", "bed-b/psu", "OUTP?") == "ON\n"

    admin.leases.force_release("bed-b", "the test is over")
    wait_until(lambda: supply.values["OUTP"] == "OFF", "the safe state")
    site.bob.ok("book", "bed-b", "--wait", "1m")


def test_a_frozen_bed_stays_frozen_until_it_is_thawed_and_the_lab_is_open(site, admin):
    with site.bob.client() as bob:
        with pytest.raises(errors.LeaseUnavailable, match="a fan has failed"):
            bob.book("bed-c")
        admin.thaw("bed-c", "it has a new fan")
        assert len(bob.book("bed-c", addresses=1).addresses) == 1


def test_the_broker_finishes_with_a_supply_that_it_had_frozen_and_adds_no_second_freeze(site, admin):
    wait_until(lambda: not any(state.pins for state in admin.bed("bed-e").facts.key_states), "the unpin")
    assert freezes_of(admin, "bed-e") == site.brokers_freezes


def test_a_job_keeps_its_place_in_the_queue(site, admin):
    [waiter] = wait_until(lambda: list(admin.leases.queue()), "the job to be back in line")
    assert (waiter.user, waiter.queued_at) == ("alice", site.waiter.queued_at)
    site.bob.ok("release", "bed-d")
    assert "no executor" in ended(admin, site.jobs["queued"]).reason
    site.bob.ok("book", "bed-d")


def test_a_running_job_is_followed_to_its_end_and_the_gateway_runs_the_next(site, admin):
    wait_until(lambda: not admin.jobs.get(site.jobs["running"]).frozen, "the thaw")
    assert not freezes_of(admin, "bed-a")
    (site.signals / "go").touch()
    job = ended(admin, site.jobs["running"])
    assert (outcome(job), [case.raw_result for case in job.cases]) == ("accepted", ["PASS"])
    assert (site.signals / "starts").read_text() == "started\n"

    site.alice.ok("release", "bed-a")
    # As the docs say for a gateway of a new version. The configuration is the earlier release's, unchanged.
    admin.gateways.connect("bed-a", site.gateway_url, observe=False)
    with site.alice.client() as alice:
        assert verdicts(alice.jobs.wait(alice.jobs.submit(site.passing, "bed-a", build="Edge_10_6_2"))) == ["pass"]
    assert site.config.read_bytes() == site.configuration
    TODAY.ok("bedkeeperd", "gateway", "audit-verify", "--config", site.config)
