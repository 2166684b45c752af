"""What expires by itself, what an admin's retention deletes, and what a user may store."""

import pytest

from bedkeeper import errors
from bedkeeper_common import cleaning, request_ids
from bedkeeper_common.callers import Service
from bedkeeper_common.database import connect
from bedkeeper_common.settings import DatabaseSettings
from bedkeeper_orchestrator.main import Settings
from tests.support.booking import LAB, book, facts, publish, release, search
from tests.support.hub import running_hub
from tests.support.waiting import eventually


async def age(sql, table, days, column="created_at"):
    await sql.execute(f"UPDATE {table} SET {column} = {column} - make_interval(days => $1)", days)


async def runs_come_to(sql, count):
    async def check():
        return await sql.fetchval("SELECT count(*) FROM orchestrator.runs WHERE refusal IS NULL") == count

    await eventually(check)


async def test_searches_and_refusals_expire_and_bookings_stay_unless_a_retention_is_set(hub):
    ada, sql = await hub.add_user("ada"), await hub.sql()
    await search(ada)
    await facts(ada, "bed-a")
    await ada.orchestrator.CancelRun(request_id="cancelled")
    await release(ada, await book(ada, "bed-a"))
    live = await book(ada, "bed-a")
    await age(sql, "orchestrator.runs", 2)
    recent = await search(ada)
    await age(sql, "orchestrator.runs", 6)

    await hub.start(Service.ORCHESTRATOR)
    await runs_come_to(sql, 4)
    assert await sql.fetchval("SELECT count(*) FROM orchestrator.runs") == 4

    await hub.start(Service.ORCHESTRATOR, run_retention="7d")
    await runs_come_to(sql, 2)
    assert [run.run_id for run in (await ada.orchestrator.ListRuns()).runs] == [recent.run_id, live.run.run_id]


async def test_the_request_of_a_deleted_jobs_run_takes_no_bed_again(hub):
    ada, sql = await hub.add_user("ada"), await hub.sql()
    await release(ada, booked := await book(ada, "bed-a", request_id="nightly"))
    await sql.execute("UPDATE orchestrator.runs SET workflow = 'WORKFLOW_BED_JOB' WHERE run_id = $1", booked.run.run_id)
    await age(sql, "orchestrator.runs", 400)
    await hub.start(Service.ORCHESTRATOR, run_retention="30d")
    await runs_come_to(sql, 0)
    with pytest.raises(errors.RequestIdReused, match="started a job long ago"):
        await book(ada, "bed-a", request_id="nightly")


async def test_request_records_and_long_expired_tokens_go_by_themselves(hub):
    sql = await hub.sql()
    for name in ("old", "recent"):
        await hub.admin.identity.CreateUser(name=name, request_id=name)
        await publish(hub, LAB, request_id=name)
        for schema in ("identity", "inventory"):
            await age(sql, f"{schema}.requests", 6 if name == "recent" else 2)
    await sql.execute("""
        UPDATE identity.tokens SET expires_at = now() - interval '91 days' WHERE subject = 'old';
        UPDATE identity.tokens SET expires_at = now() - interval '89 days' WHERE subject = 'recent'
    """)
    for service in (Service.IDENTITY, Service.INVENTORY):
        await hub.start(service)

    async def only_the_recent_are_left():
        left = await sql.fetch("""
            SELECT request_id FROM identity.requests UNION ALL SELECT request_id FROM inventory.requests
            UNION ALL SELECT subject FROM identity.tokens WHERE subject IN ('old', 'recent')
        """)
        return [name for (name,) in left] == ["recent"] * 3

    await eventually(only_the_recent_are_left)


async def test_a_backlog_goes_in_small_steps(migrated_url):
    async with connect(DatabaseSettings(database_url=migrated_url), "inventory") as database:
        async with database.writing() as connection:
            await connection.execute("""
                INSERT INTO inventory.requests
                SELECT 'ada', n, '', '', now() - interval '8 days' FROM generate_series(1, 1200) n
            """)
        steps = [deleted async for deleted in request_ids.delete_expired(database)]
    assert steps == [cleaning.ROWS_PER_STEP, cleaning.ROWS_PER_STEP, 200]


def test_a_retention_is_at_least_as_long_as_a_request_id_is_promised():
    with pytest.raises(ValueError, match="keep at least 7 days"):
        Settings(run_retention="6d")


async def test_a_user_whose_searches_fill_their_room_can_still_book(migrated_url):
    services = (Service.LEASES, Service.INVENTORY, Service.ORCHESTRATOR)
    async with running_hub(migrated_url, *services, user_search_bytes="100B") as hub:
        await publish(hub, LAB)
        ada, bob = await hub.add_user("ada"), await hub.add_user("bob")
        await search(ada)
        restarted = await hub.start(Service.ORCHESTRATOR, user_search_bytes="100B")
        for _ in range(2):  # The first replica has counted, and the second must measure.
            with pytest.raises(errors.LimitExceeded, match="BEDKEEPER_USER_SEARCH_BYTES"):
                await search(ada)
            hub.channels[Service.ORCHESTRATOR] = await hub.connect(restarted)
        assert len((await ada.orchestrator.ListRuns()).runs) == 1
        assert (await search(bob)).run_id
        assert (await book(ada, "bed-a")).lease.holder == "ada"
