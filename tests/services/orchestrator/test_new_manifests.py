"""A new manifest never lets a second party onto hardware that is held, frozen or pinned."""

import asyncio

import pytest

from bedkeeper import errors
from bedkeeper.api.leases.v1.lease_pb2 import Tenure
from bedkeeper.api.orchestrator.v1.run_pb2 import Acquire
from bedkeeper_common.callers import Service
from tests.support.booking import bed, book, booking_need, change, device, facts, manifest_of, publish, release
from tests.support.leasing import HOUR, changes_held_up, current, held_keys, pass_time
from tests.support.waiting import eventually

LB = device("lb0", ipv4=["192.0.2.10/26"])
PSU = device("psu", "supply", connection={"broker": "rack", "serial": "/dev/ttyUSB0"})
SCOPE = device("scope", "scope")
OWN = ["bed/a/lb0", "bed/a/psu"]
OTHER = bed("b", device("c0", "client"))


@pytest.fixture(autouse=True)
async def two_beds(hub):
    await publish(hub, manifest_of(bed("a", LB, PSU), OTHER))
    yield
    audit = await hub.admin.leases.AuditLeases()
    assert [*audit.differing_keys, *audit.differing_lease_ids] == []


async def maintain(hub, name="a", override="", **wanted):
    tenure = Tenure(purpose="PURPOSE_MAINTENANCE", override_reason=override)
    return await change(hub.admin, acquire=Acquire(booking=booking_need(name, **wanted), tenure=tenure))


async def frozen(hub, _):
    await hub.admin.leases.FreezeKeys(keys=OWN, reason="burnt fuse")
    return lambda: hub.admin.leases.ThawKeys(keys=OWN, reason="mended")


async def maintained(hub, _):
    booked = await maintain(hub)
    return lambda: release(hub.admin, booked)


async def held(_, alice):
    booked = await book(alice, "a")
    return lambda: release(alice, booked)


async def pinned_by_a_job(hub, alice):
    booked, dispatch = await book(alice, "a"), await hub.service(Service.DISPATCH, alice)
    await dispatch.leases.PinKeys(lease_id=booked.lease.lease_id, pin_id="job")
    await release(alice, booked)
    return lambda: dispatch.leases.UnpinKeys(pin_id="job")


async def yielded(hub, alice, **wanted):
    """Alice's lease, suspended, and the maintenance that it gave way to."""
    booked, asking = await book(alice, "a"), asyncio.create_task(maintain(hub, **wanted))
    await give_way(alice, booked.lease)
    return booked, await asking


async def give_way(alice, lease):
    async def is_asked():
        return (await current(alice, lease)).HasField("hand_over")

    await eventually(is_asked, "the request to yield")
    await alice.leases.YieldLease(lease_id=lease.lease_id)


@pytest.mark.parametrize("mark", [frozen, maintained, held, pinned_by_a_job])
async def test_a_mark_on_a_whole_bed_covers_a_device_that_is_added_until_it_ends(hub, alice, bob, mark):
    end = await mark(hub, alice)
    published = await publish(hub, manifest_of(bed("a", LB, PSU, SCOPE), OTHER))
    assert "cover bed/a/scope." in published.warnings[0].message
    with pytest.raises(errors.Busy):
        await book(bob, need={"scope": 1})
    await end()
    assert (await book(bob, need={"scope": 1})).lease.keys == ["bed/a/scope"]


async def test_a_whole_booking_covers_a_new_shared_device_and_one_that_becomes_exclusive(hub, alice):
    await publish(hub, manifest_of(bed("a", LB, SCOPE | {"access": "time-shared"})))
    booked = await book(alice, "a")
    await publish(hub, manifest_of(bed("a", LB, SCOPE, uses=["oven"]), shared=[device("oven", "oven")]))
    assert (await current(alice, booked.lease)).keys == ["bed/a/lb0", "bed/a/scope", "shared/oven"]
    await alice.leases.CheckFence(lease_id=booked.lease.lease_id)


async def test_a_device_of_a_whole_booking_that_becomes_shared_stays_the_holder_s(hub, alice, bob):
    await book(alice, "a")
    await publish(hub, manifest_of(bed("a", LB, uses=["psu"]), OTHER | {"uses": ["psu"]}, shared=[PSU]))
    with pytest.raises(errors.LeaseUnavailable, match="held by alice"):
        await book(bob, "b")


async def test_a_booking_of_part_of_a_bed_covers_nothing_more(hub, alice, bob):
    await book(alice, "a", need={"supply": 1})
    assert not (await publish(hub, manifest_of(bed("a", LB, PSU, SCOPE), OTHER))).warnings
    await book(bob, need={"scope": 1})


async def test_maintenance_that_expires_freezes_what_it_added(hub, bob, sql):
    await maintain(hub)
    await publish(hub, manifest_of(bed("a", LB, PSU, SCOPE), OTHER))
    await pass_time(sql, 3 * HOUR)
    with pytest.raises(errors.LeaseUnavailable, match="half wired"):
        await book(bob, need={"scope": 1})


