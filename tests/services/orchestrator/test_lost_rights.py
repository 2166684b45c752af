"""Nothing new happens in the name of a user who has lost their token or a right."""

import asyncio
from datetime import timedelta

import pytest

from bedkeeper import errors
from bedkeeper.api.identity.v1.identity_service_pb2 import FEATURE_BEDS, FEATURE_JOBS, FEATURE_MAINTENANCE
from bedkeeper.api.leases.v1.lease_pb2 import Tenure
from bedkeeper.api.orchestrator.v1.run_pb2 import Acquire
from tests.support.booking import book, booking_need, change
from tests.support.leasing import HOUR, MAINTENANCE, acquire, current, give_back, held_keys, queue_up
from tests.support.waiting import eventually


async def queue_is(hub, *users):
    async def is_so():
        return [waiter.user for waiter in (await hub.admin.leases.ListWaiters()).waiters] == list(users)

    await eventually(is_so, f"the queue to be {users}")


async def test_a_revoked_users_waits_and_watches_end_and_they_get_nothing(hub, alice, bob):
    bed, lock = (await book(alice, "bed-a")).lease, await acquire(alice, "lock/a")
    watch, stream = bob.leases.WatchEvents(), await queue_up(bob, "lock/a")
    await anext(watch)
    # StartRun waits without a stream, as grpcurl would have it.
    call = asyncio.create_task(change(bob, acquire=Acquire(booking=booking_need("bed-a"), wait={"timeout": HOUR})))
    await queue_is(hub, "bob", "bob")

    await hub.admin.identity.RevokeTokens(user="bob")

    for ending in (stream.task, anext(watch)):
        with pytest.raises(errors.Unauthenticated, match="revoked"):
            await ending
    with pytest.raises(errors.OutcomeUnknown, match="revoked"):
        await asyncio.wait_for(call, 60)
    await queue_is(hub)
    for lease in (bed, lock):
        await give_back(alice, lease)
    assert await held_keys(alice) == []


async def test_a_wait_is_judged_again_when_its_user_loses_a_right_but_not_when_they_gain_one(hub, alice, bob):
    held = await acquire(alice, "lock/a")
    mia, pat = await hub.add_user("mia", features=[FEATURE_BEDS, FEATURE_MAINTENANCE]), await hub.add_user("pat")
    await hub.admin.identity.UpdateUser(name="pat", priority_ceiling=5)
    await hub.refresh_trust()
    lost = [await queue_up(mia, "lock/a", tenure=MAINTENANCE), await queue_up(pat, "lock/a", tenure=Tenure(priority=5))]
    kept = await queue_up(bob, "lock/a")

    await hub.admin.identity.UpdateUser(name="bob", role="ROLE_ADMIN")
    await hub.admin.identity.UpdateUser(name="mia", assignment={"features": [FEATURE_BEDS]})
    await hub.admin.identity.UpdateUser(name="pat", priority_ceiling=0)

    for wait in lost:
        with pytest.raises(errors.Unavailable, match="rights have changed"):
            await asyncio.wait_for(wait.task, 60)
        with pytest.raises(errors.Refused):
            await anext(wait.actor.leases.WaitForLease(acquire=wait.request, timeout=HOUR))
    await queue_is(hub, "bob")
    assert not (await current(alice, held)).HasField("hand_over")
    await give_back(alice, held)
    assert (await kept.granted()).holder == "bob"


async def test_a_lease_is_not_transferred_to_someone_who_could_not_release_it(hub, alice, bob):
    lease = await acquire(alice, "lock/a")
    await hub.admin.identity.RevokeTokens(user="bob")
    await hub.admin.identity.CreateUser(name="expired", token_lifetime=timedelta(microseconds=1))
    await hub.add_user("featureless", features=[FEATURE_JOBS])
    for name in ("bob", "expired", "featureless", "nobody"):
        with pytest.raises(errors.NotFound, match="valid token"):
            await alice.leases.TransferLease(lease_id=lease.lease_id, to_user=name)
    assert await current(alice, lease) == lease
    await hub.admin.identity.IssueToken(user="bob")
    assert (await alice.leases.TransferLease(lease_id=lease.lease_id, to_user="bob")).lease.holder == "bob"


async def test_a_repeated_transfer_gets_its_first_answer_after_the_new_holder_is_revoked(hub, alice, bob):
    transfer = {"lease_id": (await acquire(alice, "lock/a")).lease_id, "to_user": "bob", "request_id": "r"}
    first = await alice.leases.TransferLease(**transfer)
    await hub.admin.identity.RevokeTokens(user="bob")
    assert await alice.leases.TransferLease(**transfer) == first


async def test_maintenance_is_not_extended_without_the_feature(hub):
    mia = await hub.add_user("mia", features=[FEATURE_BEDS, FEATURE_MAINTENANCE])
    lease = await acquire(mia, "lock/a", tenure=MAINTENANCE)
    await mia.leases.ExtendLease(lease_id=lease.lease_id, duration=HOUR)
    await hub.admin.identity.UpdateUser(name="mia", assignment={"features": [FEATURE_BEDS]})
    await hub.refresh_trust()
    with pytest.raises(errors.NotAvailableToYou):
        await mia.leases.ExtendLease(lease_id=lease.lease_id, duration=HOUR)
    await give_back(mia, lease)
