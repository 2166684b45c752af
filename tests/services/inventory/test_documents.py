import asyncio
import hashlib
import json
from dataclasses import replace

import pytest
import yaml

from bedkeeper import errors
from bedkeeper_common.callers import Service
from bedkeeper_definitions.files import template
from bedkeeper_inventory import catalog
from tests.support.booking import LAB, SAMPLES, bed, device, manifest_of, publish
from tests.support.hub import running_hub

EXPORT = (SAMPLES / "gateway-export.json").read_bytes()


@pytest.fixture
async def hub(migrated_url):
    async with running_hub(migrated_url, Service.LEASES, Service.INVENTORY) as hub:
        yield hub


async def content(hub, reference="beds"):
    return (await hub.admin.documents.GetDocument(reference=reference)).content


async def through_another_replica(hub, actor):
    channel = await hub.connect(await hub.start(Service.INVENTORY))
    return replace(actor, channels={Service.INVENTORY: channel})


async def test_a_name_is_a_pointer_with_a_history(hub):
    documents = hub.admin.documents
    for text in (b"\xff one", b"two", b"two", b"\xff one"):
        published = await documents.PublishDocument(name="doc:Plan", content=text)
        assert published.version.digest == hashlib.sha256(text).hexdigest()
    history = (await documents.ListDocumentVersions(name="plan")).versions
    assert [(each.size, each.published_by) for each in history] == [(5, "admin"), (3, "admin"), (5, "admin")]
    assert await content(hub, "doc:plan") == b"\xff one"
    assert await content(hub, f"doc:plan@{history[1].digest}") == b"two"
    assert (await documents.ListDocuments()).versions == history[:1]
    with pytest.raises(errors.NotFound):
        await content(hub, f"doc:other@{history[1].digest}")


async def test_a_dry_run_and_a_stale_expectation_change_nothing(hub):
    first = await publish(hub, LAB)
    assert (await publish(hub, manifest_of(), dry_run=True)).previous_digest == first.version.digest
    with pytest.raises(errors.DocumentChanged):
        await publish(hub, manifest_of(), expected_digest="0" * 64)
    assert await content(hub) == LAB
    await publish(hub, manifest_of(), expected_digest=first.version.digest)
    assert await content(hub) == manifest_of()


async def test_a_late_repeat_does_not_put_an_old_version_back(hub):
    first = await publish(hub, LAB, request_id="r")
    await publish(hub, manifest_of())
    assert await publish(hub, LAB, request_id="r", held_keys=["bed/x/y"]) == first
    assert await content(hub) == manifest_of()
    with pytest.raises(errors.RequestIdReused):
        await publish(hub, manifest_of(), request_id="r")


async def test_every_problem_is_listed_even_when_an_error_has_no_room(hub):
    broken = manifest_of(*(bed(f"床/{n}") for n in range(500)))
    with pytest.raises(errors.InvalidDocument) as refusal:
        await publish(hub, broken)
    assert refusal.value.metadata["problem_count"] == "500"
    assert len((await hub.admin.documents.CheckDocument(name="beds", content=broken)).problems) == 500


async def test_a_document_past_the_limit_is_refused(hub):
    with pytest.raises(errors.LimitExceeded, match="32 MiB"):
        await hub.admin.documents.PublishDocument(name="plan", content=bytes(32 * 1024 * 1024 + 1))


async def test_an_import_makes_the_first_manifest_and_a_repeat_changes_nothing(hub):
    first = await publish(hub, EXPORT, import_bed="bed-e")
    assert (first.changes[0], [each.pointer for each in first.warnings]) == ("+ bed bed-e", ["/topology/devices/1"])
    again = await publish(hub, EXPORT, import_bed="BED-E")
    assert (again.version, again.changes) == (first.version, [])
    assert b"_mask_assumed" not in await content(hub)


async def test_an_import_updates_only_what_the_export_carries(hub):
    await publish(hub, LAB)
    export = {"devices": [{"name": "LB0", "type": "load-balancer", "ipv4": ["192.0.2.11/26", "192.0.2.74/26"]}]}
    imported = await publish(hub, json.dumps(export).encode(), import_bed="bed-a")
    assert imported.changes == ["- address of lb0: 192.0.2.10/26", "+ address of lb0: 192.0.2.11/26"]
    assert yaml.safe_load(await content(hub)) == yaml.safe_load(LAB.replace(b"192.0.2.10/26", b"192.0.2.11/26"))