@pytest.mark.parametrize("need", [{}, {"supply": 1}])
async def test_a_holder_that_yielded_resumes_with_what_maintenance_added(hub, alice, bob, need):
    booked, maintenance = await yielded(hub, alice, need=need)
    await publish(hub, manifest_of(bed("a", LB, PSU, SCOPE), OTHER))
    with pytest.raises(errors.Busy):
        await book(bob, need={"scope": 1})
    await release(hub.admin, maintenance)
    await alice.leases.CheckFence(lease_id=booked.lease.lease_id, keys=["bed/a/scope"])
    again = await alice.orchestrator.RecheckRun(run_id=booked.run.run_id)
    assert [each.name for each in again.booking.devices] == ["lb0", "psu", "scope"]


RENAMED = {
    "the bed": manifest_of(bed("z", LB, PSU), OTHER),
    "a device to another bed": manifest_of(bed("a", LB), bed("b", *OTHER["devices"], PSU)),
    "all about a device": manifest_of(bed("a", LB), OTHER, bed("z", device("source", "power"))),
    "two beds swapped": manifest_of(bed("b", LB, PSU), bed("a", *OTHER["devices"])),
    "a connection to a device that exists": manifest_of(
        bed("a", LB, device("psu", "supply")),
        bed("b", device("c0", "client", connection={"broker": "RACK", "visa": "ASRL/dev/ttyUSB0::INSTR"})),
    ),
    "an address to a device that exists": manifest_of(
        bed("a", device("lb0"), PSU), bed("b", device("c0", "client", ipv4=["192.0.2.10/26"]))
    ),
}


@pytest.mark.parametrize("mark", [frozen, held, pinned_by_a_job])
async def test_hardware_in_use_cannot_be_given_another_name(hub, alice, mark):
    end, before = await mark(hub, alice), await held_keys(alice)
    for content in RENAMED.values():
        for dry_run in (True, False):
            with pytest.raises(errors.LeaseUnavailable, match=r"^bed/a/\w+ is (frozen|held|pinned).* same hardware"):
                await publish(hub, content, dry_run=dry_run)
    assert await held_keys(alice) == before
    await end()
    for content in RENAMED.values():
        await publish(hub, content)


@pytest.mark.parametrize("mark", [frozen, held])
@pytest.mark.parametrize("copy", [[OTHER, bed("z", LB)], [bed("b", *OTHER["devices"], LB)]], ids=["new bed", "moved"])
async def test_hardware_in_use_cannot_be_renamed_by_a_copy_and_then_a_drop(hub, alice, mark, copy):
    copied, dropped = manifest_of(bed("a", LB, PSU), *copy), manifest_of(bed("a", PSU), *copy)
    for step in (copied, dropped):
        end = await mark(hub, alice)
        with pytest.raises(errors.LeaseUnavailable, match=r"^bed/a/lb0 is (frozen|held).* same hardware"):
            await publish(hub, step)
        await end()
        await publish(hub, step)


async def test_addresses_that_name_no_one_device_can_be_used_again_while_a_bed_is_held(hub, alice):
    router = device("r0", "router", ipv6=["fe80::1/64"])
    isolated = [bed("a", LB, PSU, router), OTHER, bed("twin", LB)]
    await publish(hub, manifest_of(*isolated))
    await book(alice, "a")
    await publish(hub, manifest_of(*isolated, bed("third", LB, router)))


async def test_a_held_device_cannot_be_given_channels(hub, alice):
    await book(alice, "a", need={"supply": 1})
    with pytest.raises(errors.LeaseUnavailable, match=r"bed/a/psu is held by alice.* bed/a/psu/ch0"):
        await publish(hub, manifest_of(bed("a", LB, PSU | {"channels": ["ch0", "ch1"]}), OTHER))


async def test_a_held_device_may_be_dropped_and_put_back_but_not_added_under_another_name(hub, alice, bob):
    await book(alice, "a")
    await publish(hub, manifest_of(OTHER))
    with pytest.raises(errors.LeaseUnavailable, match="same hardware"):
        await publish(hub, RENAMED["the bed"])
    await publish(hub, manifest_of(bed("a", LB, PSU, SCOPE), OTHER))
    with pytest.raises(errors.LeaseUnavailable, match="held by alice"):
        await book(bob, need={"scope": 1})


async def test_under_maintenance_a_rename_carries_over_the_lease_that_yielded_and_the_freeze(hub, alice, bob):
    booked, maintenance = await yielded(hub, alice)
    await hub.admin.leases.FreezeKeys(keys=OWN, reason="burnt fuse")
    await publish(hub, RENAMED["the bed"])
    await release(hub.admin, maintenance)
    assert "burnt fuse" in (await facts(bob, "z")).result.facts.status.reason
    await hub.admin.leases.ThawKeys(keys=["bed/z/lb0"], reason="mended")
    await alice.leases.CheckFence(lease_id=booked.lease.lease_id, keys=["bed/z/lb0", "bed/z/psu"])
    with pytest.raises(errors.LeaseUnavailable, match="held by alice"):
        await book(bob, "z")


