"""Every answer to a submit and to a query, at the real gateway, with the premises certified and not."""

import threading

import pytest

from bedkeeper import errors
from bedkeeper.api.dispatch.v1 import job_pb2 as api
from tests.support.gateway import WAITING
from tests.support.jobs import answer_in, answering, dropped, edited, outcome, unanswered, verdicts, with_arguments

REFUSED = with_arguments(token="wrong")


def refused_and(**changes):
    return lambda request, forward: edited(**changes)(request, lambda passed_on: REFUSED(passed_on, forward))


def refused_unheard(request, forward):
    REFUSED(request, forward)


def never_started(request, forward):
    """As the gateway's record stands when it was killed before its runner."""
    answer = answer_in(forward(request))
    return answering(request, answer | {"state": "not_started", "stage": "launch"} if answer["found"] else answer)


def lose_the_submit(rig, query=None):
    """It never arrives, and by the next query its deadline has passed."""

    def fault(*_):
        rig.pass_gateway_time()
        if query:
            rig.faults["case_request"] = query

    rig.faults["case_submit"] = fault


@pytest.mark.parametrize("is_certified", [True, False], ids=["certified", "uncertified"])
@pytest.mark.parametrize(
    ("faults", "if_certified", "if_not", "counts"),
    [
        ({}, "accepted", "accepted", (1, 1)),
        ({"case_submit": REFUSED}, "target_rejected", "unknown", (1, 0)),
        ({"case_submit": unanswered}, "accepted", "accepted", (1, 1)),
        ({"case_submit": refused_unheard}, "target_rejected", "unknown", (1, 0)),
        ({"case_submit": refused_unheard, "case_request": never_started}, "proven_not_executed", "unknown", (1, 0)),
        (None, "proven_not_executed", "unknown", (0, 0)),
    ],
    ids=["receipt", "refusal", "lost receipt", "lost refusal", "never started", "lost submit"],
)
def test_what_an_answer_proves(rig, is_certified, faults, if_certified, if_not, counts):
    if not is_certified:
        rig.define(premises={})
    lose_the_submit(rig) if faults is None else rig.faults.update(faults)
    job, expected = rig.run(), if_certified if is_certified else if_not
    assert (outcome(job), rig.counts, rig.bed_is()) == (expected, counts, "frozen" if expected == "unknown" else "free")
    assert len(job.uncertified) == (0 if is_certified else 3)
    assert verdicts(job) == ([] if expected != "accepted" else ["pass" if is_certified else "no_verdict"])
    assert rig.alice.jobs.evidence(job, job.attempts[0].evidence).startswith(b"{")


def test_a_submit_that_certainly_was_not_sent(rig):
    def upgrade_the_gateway(request, forward):
        def newer(request, forward):
            response = forward(request)
            response["result"]["serverInfo"]["version"] = "9"
            return response

        rig.faults["initialize"] = newer
        return forward(request)

    rig.once("case_request", upgrade_the_gateway)
    job = rig.run()
    assert (outcome(job), len(job.attempts), rig.counts, rig.bed_is()) == ("not_sent", 1, (0, 0), "free")
    assert "from version 1.0.0 to 9" in job.reason
    assert len(rig.alice.jobs.wait(rig.alice.jobs.precheck("rig")).uncertified) == 3, "another version voids them"


def test_after_a_refusal_before_the_device_the_second_attempt_ends_in_2(rig):
    rig.once("case_submit", REFUSED)
    first = rig.run()
    assert (outcome(first), first.attempts[0].stage) == ("target_rejected", "lease")
    with pytest.raises(errors.NotAvailableToYou):
        rig.admin.jobs.retry(first)

    second = rig.alice.jobs.wait(rig.alice.jobs.retry(first, request_id="again"))
    assert [attempt.request_id for attempt in second.attempts] == [f"{first.job_id}:1", f"{first.job_id}:2"]
    rig.alice.jobs.retry(first, request_id="again")
    with pytest.raises(errors.JobConflict, match="accepted"):
        rig.alice.jobs.retry(first)
    assert (second.succeeded, rig.counts, rig.bed_is()) == (True, (2, 1), "free")


