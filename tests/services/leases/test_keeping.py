"""A heartbeat lease becomes a booking. The fixture audits the history after each test."""

from datetime import UTC

import pytest

from bedkeeper import errors
from bedkeeper.api.leases.v1 import lease_pb2 as api
from tests.support.leasing import (
    HEARTBEAT,
    HOUR,
    MAINTENANCE,
    acquire,
    current,
    events_of,
    give_back,
    pass_time,
    queue_up,
)


async def keep(actor, lease, duration=HOUR, **fields):
    return (await actor.leases.KeepLease(lease_id=lease.lease_id, duration=duration, **fields)).lease


async def test_it_becomes_a_booking_with_no_ending_and_the_waiter_stays_behind(hub, alice, bob, sql):
    lease = await acquire(alice, "lock/a", tenure=api.Tenure(term=api.TERM_HEARTBEAT, process={"host": "ci-1"}))
    waiter = await queue_up(bob, "lock/a", timeout=9 * HOUR)
    kept = await keep(alice, lease, request_id="once")
    assert (kept.lease_id, kept.term, kept.policy) == (lease.lease_id, api.TERM_BOOKING, api.HAND_OVER_POLICY_WAIT)
    assert (kept.HasField("ttl"), kept.HasField("process")) == (False, False)
    assert kept.expires_at.ToDatetime(UTC) - kept.kept_at.ToDatetime(UTC) == HOUR
    assert await keep(alice, lease, request_id="once") == kept
    assert {event.kind: event.lease for event in await events_of(alice)} == {
        api.EVENT_KIND_GRANTED: lease,
        api.EVENT_KIND_EXTENDED: kept,
    }

    await sql.execute("UPDATE leases.leases SET term = 'TERM_HEARTBEAT', kept_at = NULL")
    assert (await hub.admin.leases.AuditLeases(rebuild=True)).differing_lease_ids == [lease.lease_id]
    assert await current(alice, lease) == kept
    with pytest.raises(errors.LeaseStateConflict, match="takes no heartbeats"):
        await alice.leases.Heartbeat(lease_id=lease.lease_id)
    with pytest.raises(errors.LeaseStateConflict, match="booking already"):
        await keep(alice, lease)
    await alice.leases.ExtendLease(lease_id=lease.lease_id, duration=HOUR)
    assert not waiter.task.done()
    await give_back(alice, lease)
    assert (await waiter.granted()).holder == "bob"


async def test_only_the_holder_keeps_a_live_lease_that_maintenance_has_not_asked_for(alice, bob, mia, sql):
    lease = await acquire(alice, "lock/a", tenure=HEARTBEAT)
    with pytest.raises(errors.NotAvailableToYou):
        await keep(bob, lease)
    maintainer = await queue_up(mia, "lock/a", tenure=MAINTENANCE)
    with pytest.raises(errors.LeaseStateConflict, match="maintenance"):
        await keep(alice, lease)
    await maintainer.leave()
    await pass_time(sql, HOUR)
    with pytest.raises(errors.LeaseExpired):
        await keep(alice, lease)


async def test_the_terms_are_checked_at_the_grant_and_the_total_counts_from_it(alice, sql):
    longest, total = await sql.fetchrow("SELECT per_grant, total FROM leases.terms_for('{lock/a}')")
    with pytest.raises(errors.LeaseTermExceeded):
        await acquire(alice, "lock/a", tenure=api.Tenure(term=api.TERM_HEARTBEAT, keep_for=longest + HOUR))
    old, older = [await acquire(alice, key, tenure=api.Tenure(term=api.TERM_HEARTBEAT)) for key in ("lock/a", "lock/b")]
    with pytest.raises(errors.LeaseTermExceeded):
        await keep(alice, old, longest + HOUR)
    for lease, age in ((old, total - HOUR / 2), (older, total)):
        await sql.execute(
            """WITH event AS (UPDATE leases.events SET at = at - $2::interval WHERE lease_id = $1)
            UPDATE leases.leases SET granted_at = granted_at - $2::interval WHERE lease_id = $1""",
            lease.lease_id,
            age,
        )
    kept = await keep(alice, old)
    assert kept.expires_at.ToDatetime(UTC) - kept.granted_at.ToDatetime(UTC) == total
    with pytest.raises(errors.LeaseTermExceeded, match="in all"):
        await keep(alice, older)