NEW_NAMES = {
    "the bed": (RENAMED["the bed"], "z"),
    "the bed, beside a new one": (manifest_of(bed("Z", LB, PSU), OTHER, bed("y", SCOPE)), "Z"),
    "all about the bed": (manifest_of(bed("z", SCOPE), OTHER), "z"),
    "two beds swapped": (RENAMED["two beds swapped"], "b"),
    "one of two new beds": (manifest_of(bed("y", SCOPE), bed("z", SCOPE), OTHER), "a"),
    "one device": (RENAMED["a device to another bed"], "a"),
    "a copy": (manifest_of(bed("a", LB, PSU), OTHER, bed("z", LB)), "a"),
}


@pytest.mark.parametrize(("content", "name"), NEW_NAMES.values(), ids=NEW_NAMES)
async def test_leases_take_the_new_name_of_their_bed_where_it_can_be_told(hub, alice, content, name):
    booked, maintenance = await yielded(hub, alice)
    await publish(hub, content, dry_run=True)
    assert (await current(alice, booked.lease)).label == "a"
    await publish(hub, content)
    assert (await release(hub.admin, maintenance)).lease.label == name
    [resumed] = (await alice.leases.ListLeases(labels=[name])).leases
    assert (resumed.lease_id, resumed.state) == (booked.lease.lease_id, booked.lease.state)


async def test_a_lease_of_two_beds_follows_the_rename_of_one_and_back(hub, alice):
    booked, maintenance = await book(alice, "a", other_beds=["b"]), asyncio.create_task(maintain(hub))

    async def parts():
        lease = await current(alice, booked.lease)
        return lease.label, [(part.label, part.keys[-1]) for part in lease.parts]

    await give_way(alice, booked.lease)
    await maintenance
    await publish(hub, RENAMED["the bed"])
    assert await parts() == ("z", [("z", "bed/z/psu"), ("b", "bed/b/c0")])
    await publish(hub, manifest_of(bed("a", LB, PSU), OTHER))
    assert await parts() == ("a", [("a", "bed/z/psu"), ("b", "bed/b/c0")])


async def test_a_rename_that_a_brokers_pin_is_in_the_way_of_says_so(hub, alice):
    booked, door = await book(alice, "a"), (await hub.service(Service.ORCHESTRATOR)).leases
    broker = {"name": "rack", "is_broker": True}
    await door.PinKeys(lease_id=booked.lease.lease_id, holder="alice", lab_host=broker, pin_id="live", keys=OWN[1:])
    with pytest.raises(errors.LeaseUnavailable, match=r"bed/a/psu is pinned by .*rack, and is held by alice"):
        await publish(hub, manifest_of(bed("a", LB, PSU | {"name": "second"}), OTHER))


async def test_maintenance_cannot_rename_what_is_pinned_or_owed_to_a_lease_that_it_did_not_take(hub, alice):
    _, maintenance = await yielded(hub, alice, need={"supply": 1})
    with pytest.raises(errors.LeaseUnavailable, match="bed/a/lb0 is owed to a lease that has yielded"):
        await publish(hub, manifest_of(bed("a", PSU), OTHER, bed("z", LB)))
    door, broker = (await hub.service(Service.ORCHESTRATOR)).leases, {"name": "rack", "is_broker": True}
    await door.PinKeys(lease_id=maintenance.lease.lease_id, holder="admin", lab_host=broker, pin_id="live")
    with pytest.raises(errors.LeaseUnavailable, match="nothing has it pinned"):
        await publish(hub, RENAMED["a device to another bed"])


async def test_a_dry_run_covers_nothing(hub, alice):
    await book(alice, "a")
    assert (await publish(hub, manifest_of(bed("a", LB, PSU, SCOPE), OTHER), dry_run=True)).warnings
    assert await held_keys(alice) == OWN


@pytest.mark.parametrize("first", ["booking", "publish"])
async def test_a_booking_that_races_with_a_publish_gets_the_bed_as_it_now_is(hub, alice, bob, sql, first):
    if first == "publish":  # Planned by the old manifest, and granted once the new one is out.
        published, plan = asyncio.Event(), hub.apps[Service.ORCHESTRATOR].servicers
        [granting] = [servicer._runs.granting for name, servicer in plan.items() if name.name == "OrchestratorService"]
        acquire = granting._acquire

        async def late(*arguments):
            if not published.is_set():
                await publish(hub, RENAMED["the bed"])
                published.set()
            return await acquire(*arguments)

        granting._acquire = late
        assert (await book(alice, need={"supply": 1})).lease.keys == ["bed/z/psu"]
    else:
        async with changes_held_up(sql) as until_waiting:
            booking = asyncio.create_task(book(alice, "a"))
            await until_waiting(1)
            await publish(hub, manifest_of(bed("a", LB, PSU, SCOPE), OTHER))
        assert (await booking).lease.keys == [*OWN, "bed/a/scope"]
    with pytest.raises(errors.LeaseUnavailable, match="held by alice"):
        await book(bob, need={"supply": 1})