@pytest.mark.parametrize(
    "fault", [refused_and(reached_device=True), refused_and(reached_device=...), edited(sha256="0" * 64)],
    ids=["reached the device", "lacks a field", "wrong echo"],
)  # fmt: skip
def test_an_unknown_freezes_the_bed_and_is_not_tried_again_until_an_admin_disposes_of_it(rig, fault):
    def then_silence(request, forward):
        rig.faults["case_request"] = dropped
        return fault(request, forward)

    rig.faults["case_submit"] = then_silence
    job = rig.run()
    assert (outcome(job), rig.bed_is()) == ("unknown", "frozen")
    assert f"bedkeeper job dispose {job.job_id}" in rig.lab.alice.ok("bed", "show", "rig")
    assert [each.job_id for each in rig.alice.jobs.all(only_unknown=True)] == [job.job_id]
    with pytest.raises(errors.JobConflict, match="unknown"):
        rig.alice.jobs.retry(job)
    with pytest.raises(errors.NotAvailableToYou):
        rig.alice.jobs.dispose(job, "mine")

    disposed = rig.lab.admin.json("job", "dispose", job.job_id, "--reason", "looked at the console")
    assert [disposed["disposal"][name] for name in ("actor", "reason")] == ["admin", "looked at the console"]
    with pytest.raises(errors.JobConflict):
        rig.alice.jobs.retry(job)
    assert (disposed["outcome"], rig.bed_is(), rig.counts[0]) == ("unknown", "free", 1)
    assert list(rig.alice.jobs.all(only_unknown=True)) == []


def test_not_found_proves_nothing_before_the_deadline_and_the_late_submit_is_then_followed(rig):
    asked_thrice = threading.Semaphore(0)

    def held_up(request, forward):
        def deliver():
            for _ in range(3):
                asked_thrice.acquire()
            forward(request)

        rig.faults["case_request"] = lambda request, forward: (forward(request), asked_thrice.release())[0]
        threading.Thread(target=deliver).start()

    rig.faults["case_submit"] = held_up
    assert (rig.run().succeeded, rig.counts) == (True, (1, 1))


@pytest.mark.parametrize(
    ("query", "words"),
    [
        (edited(journal_id="restored"), "journal is not known to be the one"),
        (edited(subject="run:other"), "does not take this caller"),
        (edited(gc_before=4e9), "has removed records"),
        (dropped, "cannot be read"),
    ],
)
def test_not_found_proves_nothing_from_the_wrong_journal_and_a_later_read_thaws_the_bed(rig, query, words):
    lose_the_submit(rig, query)
    job = rig.run()
    assert (outcome(job), words in job.doubt.missing_fact, rig.bed_is()) == ("unknown", True, "frozen")
    del rig.faults["case_request"]
    assert (outcome(rig.ended(job)), rig.bed_is(), rig.counts) == ("proven_not_executed", "free", (0, 0))


def test_a_request_that_is_still_being_admitted_is_asked_about_again(rig):
    def slow_start(request, forward):
        rig.gateway.steer("slow")
        rig.faults["case_request"] = seen
        threading.Thread(target=forward, args=[request]).start()

    def seen(request, forward):
        if answer_in(response := forward(request)).get("state") == "starting":
            rig.gateway.steer("slow", None)
        return response

    rig.faults["case_submit"] = slow_start
    assert (rig.run().succeeded, rig.counts) == (True, (1, 1))


def test_a_runner_that_died_makes_the_job_unknown(rig):
    job = rig.run({"test_it.py": "import os\ndef test_it(): os.kill(os.getpid(), 9)"})
    assert (outcome(job), job.doubt.needs_admin, job.state, rig.bed_is()) == (
        "unknown",
        True,
        api.JOB_STATE_STUCK,
        "frozen",
    )


