"""The list of jobs, a job's page and its actions, in Chromium."""

import re
from contextlib import contextmanager
from uuid import uuid4

from playwright.async_api import expect

from bedkeeper.api.dispatch.v1.job_pb2 import JOB_STATE_ENDED, OUTCOME_CANCELLED, Job
from bedkeeper.api.dispatch.v1.record_pb2 import Record
from tests.support.board import MARKUP, buttons, enter, fits_a_phone, make_stale, row, says, send
from tests.support.compose import unknown_job
from tests.support.gateway import WAITING, zipped
from tests.support.postgres import query

# Its logs fill more than one page of the report.
LATE_FAILURE = f"""
import pytest
@pytest.mark.parametrize("n", range(7))
def test_talks(n): print("word " * 40_000)
@pytest.mark.parametrize("n", range(30))
def test_passes(n): pass
@pytest.mark.parametrize("x", [{MARKUP!r}])
def test_fails(x):
    print("the lamp stayed dark")
    assert not x
"""


@contextmanager
def stored(compose, jobs):
    """Jobs with chosen ids and states, which no worker takes up."""
    insert = """
        INSERT INTO dispatch.jobs (job_id, owner, is_open, record, request_digest, bed, bundle_digest, needs_driver)
        SELECT *, 'stored', '', '', false FROM unnest($1::uuid[], $2::text[], $3::boolean[], $4::bytea[])
    """
    rows = [(j.job_id, j.owner, j.state != JOB_STATE_ENDED, Record(job=j).SerializeToString()) for j in jobs]
    query(compose.database_url, insert, *zip(*rows, strict=True))
    try:
        yield
    finally:
        query(compose.database_url, "DELETE FROM dispatch.jobs WHERE request_digest = 'stored'")


async def test_a_failed_job_says_so_and_its_failure_is_one_step_from_its_log(compose, visit):
    page = await visit(compose.alice, "/jobs")
    with compose.alice.client() as alice:
        job = alice.jobs.wait(alice.jobs.submit(zipped({"test_it.py": LATE_FAILURE}), "bed-a"))
    short = job.job_id[:8]
    assert job.cases[0].evidence != job.cases[-1].evidence
    await expect(row(page, short).locator(".badge")).to_have_text("failed")
    assert re.search(rf"{job.job_id} .* failed\n", compose.alice.ok("job", "list"))
    assert "bed-a: failed. It ran: 37 pass, 1 fail" in compose.alice.ok("job", "status", short)
    await fits_a_phone(page)

    await enter(page, page.get_by_label("Job id"), short.upper())
    await says(page, "1 fail", "37 pass", *(step.summary for step in job.steps))
    await expect(buttons(page)).to_have_count(0)
    await fits_a_phone(page)
    await enter(page, page.locator(".cases a").first)
    await says(page, f"test_fails[{MARKUP}]", "Case 38 of 38", "the lamp stayed dark", "assert not x")
    assert await page.locator("img").count() == 0
    await fits_a_phone(page)
    assert "the lamp stayed dark" in await (await page.request.get(f"{page.url}&download=yes")).text()
    await page.get_by_role("link", name=job.cases[-1].evidence[:12]).click()
    await says(page, job.cases[-1].evidence, job.attempts[0].task_id)

    await page.goto(f"/job?id={short}")
    await page.get_by_role("link", name="Next page").click()
    await expect(page.locator(".cases a")).to_have_count(13)
    await send(page, "Find", find="TALKS[6")
    await expect(page.locator(".cases a")).to_have_text(["test_it.py::test_talks[6]"])
    assert (await page.goto("/job/of/mine")).status == 404
    await says(page, "The board has no page at this address.")
    assert (await page.goto(f"/case?job={short}&number=39")).status == 404


