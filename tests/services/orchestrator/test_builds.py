"""Builds and addresses in use, from dispatch's findings to searches, bookings and replays."""

import asyncio
import shutil
from importlib.resources import files

import pytest

from bedkeeper import errors
from bedkeeper.api.inventory.v1 import bed_pb2 as api
from bedkeeper.api.orchestrator.v1.run_pb2 import Acquire
from bedkeeper_common.callers import Service
from bedkeeper_common.database import connect
from bedkeeper_common.migrations import migrate
from bedkeeper_common.settings import DatabaseSettings
from bedkeeper_inventory import plans, store
from tests.support.booking import (
    addresses_of,
    bed,
    book,
    booking_need,
    change,
    device,
    facts,
    manifest_of,
    publish,
    release,
    search,
)
from tests.support.hub import running_hub

NET = "192.0.2.0/24"


def on(name, build="OLD", host=1, **fields):
    return bed(name, device("lb", build=build, ipv4=[f"192.0.2.{host}/24"]), **fields)


def sharing(build="OLD"):
    beds = (bed(name, device("pc", "client"), uses=["lb"]) for name in "ab")
    return manifest_of(*beds, shared=[device("lb", build=build)])


@pytest.fixture
async def hub(migrated_url):
    async with running_hub(migrated_url, Service.LEASES, Service.INVENTORY, Service.ORCHESTRATOR) as hub:
        await publish(hub, manifest_of(on("a"), on("b", "OTHER", 2)))
        hub.dispatch = await hub.service(Service.DISPATCH)
        yield hub


async def record(hub, build=None, addresses=None, name="a", **fields):
    builds = {"lb": api.Observation(values=[build])} if build else {}
    seen = {"lb": api.Observation(values=addresses)} if addresses else {}
    await hub.dispatch.beds.RecordFindings(bed=name, builds=builds, addresses=seen, **fields)


async def version(hub):
    return (await hub.dispatch.beds.GetBuildNames()).observations_version


async def build_of(hub, name="a"):
    """As a search with no build, the list and the bed's own page all give it."""
    [searched] = [row.build for row in (await search(hub.admin)).result.search.beds if row.bed == name]
    [listed] = [row.build for row in (await hub.admin.orchestrator.ListBeds()).beds if row.bed == name]
    assert searched == listed == (await hub.admin.orchestrator.GetBed(bed=name)).status.build
    source = api.BuildSource.Name(listed.source).removeprefix("BUILD_SOURCE_").lower()
    return " ".join([*listed.builds, source, *["drift"] * listed.drift])


async def wait_for(hub, name="", **wanted):
    acquire = Acquire(booking=booking_need(name, **wanted), wait={})
    waiting = asyncio.create_task(change(await hub.add_user("bob"), acquire=acquire))
    await place_of(hub, waiting)
    return waiting


async def place_of(hub, waiting):
    while not (waiters := (await hub.admin.leases.ListWaiters()).waiters):
        assert not waiting.done(), waiting.result()
    return waiters[0]


async def test_publishing_a_new_build_ends_the_observation_but_not_in_a_replay(hub):
    await record(hub, "OLD")
    before = await book(hub.admin, build="OLD")
    await release(hub.admin, before)
    await publish(hub, manifest_of(on("a", "NEW")), dry_run=True)
    assert await build_of(hub) == "OLD observed"
    await publish(hub, manifest_of(on("a", "NEW")))
    with pytest.raises(errors.NoMatchingBed, match=r"carries NEW \(declared\)"):
        await book(hub.admin, build="OLD")
    [lb] = (await book(hub.admin)).run.result.booking.devices
    assert (lb.build, lb.observed_build.values, lb.observed_build.stale) == ("NEW", ["OLD"], True)
    assert (await hub.admin.orchestrator.ReplayRun(run_id=before.run.run_id)).identical


