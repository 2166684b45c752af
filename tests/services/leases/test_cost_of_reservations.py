"""A request's work under the lock does not grow with the number of reservations."""

from datetime import timedelta

import pytest

from bedkeeper import errors
from bedkeeper_leases import commands, queries
from tests.services.leases.test_cost_of_fitness import TOUCHED, change
from tests.support.leasing import HOUR, acquire, any_of, pass_time

BEDS = 200
# Bed n is reserved for half an hour in every three hours, first in an hour and n seconds.
RESERVE_ALL = """
    WITH made AS (
        INSERT INTO leases.reservations (
            reservation_id, serial, holder, label, keys, purpose, note, station, start_order, starts_at, ends_at,
            cleanup, created_at
        )
        SELECT gen_random_uuid(), 1, 'bob', '', ARRAY['bed/' || n || '/lb0'], 'PURPOSE_PRODUCTION', '', '', '', at,
            at + interval '30 minutes', '0', now()
        FROM generate_series(1, $1) n, generate_series(0, 9) round,
            LATERAL (SELECT now() + make_interval(hours => 1 + 3 * round, secs => n) AS at) slot
        RETURNING keys[1], starts_at, ends_at, reservation_id
    )
    INSERT INTO leases.reserved_keys SELECT * FROM made
"""


@pytest.mark.new_database
async def test_a_lab_that_is_all_reserved_is_searched_once(agent, sql):
    booking = {"term": "TERM_BOOKING", "purpose": "PURPOSE_PRODUCTION", "policy": "HAND_OVER_POLICY_WAIT"}
    # Its plans are made while the tables are empty, as those of a new lab are.
    await change(sql, commands.Acquire(keys=["bed/plain/lb0"], **booking))
    await sql.execute(RESERVE_ALL, BEDS)
    listed = any_of(*(f"bed/{n}/lb0" for n in range(1, BEDS + 1)))
    digest = (await agent.leases.PutAlternatives(alternatives=listed)).digest
    with pytest.raises(errors.LeaseUnavailable) as refused:
        await acquire(agent, alternatives_digest=digest, duration=2 * HOUR)
    assert refused.value.metadata["key"] == f"bed/{BEDS}/lb0"

    async with sql.transaction():
        before = await sql.fetchrow(TOUCHED, ["reservations", "reserved_keys"])
        long = await change(sql, commands.Acquire(list_digest=digest, duration=3 * HOUR, **booking))
        short = await change(sql, commands.Acquire(list_digest=digest, duration=timedelta(minutes=50), **booking))
        assert (long["grade"], short["lease"]["keys"]) == ("reserved", ["bed/1/lb0"])
        assert (await sql.fetchrow(TOUCHED, ["reservations", "reserved_keys"]))["rows"] - before["rows"] < 40


@pytest.mark.new_database
async def test_statistics_of_an_idle_lab_do_not_make_a_change_read_every_lease(sql):
    booking = {"term": "TERM_BOOKING", "purpose": "PURPOSE_PRODUCTION", "policy": "HAND_OVER_POLICY_WAIT"}
    for _ in range(30):
        lease = (await change(sql, commands.Acquire(keys=["bed/plain/lb0"], **booking)))["lease"]
        await change(sql, commands.Release(lease_id=lease["lease_id"], process_may_be_running=False))
    await sql.execute("ANALYZE leases.leases")
    for n in range(100):
        await change(sql, commands.Acquire(keys=[f"bed/{n}/lb0"], duration=2 * HOUR, **booking))
    await change(sql, commands.Acquire(keys=["bed/plain/lb0"], duration=timedelta(minutes=1), **booking))
    await pass_time(sql, HOUR)

    async with sql.transaction():
        before = await sql.fetchrow(TOUCHED, ["leases"])
        assert "lease" in await change(sql, commands.Acquire(keys=["bed/plain/lb0"], **booking))
        assert (await sql.fetchrow(TOUCHED, ["leases"]))["rows"] - before["rows"] < 30


@pytest.mark.new_database
async def test_listing_a_users_leases_reads_nobody_elses(sql):
    booking = {"term": "TERM_BOOKING", "purpose": "PURPOSE_PRODUCTION", "policy": "HAND_OVER_POLICY_WAIT"}
    for n in range(100):
        await change(sql, commands.Acquire(keys=[f"bed/{n}/lb0"], **booking))
    await (undone := sql.transaction()).start()
    await sql.execute("UPDATE leases.leases SET holder = 'ann' WHERE keys = '{bed/70/lb0}'")
    await sql.execute("UPDATE leases.leases SET shares = '{\"ann\": null}' WHERE keys = '{bed/60/lb0}'")
    await sql.execute("SET LOCAL enable_seqscan = off")  # So small a table is otherwise read whole.
    before = await sql.fetchrow(TOUCHED, ["leases"])
    found = await sql.fetch(queries._LIST_LEASES_OF_HOLDER, 0, "ann", "", 21, "", False, [], True)
    read = (await sql.fetchrow(TOUCHED, ["leases"]))["rows"] - before["rows"]
    await undone.rollback()
    assert len(found) == 2
    assert read < 10
