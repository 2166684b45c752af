"""`kill -9` of the orchestrator at each point of a booking. Database locks hold it at the point."""

import asyncio
from contextlib import asynccontextmanager
from datetime import timedelta
from uuid import uuid4

import pytest

from bedkeeper import errors
from bedkeeper.api.leases.v1 import lease_pb2 as api
from tests.support.leasing import LOCK, changes_held_up, pass_time
from tests.support.waiting import eventually

STORING = 7


async def blocked(sql):
    """The backend that waits for a lock which this connection holds."""
    waiting = "SELECT pid FROM pg_locks WHERE NOT granted AND pg_backend_pid() = ANY (pg_blocking_pids(pid))"
    return await eventually(lambda: sql.fetchval(waiting))


@asynccontextmanager
async def runs_held_up(sql):
    await sql.execute(f"""
        CREATE OR REPLACE FUNCTION wait_for_the_test() RETURNS trigger LANGUAGE plpgsql
        AS $$ BEGIN PERFORM pg_advisory_xact_lock({STORING}); RETURN NEW; END $$;
        CREATE OR REPLACE TRIGGER held_up BEFORE INSERT ON orchestrator.runs EXECUTE FUNCTION wait_for_the_test()
    """)
    async with sql.transaction():
        await sql.execute("SELECT pg_advisory_xact_lock($1)", STORING)
        yield


async def during_the_grant(sql, start, kill):
    async with changes_held_up(sql) as until_waiting:
        start()
        await until_waiting(1)
        kill()


async def before_the_run_is_stored(sql, start, kill):
    async with runs_held_up(sql):
        start()
        insert = await blocked(sql)
        kill()
        await sql.execute("SELECT pg_terminate_backend($1, 60000)", insert)


async def before_the_confirmation(sql, start, kill):
    stored = await sql.fetchval("SELECT count(*) FROM orchestrator.runs")
    async with runs_held_up(sql):
        start()
        await blocked(sql)
        kill()
    await eventually(lambda: sql.fetchval("SELECT count(*) > $1 FROM orchestrator.runs", stored))


async def before_the_answer(sql, start, kill):
    stored = await sql.fetchval("SELECT count(*) FROM orchestrator.runs")
    async with runs_held_up(sql):
        start()
        await blocked(sql)
        await sql.execute(f"SELECT pg_advisory_lock({LOCK})")
    await eventually(lambda: sql.fetchval("SELECT count(*) > $1 FROM orchestrator.runs", stored))
    await blocked(sql)
    kill()
    await sql.execute(f"SELECT pg_advisory_unlock({LOCK})")


async def crash(lab, sql, point):
    request_id, tries = str(uuid4()), []
    with lab.alice.client(retry_for="0s") as client:

        def start():
            tries.append(asyncio.create_task(asyncio.to_thread(client.book, request_id=request_id)))

        await point(sql, start, lambda: lab.kill("orchestrator"))
        with pytest.raises(errors.OutcomeUnknown):
            await tries[0]
    lab.await_recovery()
    return request_id


@pytest.mark.parametrize(
    "point", [during_the_grant, before_the_run_is_stored, before_the_confirmation, before_the_answer]
)
async def test_a_retry_completes_the_booking_with_one_bed(lab, sql, point):
    request_id = await crash(lab, sql, point)
    with lab.alice.client() as client:
        booking = client.book(request_id=request_id)
        assert [(lease.lease_id, lease.state) for lease in client.leases.live()] == [
            (booking.lease_id, api.LEASE_STATE_ACTIVE)
        ]
        assert client.run(booking.run_id).run.lease.lease_id == booking.lease_id


@pytest.mark.parametrize("point", [before_the_run_is_stored, before_the_confirmation])
async def test_with_no_retry_the_grant_lapses(lab, sql, point):
    request_id = await crash(lab, sql, point)
    with lab.alice.client() as client:
        [grant] = client.leases.live()
        await pass_time(sql, timedelta(seconds=60))
        assert client.leases.get(grant).ending.cause == api.END_CAUSE_LAPSED
        if point is before_the_confirmation:
            with pytest.raises(errors.LeaseExpired, match="lapsed"):
                client.book(request_id=request_id)
        assert not list(client.leases.live())