async def test_an_attempt_is_withdrawn_alone_and_late_requests_change_nothing(hub):
    began = await version(hub)
    await record(hub, changing=["lb"], attempt="1")
    await record(hub, "OLD", read_after=began)
    assert await build_of(hub) == "unknown"
    await record(hub, changing=["lb"], attempt="2")
    await record(hub, unchanged=["lb"], attempt="2")
    assert await build_of(hub) == "unknown"

    await record(hub, "NEW", attempt="1", upgraded_to="NEW", read_after=await version(hub))
    await record(hub, changing=["lb"], attempt="3")
    await record(hub, unchanged=["lb"], attempt="3")
    for late in "123":
        await record(hub, changing=["lb"], attempt=late)
    await record(hub, "OLD", read_after=began)
    assert await build_of(hub) == "NEW observed"

    began = await version(hub)
    await publish(hub, manifest_of(on("a", "NEWER")))
    await record(hub, "NEW", read_after=began)
    assert await build_of(hub) == "NEWER declared"


async def test_a_shared_device_has_one_build(hub):
    await publish(hub, sharing())
    await record(hub, "NEW", shared_devices=["LB"])
    assert await build_of(hub, "b") == "NEW observed drift"
    await record(hub, name="b", changing=["lb"], attempt="1", shared_devices=["lb"])
    assert await build_of(hub) == "unknown"


async def test_an_address_in_use_is_handed_out_by_no_bed_until_it_is_seen_gone(hub):
    held = await book(hub.admin, "a", addresses={NET: 1})
    assert addresses_of(held) == ["192.0.2.3"]
    await record(hub, addresses=["192.0.2.1/24", "192.0.2.3/24"])
    resumed = await hub.admin.orchestrator.RecheckRun(run_id=held.run.run_id)
    assert resumed.booking.addresses == held.run.result.booking.addresses
    await release(hub.admin, held)
    await record(hub, changing=["lb"], attempt="1")

    found = (await facts(hub.admin, "b", ["192.0.2.3"])).result.facts
    [subnet], [resolved] = found.facts.subnets, found.resolutions
    assert (subnet.first_free, [(each.address, each.device) for each in subnet.in_use]) == (
        "192.0.2.4",
        [("192.0.2.3", "a/lb")],
    )
    assert (resolved.kind, resolved.device) == (api.ADDRESS_KIND_IN_USE, "a/lb")
    assert addresses_of(await book(hub.admin, "b", addresses={NET: 1})) == ["192.0.2.4"]
    await record(hub, addresses=["192.0.2.1/24"])
    assert addresses_of(await book(hub.admin, "a", addresses={NET: 1})) == ["192.0.2.3"]
    with pytest.raises(errors.InvalidArgument, match="port1"):
        await record(hub, addresses=["port1"])


@pytest.mark.parametrize(
    ("meanwhile", "words"),
    [
        ({"build": "NEW"}, "carries NEW"),
        ({"changing": ["lb"], "attempt": "1"}, "unknown build"),
    ],
)
async def test_a_waiter_is_not_given_what_has_changed_while_it_waited(hub, meanwhile, words):
    held, waiting = await book(hub.admin, "a"), await wait_for(hub, "a", build="OLD")
    await record(hub, **meanwhile)
    await release(hub.admin, held)
    with pytest.raises(errors.ManifestChanged, match=words):
        await waiting


async def test_a_waiter_gets_its_bed_with_an_added_device_and_another_address(hub):
    held, waiting = await book(hub.admin, "a"), await wait_for(hub, "a", build="OLD", addresses={NET: 1})
    await publish(hub, manifest_of(bed("a", *on("a")["devices"], device("pc", "client")), on("b", "OTHER", 2)))
    await record(hub, addresses=["192.0.2.3"])
    await release(hub.admin, held)
    booked = await waiting
    assert ({"bed/a/lb", "bed/a/pc"} < set(booked.lease.keys), addresses_of(booked)) == (True, ["192.0.2.4"])
    assert (await hub.admin.orchestrator.ReplayRun(run_id=booked.run.run_id)).identical


