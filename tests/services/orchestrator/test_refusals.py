"""From "my booking failed" to its cause."""

import asyncio
import logging
from datetime import timedelta

import pytest

from bedkeeper import errors
from bedkeeper.api.identity.v1.identity_service_pb2 import Refusal, User
from bedkeeper.api.orchestrator.v1.run_pb2 import Acquire
from bedkeeper_common.callers import Service
from bedkeeper_common.refusal_log import RefusalLog
from bedkeeper_common.tasks import background
from tests.support.booking import LAB, book, booking_need, publish
from tests.support.hub import running_hub
from tests.support.waiting import eventually


async def listed(actor, count, **fields):
    async def arrived():
        found = (await actor.identity.ListRefusals(page_size=1000, **fields)).refusals
        return sum(each.count for each in found) == count and found

    return await eventually(arrived, f"{count} refusals")


async def refused(call):
    with pytest.raises(errors.Refused) as refusal:
        await call
    return refusal.value


@pytest.mark.parametrize("hides", [False, True])
async def test_a_users_refusals_are_listed_and_logged_with_their_causes(migrated_url, hides, caplog):
    caplog.set_level(logging.INFO, "bedkeeper")
    services = (Service.LEASES, Service.INVENTORY, Service.ORCHESTRATOR)
    async with running_hub(migrated_url, *services, hide_holders=hides) as hub:
        await publish(hub, LAB)
        alice, bob = await hub.add_user("alice"), await hub.add_user("bob")
        lease = (await book(bob, "bed-a")).lease
        held = await refused(book(alice, "bed-a"))
        wanted = Acquire(booking=booking_need("bed-a"), wait={"timeout": timedelta(seconds=1)})
        await alice.orchestrator.StartWait(acquire=wanted)
        await listed(alice, 2)
        await hub.admin.leases.FreezeKeys(keys=lease.keys, reason="confidential")
        await refused(book(alice, "bed-a"))
        await listed(alice, 3)
        await hub.admin.identity.RevokeTokens(user="alice")
        await hub.refresh_trust()
        await refused(book(alice, "bed-a"))

        found, holder = await listed(hub.admin, 4, user="Alice"), "" if hides else "bob"
        assert [(each.call.split("/")[1], each.reason, each.cause, each.holder, each.bed) for each in found] == [
            ("StartRun", "UNAUTHENTICATED", "", "", ""),
            ("StartRun", "LEASE_UNAVAILABLE", "frozen", holder, "bed-a"),
            ("StartWait", "LEASE_UNAVAILABLE", "held", holder, "bed-a"),
            ("StartRun", "LEASE_UNAVAILABLE", "held", holder, "bed-a"),
        ]
        assert (found[-1].message, found[-1].trace_id) == (held.message, held.metadata["trace_id"])
        assert ("bob" in str(found)) != hides
        for user in ("", "alice"):
            assert not (await bob.identity.ListRefusals(user=user)).refusals
        await refused(bob.identity.RecordRefusals(refusals=[Refusal(user="alice")]))

        lines = [
            each.fields for each in caplog.records if getattr(each, "fields", {}).get("method", "").endswith("Run")
        ]
        assert [(each["caller"], each.get("bed"), each.get("cause"), each.get("lease_id")) for each in lines] == [
            ("bob", "bed-a", None, lease.lease_id),
            ("alice", "bed-a", "held", None),
            ("alice", "bed-a", "frozen", None),
            ("alice", None, None, None),
        ]
        assert "confidential" not in str(lines)


async def test_a_script_pushes_out_only_its_own_users_refusals(migrated_url):
    async with running_hub(migrated_url) as hub:
        record = (await hub.service(Service.LEASES)).identity.RecordRefusals
        for _ in range(2):
            await record(refusals=[Refusal(user="bob", message="the same", count=3)])
        await record(refusals=[Refusal(user="alice", message=str(n), count=1) for n in range(250)])
        *hers, his = await listed(hub.admin, 206)
        assert ([int(each.message) for each in hers], his.count) == (list(range(249, 49, -1)), 6)


async def test_refusals_wait_in_bounded_memory_while_identity_is_down():
    tries, stored = [], asyncio.Queue()

    async def send(request):
        tries.append(request)
        if len(tries) == 1:
            raise errors.Unavailable("Down.")
        stored.put_nowait(request)

    log = RefusalLog(send)
    for message in [*range(1000), 999]:
        log.add(User(name="alice"), "Call", errors.NotFound(str(message)), {}, "")
    async with background(log.send_forever()):
        sent = (await stored.get()).refusals
    assert [(int(each.message), each.count) for each in sent] == [*((n, 1) for n in range(980, 999)), (999, 2)]