async def test_an_import_leaves_a_bed_alone_that_shares_its_devices_through_an_alias(hub):
    shared = "[{name: d, type: dut, installed: {build: 10.10}}]"
    await publish(
        hub,
        f"schema: test-bed-manifest@1\nbeds: [{{name: a, devices: &d {shared}}}, {{name: b, devices: *d}}]".encode(),
    )
    await publish(hub, b'{"devices": [{"name": "d", "type": "server"}]}', import_bed="a")
    beds = yaml.load(await content(hub), yaml.BaseLoader)["beds"]
    assert [(each["devices"][0]["type"], each["devices"][0]["installed"]["build"]) for each in beds] == [
        ("server", "10.10"),
        ("dut", "10.10"),
    ]


async def test_a_json_manifest_stays_json_after_an_import(hub):
    connection = {"broker": "rack", "serial": "/dev/ttyS0", "baud": 9600, "_echo": True}
    await publish(hub, manifest_of(bed("a", device("d", connection=connection))))
    await publish(hub, EXPORT, import_bed="bed-e")
    assert json.loads(await content(hub))["beds"][0]["devices"][0]["connection"] == connection


async def test_an_import_s_problems_point_into_the_export(hub):
    await publish(hub, LAB)
    broken = EXPORT.replace(b"203.0.113.70/24", b"203.0.113.70").replace(b"tap1", b"ROUTERA").replace(b"http", b"ftp")
    broken = broken.replace(b'"_mask_assumed": true', b'"_mask_assumed": false')
    with pytest.raises(errors.InvalidDocument) as refusal:
        await publish(hub, broken, import_bed="bed-e")
    pointers = [violation.pointer for violation in refusal.value.violations]
    assert pointers == ["/topology/devices/2/name", "/topology/devices/3/ipv4/1", "/services/0/proto"]
    assert await content(hub) == LAB


async def test_imports_at_once_on_two_replicas_lose_no_bed(hub):
    admins = [hub.admin, await through_another_replica(hub, hub.admin)]
    await asyncio.gather(
        *(admins[n % 2].documents.PublishDocument(name="beds", content=EXPORT, import_bed=f"b{n}") for n in range(10))
    )
    assert sorted(each["name"] for each in yaml.safe_load(await content(hub))["beds"]) == [f"b{n}" for n in range(10)]


async def test_a_manifest_is_parsed_once_per_digest(hub, monkeypatch):
    await publish(hub, LAB)
    parsed, read = [], catalog.read_manifest
    monkeypatch.setattr(catalog, "read_manifest", lambda *arguments: parsed.append(1) or read(*arguments))
    here = await hub.service(Service.ORCHESTRATOR)
    elsewhere = await through_another_replica(hub, here)
    await asyncio.gather(*(actor.beds.PlanBooking() for actor in (here, elsewhere) for _ in range(10)))
    assert len(parsed) == 1


async def test_an_executors_definition_is_checked_when_it_is_published(hub):
    await hub.admin.documents.PublishDocument(name="gateway", content=template("cexg"))
    with pytest.raises(errors.InvalidDocument, match="/credential"):
        await hub.admin.documents.PublishDocument(name="gateway", content=template("cexg").replace(b"${secret:", b"{"))


async def define(hub, name, target):
    definition = template("bedkeeper").replace(b"https://gateway.example:7450/mcp", target.encode())
    return await hub.admin.documents.PublishDocument(name=name, content=definition)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("https://jump.example/mcp", "https://JUMP.example.:443//x/../%6Dcp/#top"),
        ("http://localhost:7450/mcp", "https://127.1:07450/mcp"),
        ("https://${secret:host}:${secret:port}/mcp",) * 2,
    ],
)
async def test_two_beds_cannot_have_one_gateway_whichever_document_comes_last(hub, one, other):
    first, second = (bed(name, device("lb0"), executor=f"{name}-gateway") for name in "ab")
    await publish(hub, manifest_of(first))
    await define(hub, "a-gateway", one)
    pinned = (await define(hub, "b-gateway", other)).version.digest
    with pytest.raises(errors.InvalidDocument, match="a and b would have the same gateway"):
        await publish(hub, manifest_of(first, second))
    await define(hub, "b-gateway", "https://jump.example/other")
    with pytest.raises(errors.InvalidDocument, match="same gateway"):
        await publish(hub, manifest_of(first, second | {"executor": f"b-gateway@{pinned}"}))
    await publish(hub, manifest_of(first, second))
    with pytest.raises(errors.InvalidDocument, match="a and b would have the same gateway"):
        await define(hub, "b-gateway", other)