async def test_a_waiter_whose_bed_has_changed_keeps_its_deadline_and_waits_for_another(hub):
    await record(hub, "OLD", name="b")
    first, second = await book(hub.admin, "a"), await book(hub.admin, "b")
    waiting = await wait_for(hub, build="OLD")
    before = await place_of(hub, waiting)
    await record(hub, "NEW")
    await release(hub.admin, first)
    after = await place_of(hub, waiting)
    assert (after.queued_at, after.deadline) == (before.queued_at, before.deadline)
    await release(hub.admin, second)
    assert (await waiting).lease.label == "b"


async def test_a_holder_that_resumes_on_an_unknown_build_is_told(hub):
    held = await book(hub.admin, "a", build="OLD")
    await record(hub, changing=["lb"], attempt="1")
    with pytest.raises(errors.ManifestChanged, match="unknown build"):
        await hub.admin.orchestrator.RecheckRun(run_id=held.run.run_id)


async def test_only_a_reading_that_changes_something_drops_the_plans(hub, monkeypatch):
    planned, compute = [], plans._plan
    monkeypatch.setattr(plans, "_plan", lambda *arguments: planned.append(1) or compute(*arguments))

    async def plan():
        answer = await hub.dispatch.beds.PlanBooking(booking=booking_need(build="OLD"))
        return [each.label for each in answer.alternatives.alternatives], len(planned)

    assert await plan() == (["a"], 1)
    for _ in range(2):
        await record(hub, "OLD", ["192.0.2.1/24"])
        assert await plan() == (["a"], 1)
    await record(hub, "OLD", name="b")
    assert await plan() == (["a", "b"], 2)


async def test_findings_that_a_failover_has_lost_do_not_live_on_in_a_cache(hub):
    await record(hub, "NEW")
    lost = await version(hub)
    assert await build_of(hub) == "NEW observed drift"
    await (await hub.sql()).execute("DELETE FROM inventory.findings")
    await record(hub, "OTHER", name="b")
    assert (await build_of(hub), await version(hub) > lost) == ("OLD declared", True)


async def test_findings_from_the_first_release_keep_a_true_meaning(postgres, tmp_path):
    (tmp_path / "migrations").mkdir()
    shutil.copy(files("bedkeeper_inventory") / "migrations/0001_create_documents.sql", tmp_path / "migrations")
    url = await asyncio.to_thread(postgres.new_database)
    users = [bed(name, device("pc", "client"), uses=["lb"]) for name in ("c", "d")]

    def lab(flashed):
        beds = [on("flashed", flashed), on("seen", host=2), on("attempted", host=3), *users]
        return manifest_of(*beds, shared=[device("lb", build="OLD")])

    history = [
        lab("OLD"),
        ("build", "flashed", "SEEN"),
        ("build", "seen", "SEEN"),
        ("build", "attempted", "SEEN"),
        ("changing", "attempted"),
        ("build", "d", "EARLIER"),
        ("build", "c", "SEEN"),
        lab("NEW"),
        lab("OLD"),
    ]
    async with connect(DatabaseSettings(database_url=url), "inventory") as database:
        await migrate(database, tmp_path)
        async with database.writing() as connection:
            for serial, step in enumerate(history):
                if isinstance(step, bytes):
                    digest = await connection.fetchval("SELECT encode(sha256($1), 'hex')", step)
                    await store.add(connection, store.DocumentVersion(name="beds", digest=digest), step)
                else:
                    seen = api.Observation(values=step[2:]).SerializeToString()
                    add = "INSERT INTO inventory.findings VALUES ($1, $2, $3, 'lb', $4)"
                    await connection.execute(add, serial, *step[:2], seen)
            seen_at = await connection.fetchval("SELECT found_at FROM inventory.findings WHERE subject = 'seen'")

    async with running_hub(url, Service.LEASES, Service.INVENTORY, Service.ORCHESTRATOR) as hub:
        builds = [await build_of(hub, name) for name in ("flashed", "seen", "attempted", "d")]
        assert builds == ["OLD declared", "SEEN observed drift", "unknown", "SEEN observed drift"]
        [lb] = (await hub.admin.orchestrator.GetBed(bed="seen")).facts.devices
        assert lb.observed_build.observed_at.ToDatetime(seen_at.tzinfo) == seen_at