async def test_the_list_is_paged_and_a_short_id_counts_only_the_jobs_that_one_may_read(compose, visit):
    twins = {"abcdef00-0000-4000-8000-000000000001": "bob", "abcdef00-0000-4000-8000-000000000002": "alice"}
    owners = twins | {str(uuid4()): "bob" for _ in range(50)}
    with stored(compose, [Job(job_id=key, owner=owner, state=JOB_STATE_ENDED) for key, owner in owners.items()]):
        bob, admin = await visit(compose.bob, "/jobs"), await visit(compose.admin, "/jobs?owner=Bob")
        for page in (bob, admin):
            await expect(page.get_by_role("rowheader")).to_have_count(50)
            await page.get_by_role("link", name="Older jobs").click()
            await expect(page.get_by_role("rowheader").first).to_have_text("abcdef00")
            await send(page, "Open", id="abcdef")
        await says(bob, "job of bob")
        await says(admin, "2 jobs have an id that starts with abcdef", *twins)
        for address, status in (("/jobs?owner=alice", 403), (f"/job?id={list(twins)[1]}", 403), ("/job?id=abc", 400)):
            assert (await bob.goto(address)).status == status


async def test_a_running_job_shows_its_output_and_a_cancel_asks_first(compose, visit):
    with compose.alice.client() as alice:
        job = alice.jobs.submit(zipped(WAITING), run=(booking := alice.book("bed-a")))
        alice.leases.share(booking, "bob")
        owner, colleague, admin = [
            await visit(each, f"/job?id={job.job_id}") for each in (compose.alice, compose.bob, compose.admin)
        ]
        await expect(owner.get_by_role("region", name="output")).to_contain_text("test_waits")
        await says(colleague, "running")
        await expect(buttons(colleague)).to_have_count(0)
        await make_stale(owner)
        await send(admin, "Cancel job")
        await says(admin, f"This stops alice's run job {job.job_id[:8]} on bed-a in mid-run")
        assert alice.jobs.get(job).cancelled_by == ""
        await enter(admin, buttons(admin))
        await expect(colleague.locator(".heading .badge").first).to_have_text("cancelled")
        assert alice.jobs.get(job).outcome == OUTCOME_CANCELLED
    await send(owner, "Cancel job")
    await says(owner, "Nothing was changed", "Its status is “cancelled”")
    await admin.go_back()
    await says(admin, "The job is over")
    await expect(buttons(admin)).to_have_count(0)


async def test_only_its_owner_retries_a_job_that_never_ran(compose, visit):
    with compose.alice.client() as alice, compose.bob.client() as bob:
        bob.book("bed-a")
        job = alice.jobs.submit(zipped(WAITING), "bed-a", wait="1s", detach=True)
    owner, admin = [await visit(each, f"/job?id={job.job_id}") for each in (compose.alice, compose.admin)]
    await says(admin, "not sent", "Only alice can retry it")
    await expect(buttons(admin)).to_have_count(0)
    await send(owner, "Retry")
    await says(admin, "alice asked for retry 1")
    with compose.alice.client() as alice:
        alice.jobs.wait(job)


async def test_resume_wakes_a_job_that_a_read_may_settle(compose, visit):
    job = Job(job_id=str(uuid4()), owner="alice", state="JOB_STATE_RECONCILING", doubt={"missing_fact": "No answer."})
    with stored(compose, [job]), compose.alice.client() as alice:
        page, before = await visit(compose.alice, f"/job?id={job.job_id}"), alice.jobs.get(job).version
        await send(page, "Resume")
        assert (alice.jobs.get(job).version, alice.jobs.get(job).cancelled_by) == (before + 1, "")


async def test_an_admin_finds_an_unknown_job_and_disposes_of_it(compose, visit):
    admin = await visit(compose.admin, "/jobs?unknown=yes")
    await says(admin, "There are none")
    job = unknown_job(compose)
    owner = await visit(compose.alice, f"/job?id={job.job_id}")
    await says(owner, "Unknown for", "no verdict", "An admin must check the bed")
    await expect(buttons(owner)).to_have_count(0)
    await admin.get_by_role("link", name=job.job_id[:8]).click()
    await expect(buttons(admin)).to_have_text(["Dispose"])
    await fits_a_phone(admin)
    await send(admin, "Dispose", reason=MARKUP)
    await says(admin, f"This ends alice's run job {job.job_id[:8]} on bed-a")
    await send(admin, "Dispose")
    await says(owner, "unknown, disposed of", f"admin disposed of it: {MARKUP}", "Thawed bed-a")
    assert await owner.locator("img").count() == 0
    await expect(owner.locator(".cases")).not_to_contain_text("job dispose")
    await admin.go_back()
    await says(admin, "admin has already disposed of the job")
