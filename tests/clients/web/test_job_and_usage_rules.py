"""What the pages of jobs and usage decide, with no lab."""

from datetime import timedelta

import pytest

from bedkeeper.api.dispatch.v1 import job_pb2 as api
from bedkeeper.api.identity.v1.identity_service_pb2 import FEATURE_JOBS, User
from bedkeeper.api.leases.v1.lease_pb2 import TERM_BOOKING, TERM_HEARTBEAT, Lease
from bedkeeper.contract.job_words import job_status
from bedkeeper.contract.usage import UsageRow
from bedkeeper_web.downloads import attachment
from bedkeeper_web.job_tones import job_tone
from bedkeeper_web.numbered_pages import numbered_page
from bedkeeper_web.output_text import LONGEST_SHOWN, readable
from bedkeeper_web.sections.jobs import cases, offers
from bedkeeper_web.usage_chart import chart_of, scale_for


def a_job(state="ENDED", outcome="ACCEPTED", kind="RUN", **fields):
    order = {"kind": f"JOB_KIND_{kind}"}
    return api.Job(owner="alice", state=f"JOB_STATE_{state}", outcome=f"OUTCOME_{outcome}", order=order, **fields)


@pytest.mark.parametrize(
    ("job", "status", "tone"),
    [
        (a_job(succeeded=True), "succeeded", "pass"),
        (a_job(exit_code=1), "failed", "fail"),
        (a_job(exit_code=0), "did not succeed", "fail"),
        (a_job(outcome="CHECKED", kind="PRECHECK"), "did not succeed", "fail"),
        (a_job(outcome="CANCELLED", exit_code=2), "cancelled", "cancelled"),
        (a_job(outcome="UNKNOWN", disposal={"actor": "admin"}), "unknown, disposed of", "unknown"),
        (a_job("RUNNING", "UNKNOWN", doubt={}), "unknown", "unknown"),
        (a_job("RUNNING", cancelled_by="bob"), "running, being cancelled", "held"),
    ],
)
def test_a_jobs_status_says_how_it_went(job, status, tone):
    assert (job_status(job), job_tone(job)) == (status, tone)


@pytest.mark.parametrize(
    ("job", "offered"),
    [
        (a_job("WAITING", "UNSPECIFIED", "UPGRADE"), "cancel"),
        (a_job("RUNNING"), "cancel"),
        (a_job("RUNNING", cancelled_by="bob"), ""),
        (a_job("RUNNING", kind="UPGRADE"), ""),
        (a_job("RECONCILING", "UNKNOWN", doubt={}), "cancel resume dispose"),
        (a_job("RUNNING", "UNKNOWN", doubt={"needs_admin": True}), "cancel dispose"),
        (a_job("STUCK", "UNKNOWN", doubt={"needs_admin": True}), "dispose"),
        (a_job("ENDING", "UNKNOWN", disposal={"actor": "admin"}), ""),
        (a_job(outcome="NOT_SENT"), "retry"),
        (a_job(outcome="NOT_SENT", next_job_id="another"), ""),
        (a_job(exit_code=1), ""),
    ],
)
def test_each_state_offers_only_what_works(job, offered):
    obstacles = {
        "cancel": offers.why_no_cancel(job),
        "resume": offers.why_no_resume(job),
        "dispose": offers.why_no_dispose(job),
        "retry": not offers.never_ran(job),
    }
    assert [name for name, obstacle in obstacles.items() if not obstacle] == offered.split()


def test_a_retry_needs_the_owner_with_the_right_and_the_booking_and_a_cancel_also_takes_the_holder():
    job, alice, bob = a_job(outcome="NOT_SENT"), User(name="alice", features=[FEATURE_JOBS]), User(name="bob")
    booking = Lease(holder="alice", term=TERM_BOOKING)
    for lease in (None, booking, Lease(term=TERM_HEARTBEAT, ending={})):
        assert offers.why_no_retry(job, alice, lease) == ""
    for lease in (Lease(holder="alice", term=TERM_BOOKING, ending={}), Lease(holder="bob", term=TERM_BOOKING)):
        assert "no longer have the lease" in offers.why_no_retry(job, alice, lease)
    assert "the right" in offers.why_no_retry(job, User(name="alice"), booking)
    assert "Only alice" in offers.why_no_retry(job, bob, booking)
    assert offers.may_control(job, bob, Lease(holder="bob"))
    assert not offers.may_control(job, bob, Lease(holder="alice", shares=[{"user": "bob"}]))


def test_case_19000_of_20000_comes_first_and_its_log_is_found():
    many = [api.Case(case_id=f"test_{n}", verdict=api.VERDICT_PASS, evidence=str(n // 700)) for n in range(20_000)]
    many[18_999].verdict, many[4].verdict, many[1].verdict = "VERDICT_FAIL", "VERDICT_NO_VERDICT", "VERDICT_SKIPPED"
    assert [number for number, _ in cases.failures_first(many)[:4]] == [19_000, 5, 2, 1]
    assert [cases.place_of_log(many, number) for number in (1, 700, 701, 19_000)] == [
        (0, 0),
        (0, 699),
        (1, 0),
        (27, 99),
    ]
    assert [cases.next_bad_case(many, number) for number in (19_000, 5, 1)] == [5, None, None]


def test_a_long_log_keeps_both_ends_and_loses_its_colours():
    text = readable("\x1b[31mbegan" + "x" * LONGEST_SHOWN + "ended\x1b[0m")
    assert (text[:5], text[-5:], "19 characters are left out" in text) == ("began", "ended", True)


def test_a_files_name_cannot_leave_its_header():
    assert attachment('logs/a"; x=\\\r\nSet-Cookie: é\u202e%41.txt')["Content-Disposition"] == (
        'attachment; filename="a__ x____Set-Cookie_ ___41.txt"; '
        "filename*=UTF-8''a%22%3B%20x%3D%5C__Set-Cookie%3A%20%C3%A9_%2541.txt"
    )


def test_a_chart_of_10000_beds_has_one_scale_and_the_labs_sums_on_every_page():
    def row(number, hours, maintenance=0):
        held, none = timedelta(hours=hours), timedelta()
        return UsageRow(f"bed-{number}", held, timedelta(hours=maintenance), hours / 100, 1, 0, none, none, 0)

    rows = [row(0, 40, 10), row(1, 0.001, 1e-6), *(row(number, 0) for number in range(2, 10_000))]
    first, last = (chart_of("bed", rows, numbered_page(rows, number, 50)) for number in ("", "999"))
    assert [(bar.ordinary, bar.maintenance) for bar in first.bars[:3]] == [(60, 20), (0.49, 0.01), (0, 0)]
    assert (last.part.number, len(last.bars), last.scale, last.count, last.count_held) == (200, 50, 0.5, 10_000, 2)
    assert [scale_for(highest) for highest in (0, 0.011, 0.1, 1, 1.0000000001, 3.2)] == [0.01, 0.02, 0.1, 1, 1, 5]