def test_a_run_that_exits_midway_with_0_is_no_success(rig):
    source = "import pytest\ndef test_a(): pass\ndef test_b(): pytest.exit('gone', returncode=0)\ndef test_c(): 1 / 0"
    job = rig.run({"test_it.py": source})
    assert (job.succeeded, verdicts(job), rig.bed_is()) == (False, ["pass", "no_verdict", "no_verdict"], "free")


def test_dangling_or_unfit_evidence_voids_a_premise(rig):
    premises = rig.definition()["premises"]
    first_job = premises["results_belong"]
    unknown_job = first_job | {"evidence": "00000000-0000-0000-0000-000000000000"}
    rig.define(premises=premises | {"requests_recorded": first_job, "deadlines_enforced": unknown_job})
    job = rig.alice.jobs.wait(rig.alice.jobs.precheck("rig"))
    assert job.uncertified == [api.PREMISE_REQUESTS_RECORDED, api.PREMISE_DEADLINES_ENFORCED]
    with pytest.raises(errors.JobConflict, match="no premise"):
        rig.admin.jobs.certify(job)

    rig.define(premises=premises)
    rig.admin.jobs.certify(fresh := rig.run())
    rig.sql("DELETE FROM dispatch.evidence WHERE digest = $1", fresh.cases[0].evidence)
    assert rig.alice.jobs.wait(rig.alice.jobs.precheck("rig")).uncertified == [api.PREMISE_RESULTS_BELONG]


@pytest.mark.parametrize("ignores_deadlines", [False, True])
def test_conformance_touches_no_device_and_certifies_deadlines_only_where_they_are_enforced(rig, ignores_deadlines):
    if ignores_deadlines:
        rig.faults["case_submit"] = with_arguments(not_after="2999-01-01T00:00:00Z")
    commands, job = rig.commands("lb0"), rig.admin.jobs.wait(rig.admin.jobs.conformance("rig"))
    assert job.shows == [api.PREMISE_REQUESTS_RECORDED, api.PREMISE_DEADLINES_ENFORCED][: 2 - ignores_deadlines]
    assert (rig.counts, rig.commands("lb0"), rig.bed_is()) == ((2, 0), commands, "free")
    with pytest.raises(errors.NotAvailableToYou):
        rig.alice.jobs.conformance("rig")


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("build", "lb1 carries R2, not R1."),
        ("address", "lb0 has 198.51.100.140/28, which the manifest does not give it."),
        ("busy", "Cannot read the build of lb0. The gateway says: A run or another operation is using the bed."),
        ("truncated", "missing or truncated"),
    ],
)
def test_a_seat_that_is_wrong_or_cannot_be_read_is_not_sent_with_the_cause(rig, fault, words):
    if fault == "build":
        rig.device("lb1", build="R2")
    elif fault == "address":
        rig.device("lb0", addresses=["198.51.100.130/28", "198.51.100.140/28"])
    elif fault == "truncated":
        rig.faults["probe_show"] = edited(truncated=True)
    else:
        local = rig.gateway.caller("someone").take_lease()
        local.submit(WAITING, request_id=None, not_after=None)
        local.leased("lease_release")
    job = rig.run(build="R1")
    assert (outcome(job), rig.counts[0], rig.bed_is()) == ("not_sent", 0, "free")
    assert words in job.reason
    assert rig.heard.count("probe_show") == (3 if fault in ("busy", "truncated") else 4)
    if fault == "build":  # The reading is on record, and would keep later jobs for R1 off the bed.
        rig.device("lb1", build="R1")
        assert rig.alice.jobs.wait(rig.alice.jobs.observe("rig")).succeeded


def test_a_seat_may_carry_the_leases_own_addresses_and_the_lease_must_cover_every_seat(rig):
    booking = rig.alice.book("rig", build="R1", addresses=1)
    rig.device("lb0", addresses=["198.51.100.130/28", f"{booking.addresses[0]}/28"])
    assert rig.run(run=booking).succeeded
    rig.alice.release(booking)
    assert "does not cover lb1" in rig.run(run=rig.alice.book("rig", need="load-balancer")).reason
