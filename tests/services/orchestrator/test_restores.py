"""After a restore or a failover, which may have lost leases, nothing is granted until an admin reopens it."""

import asyncio
import subprocess
from contextlib import ExitStack
from functools import partial
from importlib.resources import files
from urllib.parse import urlsplit

import pytest

from bedkeeper import errors
from bedkeeper.api.inventory.v1 import bed_pb2 as api
from bedkeeper.api.leases.v1.lease_pb2 import Tenure
from bedkeeper.api.orchestrator.v1.run_pb2 import Acquire
from bedkeeper_common.callers import Service
from bedkeeper_common.database import connect
from bedkeeper_common.migrations import migrate
from bedkeeper_common.ports import Ports
from bedkeeper_common.settings import DatabaseSettings
from bedkeeper_launcher.postgres.cluster import Cluster
from bedkeeper_launcher.postgres.programs import find_programs
from bedkeeper_leases.closing import close_lab
from tests.support.booking import LAB, LB, book, booking_need, change, facts, publish, search
from tests.support.hub import running_hub
from tests.support.leasing import acquire, events_of, queue_up
from tests.support.postgres import query, reachable_folder
from tests.support.standby import await_replay, promote, start_standby
from tests.support.waiting import eventually

SERVICES = (Service.LEASES, Service.INVENTORY, Service.ORCHESTRATOR)


def restore(source_url, target_url, *options):
    dump = subprocess.check_output([find_programs() / "pg_dump", "--format", "custom", source_url])
    restoring = [find_programs() / "pg_restore", "--no-owner", *options, "--dbname", target_url]
    subprocess.run(restoring, input=dump, check=True)


async def close(hub):
    await close_lab(DatabaseSettings(database_url=hub.database_url))


async def is_closed(hub):
    return (await hub.admin.leases.ListKeys()).HasField("closure")


async def test_a_restored_dump_grants_nothing_until_it_is_reopened_even_across_a_restart(hub, alice, database_url):
    kept = await book(alice, "bed-c")
    restore(hub.database_url, database_url)
    await book(alice, "bed-a")

    for _ in range(2):
        async with running_hub(database_url, *SERVICES) as restored:
            with pytest.raises(errors.LeaseUnavailable, match=r"closed: the database was restored.*lab reopen"):
                await book(restored.admin, "bed-a")
            with pytest.raises(errors.KeyFrozen, match=r"closed: the database was restored.*lab reopen"):
                await restored.with_token(alice.token).leases.CheckFence(lease_id=kept.lease.lease_id)
    async with running_hub(database_url, *SERVICES) as restored:
        assert (await restored.admin.leases.ReopenLab(reason="asked everybody")).was_closed
        await book(restored.admin, "bed-a")
        await restored.with_token(alice.token).leases.CheckFence(lease_id=kept.lease.lease_id)
        assert not (await restored.admin.leases.ReopenLab(reason="again")).was_closed
        told = [(event.actor, event.reason) for event in await events_of(restored.admin, key="lab")]
        assert told == [
            ("service:leases", "the database was restored from a backup"),
            ("admin", "reopened: asked everybody"),
        ]
        assert (await restored.admin.leases.AuditLeases()).ByteSize() == 0


@pytest.mark.parametrize(("is_restored", "has_run_since"), [(False, True), (True, False), (True, True)])
async def test_a_dump_of_a_schema_that_stored_no_origin_is_told_from_an_upgrade(
    postgres, database_url, tmp_path, is_restored, has_run_since
):
    (tmp_path / "migrations").mkdir()
    for each in (files("bedkeeper_leases") / "migrations").iterdir():
        if each.name < "0003":
            (tmp_path / "migrations" / each.name).write_text(each.read_text())
    async with connect(DatabaseSettings(database_url=database_url), Service.LEASES) as database:
        await migrate(database, tmp_path)
    # Like that release's functions, it makes pg_dump create the table of leases before the others.
    query(database_url, "CREATE FUNCTION leases.is_live(leases.leases) RETURNS boolean LANGUAGE sql AS 'SELECT true'")
    query(database_url, "INSERT INTO leases.keys (key, token) VALUES ('lock/a', 0)")
    event = """
        WITH event AS (INSERT INTO leases.events VALUES ($1, now(), 'EVENT_KIND_THAWED', '', '', '{lock/a}'))
        INSERT INTO leases.event_keys (key, sequence, token, pins, freezes)
        SELECT key, $1, token, pins, freezes FROM leases.keys
    """
    url = postgres.new_database() if is_restored else database_url
    for sequence in (1, 2):
        query(database_url, event, sequence)
    if is_restored:
        restore(database_url, url)
    if has_run_since:
        query(url, event, 3)
    async with running_hub(url, Service.LEASES) as hub:
        assert await is_closed(hub) == (is_restored and not has_run_since)


async def test_a_closed_lab_refuses_every_way_to_a_new_holder_but_an_override(hub, alice, bob):
    booked = await book(alice, "bed-c")
    await close(hub)
    for asking in (book(bob, need=LB), acquire(bob, "lock/licence")):
        with pytest.raises(errors.LeaseUnavailable, match="is closed"):
            await asking
    with pytest.raises(errors.LeaseStateConflict, match="not been reopened"):
        await alice.leases.TransferLease(lease_id=booked.lease.lease_id, to_user="bob")
    await hub.admin.leases.ThawKeys(keys=["bed/bed-a/lb0", "lab"], reason="a thaw is no reopening")
    maintenance = Acquire(booking=booking_need("bed-a"), tenure=Tenure(purpose="PURPOSE_MAINTENANCE"))
    with pytest.raises(errors.LeaseUnavailable, match="is closed"):
        await change(hub.admin, acquire=maintenance)
    maintenance.tenure.override_reason = "to look at it"
    await change(hub.admin, acquire=maintenance)


