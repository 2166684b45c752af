"""A use of a device lasts while its lease allows it, and nobody else gets the device until it has really stopped."""

import asyncio
import shutil
from contextlib import AsyncExitStack, asynccontextmanager
from types import SimpleNamespace

import pytest
from pydantic import SecretStr

from bedkeeper import errors
from bedkeeper.api.identity.v1.identity_service_pb2 import FEATURE_BEDS, FEATURE_MAINTENANCE, Assignment
from bedkeeper.api.leases.v1.lease_pb2 import Tenure
from bedkeeper.transport.channels import Transport
from bedkeeper_agent.guard import device_guard, device_use, running_guard, snapshot
from bedkeeper_agent.hub import Hub
from bedkeeper_common.callers import Service
from bedkeeper_common.peers import Peer
from tests.support.booking import book, facts, manifest_of, publish
from tests.support.hub import running_hub
from tests.support.lab_hosts import joined, served_bed
from tests.support.leasing import HOUR, MAINTENANCE, acquire, give_back, pass_time, queue_up
from tests.support.waiting import eventually

KEY = "bed/a/lb0"


@pytest.fixture
async def hub(migrated_url):
    async with running_hub(migrated_url, Service.LEASES, Service.INVENTORY, Service.ORCHESTRATOR) as hub:
        await publish(hub, manifest_of(served_bed("a", "rack-1"), served_bed("b", "rack-2")))
        yield hub


@asynccontextmanager
async def guard_of(hub, folder):
    """On a host that has just taken the name."""
    folder.mkdir(exist_ok=True)
    token = SecretStr((await joined(hub, "rack-1", folder)).token)
    credentials = SimpleNamespace(service_token=token, transport=Transport())
    async with (
        Peer(Service.ORCHESTRATOR, hub.addresses[Service.ORCHESTRATOR], credentials) as peer,
        running_guard(Hub("rack-1", peer), hub.apps[Service.ORCHESTRATOR].authenticator, folder) as guard,
    ):
        yield guard


@pytest.fixture
async def guard(hub, tmp_path):
    async with guard_of(hub, tmp_path) as guard:
        yield guard


async def pins(hub):
    return [pin for state in (await hub.admin.leases.ListKeys()).keys for pin in state.pins]


async def unpinned(hub):
    async def check():
        return not await pins(hub)

    await eventually(check, "the unpin")


async def reason_of(use):
    await asyncio.wait_for(use.ended.wait(), 30)
    assert not use.is_allowed()
    return use.reason


async def token_id(actor):
    return (await actor.identity.ListTokens()).tokens[0].token_id


async def test_each_ending_reaches_a_use_by_event_and_the_pin_outlasts_the_last_use(
    hub, alice, bob, sql, tmp_path, monkeypatch
):
    monkeypatch.setattr(device_guard, "_LONGEST_POLL", HOUR)
    mia = await hub.add_user("mia", features=[FEATURE_BEDS, FEATURE_MAINTENANCE])

    async def give_way(lease):
        maintainer = await hub.service(Service.ORCHESTRATOR, mia)
        waiter = await queue_up(maintainer, KEY, tenure=MAINTENANCE, request_id="m")
        await alice.leases.YieldLease(lease_id=lease.lease_id)
        await maintainer.leases.LeaveQueue(request_id="m")
        with pytest.raises(errors.LeaseUnavailable):
            await waiter.granted()

    endings = {
        "was released": lambda lease: give_back(alice, lease),
        "forced out by admin (smoke)": lambda lease: hub.admin.leases.ForceReleaseLease(
            lease_id=lease.lease_id, reason="smoke"
        ),
        "has expired": lambda _: pass_time(sql, HOUR),
        "yielded to maintenance": give_way,
        "frozen by admin: fuse": lambda _: hub.admin.leases.FreezeKeys(keys=[KEY], reason="fuse"),
    }
    async with guard_of(hub, tmp_path) as guard:
        for words, end in endings.items():
            lease = (await book(alice, "a", duration=HOUR)).lease
            async with guard.use(lease.lease_id, "alice", "", KEY) as slow:
                async with guard.use(lease.lease_id, "alice", "", KEY) as use:
                    assert use.is_allowed()
                    await end(lease)
                    assert words in await reason_of(use)
                with pytest.raises(errors.FencingStale):
                    slow.require_allowed()
                with pytest.raises(errors.Refused):
                    await guard.check(lease.lease_id, "alice", "", [KEY])
                assert [(pin.service, pin.lab_host) for pin in await pins(hub)] == [("agent", "rack-1")]
            await unpinned(hub)
            await give_back(alice, lease)


async def test_a_transfer_cuts_the_old_holder_first_and_the_feed_follows(hub, alice, bob, guard):
    lease, feed = (await book(alice, "a")).lease, guard.watch_leases()
    async with guard.use(lease.lease_id, "alice", await token_id(alice), KEY) as use:
        for user, lease_id, key in (("bob", lease.lease_id, KEY), ("alice", lease.lease_id, "bed/b/lb0")):
            with pytest.raises((errors.FencingStale, errors.NotFound)):
                await AsyncExitStack().enter_async_context(guard.use(lease_id, user, "", key))
        moving = asyncio.create_task(alice.leases.TransferLease(lease_id=lease.lease_id, to_user="bob"))
        assert "being transferred" in await reason_of(use)
        assert guard.lease_on(KEY).holder == "alice"
    await moving
    async with guard.use(lease.lease_id, "bob", "", KEY) as use:
        async for holders in feed:
            if holders[KEY].holder == "bob":
                break
        await give_back(bob, lease)
        await reason_of(use)
        assert "pinned by the agent rack-1" in (await facts(alice, "a")).result.facts.status.reason
    assert (await book(alice, "a")).lease.holder == "alice"
    await feed.aclose()


async def test_a_revocation_or_a_lost_feature_ends_a_users_use_and_not_a_jobs(hub, alice, bob, guard):
    lease = (await book(alice, "a")).lease
    own = await token_id(alice)
    async with guard.use(lease.lease_id, "alice", "", KEY) as job:
        async with guard.use(lease.lease_id, "alice", own, KEY) as use:
            await hub.admin.identity.UpdateUser(name="alice", assignment=Assignment(features=[FEATURE_MAINTENANCE]))
            await hub.refresh_trust()
            assert "feature" in await reason_of(use)
        with pytest.raises(errors.NotAvailableToYou):
            await guard.check(lease.lease_id, "alice", own, [KEY])
        await hub.admin.identity.UpdateUser(name="alice", assignment=Assignment(features=[FEATURE_BEDS]))
        async with guard.use(lease.lease_id, "alice", own, KEY) as use:
            await hub.admin.identity.RevokeTokens(token_id=own)
            await hub.refresh_trust()
            assert "revoked" in await reason_of(use)
        assert job.is_allowed()

        await hub.admin.leases.ThawKeys(keys=[KEY], reason="presumed dead", force=True)
        assert "cleared the agent's pin" in await reason_of(job)
    async with guard.use(lease.lease_id, "alice", "", KEY) as job:
        await publish(hub, manifest_of(served_bed("a", "rack-2")))
        assert "manifest" in await reason_of(job)
    await unpinned(hub)


async def test_the_deadline_follows_heartbeats_and_holds_straight_after_a_pause(hub, alice, guard, monkeypatch):
    beating = Tenure(term="TERM_HEARTBEAT", ttl=HOUR)
    lease = await acquire(await hub.service(Service.ORCHESTRATOR, alice), KEY, tenure=beating)
    async with guard.use(lease.lease_id, "alice", "", KEY) as use:
        assert use.deadline <= snapshot.now() + HOUR.total_seconds()
        renewed = (await alice.leases.Heartbeat(lease_id=lease.lease_id)).lease
        await eventually(lambda: use.lease.expires_at == renewed.expires_at, "the renewal")
        with monkeypatch.context() as patch:
            patch.setattr(device_use, "_LONGEST_PAUSE", 2 * HOUR)
            patch.setattr(snapshot, "now", lambda: use.deadline - 1)
            assert use.is_allowed()
            patch.setattr(snapshot, "now", lambda: use.deadline)
            assert not use.is_allowed()
        assert "could not reach the hub" in await reason_of(use)


async def test_a_long_pause_ends_a_use_before_anything_more_is_sent(hub, alice, guard, monkeypatch):
    lease = (await book(alice, "a", duration=HOUR)).lease
    async with guard.use(lease.lease_id, "alice", "", KEY) as use:
        resumed_at = snapshot.now() + 60
        with monkeypatch.context() as patch:
            patch.setattr(snapshot, "now", lambda: resumed_at)
            assert not use.is_allowed()
        assert "was paused" in await reason_of(use)


async def test_a_restart_clears_its_pins_and_a_new_host_clears_the_last_ones_only_after_the_expiry(
    hub, alice, sql, tmp_path
):
    async def crash_in_session():
        """The journal as it was, and a pin that nobody is left to clear."""
        async with guard_of(hub, tmp_path / "old") as old, old.use(lease.lease_id, "alice", "", KEY) as use:
            shutil.copytree(tmp_path / "old", tmp_path / "crashed", dirs_exist_ok=True)
            await joined(hub, "rack-1", tmp_path)
            await hub.refresh_trust()
            assert "another host has its name" in await reason_of(use)
        assert await pins(hub)

    lease = (await book(alice, "a", duration=HOUR)).lease
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("bedkeeper_agent.guard.session_pins._LONGEST_WAIT", HOUR * 0)
        await crash_in_session()
    [left] = await pins(hub)
    async with guard_of(hub, tmp_path / "new") as new, new.use(lease.lease_id, "alice", "", KEY) as use:
        assert use.is_allowed()
    assert await pins(hub) == [left]
    async with guard_of(hub, tmp_path / "crashed"):
        await unpinned(hub)

    stranger = await joined(hub, "rack-1", tmp_path)
    await stranger.lab_host.PinDevice(lease_id=lease.lease_id, holder="alice", key=KEY, pin_id="of a lost host")
    async with guard_of(hub, tmp_path / "new"):
        await pass_time(sql, 2 * HOUR)
        await unpinned(hub)