async def test_no_lease_from_before_a_closure_passes_a_fence_or_pins_until_its_keys_are_reopened(hub, alice):
    async def override(name):
        tenure = Tenure(purpose="PURPOSE_MAINTENANCE", override_reason="to look at it")
        return (await change(hub.admin, acquire=Acquire(booking=booking_need(name), tenure=tenure))).lease

    booked, earlier = (await book(alice, "bed-c")).lease, await override("bed-a")
    door, broker = (await hub.service(Service.ORCHESTRATOR)).leases, {"name": "rack", "is_broker": True}
    pin = partial(door.PinKeys, lease_id=booked.lease_id, holder="alice", pin_id="from before", lab_host=broker)
    await pin()
    await close(hub)
    for user, lease in ((alice, booked), (hub.admin, earlier)):
        with pytest.raises(errors.KeyFrozen, match="is closed"):
            await user.leases.CheckFence(lease_id=lease.lease_id)
        with pytest.raises(errors.KeyFrozen, match="is closed"):
            await (await hub.service(Service.DISPATCH, user)).leases.PinKeys(lease_id=lease.lease_id, pin_id="job")
    with pytest.raises(errors.KeyFrozen, match="is closed"):
        await pin()
    await hub.admin.leases.CheckFence(lease_id=(await override("bed-b")).lease_id)
    await hub.admin.leases.ReopenLab(keys=booked.keys, reason="alice is on it")
    await pin()


async def test_a_waiter_is_served_when_the_lab_reopens(hub, alice):
    await close(hub)
    waiter = await queue_up(alice, "lock/licence")
    assert "is closed: the database was restored from a snapshot" in waiter.place.reason
    await hub.admin.leases.ReopenLab(reason="all clear")
    await waiter.granted()


async def test_one_bed_can_be_reopened_and_every_view_says_which(hub, alice):
    await close(hub)
    with pytest.raises(errors.LeaseUnavailable, match="is closed"):
        await book(alice, need=LB)
    devices = (await facts(alice, "bed-b")).result.facts.facts.devices
    await hub.admin.leases.ReopenLab(keys=[key for each in devices for key in each.keys], reason="nobody is on it")

    searched, shown = await search(alice, need=LB), await facts(alice, "bed-a")
    for rows in (searched.result.search.beds, (await alice.orchestrator.ListBeds()).beds):
        assert [row.bed for row in rows if row.availability != api.AVAILABILITY_FROZEN] == ["bed-b"]
    assert "restored from a snapshot" in shown.result.facts.status.reason
    # Someone on another bed may have any address, and an IPv6 subnet is too large to look through.
    for addresses in (1, {"2001:db8:a::/64": 1}):
        with pytest.raises(errors.LeaseUnavailable, match="is closed"):
            await book(alice, need=LB, addresses=addresses)
    assert (await book(alice, need=LB)).lease.label == "bed-b"

    await close(hub)
    assert not (await alice.leases.ListKeys()).closure.reopened_keys
    await hub.admin.leases.ReopenLab(reason="all clear")
    for run in (searched, shown):
        assert (await alice.orchestrator.ReplayRun(run_id=run.run_id)).identical


async def test_an_ordinary_role_notices_a_restore_into_the_same_database(database_url):
    role = urlsplit(database_url).path[1:]
    query(database_url, f"CREATE ROLE {role} LOGIN PASSWORD 'ordinary'")
    query(database_url, f"GRANT CREATE ON DATABASE {role} TO {role}")
    url = urlsplit(database_url)._replace(netloc=f"{role}:ordinary@{urlsplit(database_url).netloc.partition('@')[2]}")
    for is_restored in (False, True):
        async with running_hub(url.geturl(), Service.LEASES) as hub:
            assert await is_closed(hub) == is_restored
        restore(url.geturl(), url.geturl(), "--clean")


async def test_a_running_hub_closes_at_a_failover_unless_replication_is_declared_synchronous():
    with reachable_folder() as folder, Ports() as ports, ExitStack() as stack:
        primary, (first, second) = Cluster(folder, folder / "log", {"fsync": "off"}), (ports.any(), ports.any())
        primary.start(first)
        stack.callback(primary.stop)
        query(primary.url(first), "CREATE DATABASE declared")
        url = (
            primary.url(first).replace(f":{first}/", f":{first},127.0.0.1:{second}/") + "&target_session_attrs=primary"
        )
        async with (
            running_hub(url, *SERVICES) as hub,
            running_hub(url.replace("/postgres?", "/declared?"), Service.LEASES, synchronous_replication=True) as other,
        ):
            await publish(hub, LAB)
            standby = await asyncio.to_thread(start_standby, folder, primary.url(first), folder / "standby", second)
            stack.callback(standby.stop)
            await_replay(primary.url(first), standby.url(second))
            standby.stop()
            await book(hub.admin, "bed-a")
            await asyncio.to_thread(primary.stop)
            standby.start(second)
            promote(standby.url(second))

            lost = (errors.Unavailable, errors.OutcomeUnknown)
            await eventually(lambda: is_closed(hub), "the hub to notice", ignoring=lost)
            assert not (await hub.admin.leases.ListLeases()).leases
            await eventually(lambda: facts(hub.admin, "bed-a"), "the other services", ignoring=lost)
            with pytest.raises(errors.LeaseUnavailable, match="closed: the database failed over"):
                await book(hub.admin, "bed-a")
            await eventually(lambda: acquire(other.admin, "lock/a", request_id="a"), "a grant", ignoring=lost)
