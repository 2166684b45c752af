"""The list of beds: its order, filters, pages and search."""

import pytest

from bedkeeper import errors
from bedkeeper.api.inventory.v1 import bed_pb2 as api
from bedkeeper.contract.natural_order import natural_key
from bedkeeper.resources.options import listing_of
from bedkeeper_inventory import ranking
from tests.support.booking import bed, book, device, manifest_of, publish


def racks(*numbers):
    return manifest_of(*(bed(f"Rack-{n}", device("lb0"), labels={"row": n % 2}) for n in numbers))


async def page(actor, size=100, token="", *, unknowns_last=False, **options):
    asked = listing_of(options)
    need = asked.need if asked.HasField("need") else None
    return await actor.orchestrator.ListBeds(
        page_size=size, page_token=token, filter=asked.filter, need=need, unknowns_last=unknowns_last
    )


async def listed(actor, **options):
    """The racks' numbers, from pages of two. Each page must also lead back to the one before it."""
    pages = [await page(actor, 2, **options)]
    while pages[-1].next_page_token:
        pages.append(await page(actor, 2, pages[-1].next_page_token, **options))
        assert len(pages[-2].beds) == 2
        assert (await page(actor, 2, pages[-1].previous_page_token, **options)).beds == pages[-2].beds
    return [int(row.bed.removeprefix("Rack-")) for each in pages for row in each.beds]


def test_names_sort_as_people_count():
    names = ["0", "9", "a", "rack", "rack-01", "rack-1", "Rack-2", "rack-2.9", "rack-2.10", "rack-100", "rack-b", "٣"]
    assert sorted(set(names), key=natural_key) == names


async def test_filters_cover_the_whole_lab_and_page_in_natural_order(hub, alice, bob):
    await publish(hub, racks(100, 2, 11, 1, 20, 3, 10))
    for actor, number in ((alice, 2), (bob, 10), (alice, 20), (alice, 100)):
        await book(actor, f"rack-{number}")
    await hub.admin.leases.FreezeKeys(keys=["bed/rack-11/lb0", "bed/rack-20/lb0"], reason="smoke")
    await hub.admin.orchestrator.ReportBed(bed="rack-100", reason="loose cable")
    await hub.admin.orchestrator.ReportBed(bed="rack-3", reason="loose cable")
    for options, numbers in (
        ({}, [1, 2, 3, 10, 11, 20, 100]),
        ({"name": "K-1"}, [1, 10, 11, 100]),
        ({"holder": "Alice"}, [2, 20, 100]),
        ({"holder": "alice", "name": "0", "state": "held"}, [100]),
        ({"holder": "nobody"}, []),
        ({"state": "frozen"}, [11, 20]),
        ({"state": "unhealthy"}, [3]),
        ({"state": ["free", "held"]}, [1, 2, 10, 100]),
        ({"health": "unhealthy"}, [3, 100]),
        ({"health": "not-checked"}, [1, 2, 10, 11, 20]),
        ({"where": "row=0", "holder": "alice"}, [2, 20, 100]),
    ):
        found = await listed(bob, **options)
        assert (sorted(found) if "where" in options else found) == numbers, options
    token = (await page(bob, 2)).next_page_token
    with pytest.raises(errors.InvalidArgument, match="another list or filter"):
        await page(bob, 2, token, state="free")
    with pytest.raises(errors.InvalidArgument, match="Choose among free, held, under-maintenance"):
        listing_of({"state": "busy"})
    with pytest.raises(errors.InvalidArgument, match="number 99"):
        await bob.orchestrator.ListBeds(filter={"states": [99]})


async def test_a_need_ranks_the_list_and_stores_no_run(hub, alice, bob):
    await publish(hub, racks(100, 2, 11, 4, 20, 10))
    await book(alice, "rack-4")
    assert await listed(bob, where="row=0") == [2, 10, 20, 100, 4]
    with pytest.raises(errors.NoMatchingBed):
        await page(bob, need="oscilloscope")
    assert not (await bob.orchestrator.ListRuns()).runs


async def test_a_filter_finds_the_beds_that_share_a_held_device(hub, alice):
    beds = [bed(f"Rack-{number}", device("lb0"), uses=["scope"] * (number > 1)) for number in (1, 2, 10)]
    await publish(hub, manifest_of(*beds, shared=[device("scope", "oscilloscope")]))
    await book(alice, "rack-10")
    assert await listed(alice, holder="alice") == [2, 10]


async def test_the_first_page_and_the_beds_out_of_use_read_no_other_beds_keys(hub, alice, monkeypatch):
    await publish(hub, racks(*range(1, 7)))
    held = [await book(alice, f"rack-{number}") for number in range(1, 7)]
    await publish(hub, racks(*range(1, 6)), held_keys=held[-1].lease.keys)
    await hub.admin.leases.FreezeKeys(keys=["bed/rack-4/lb0"], reason="smoke")
    read, lease_view = set(), ranking.lease_view

    def noting(*arguments):
        read.update(view := lease_view(*arguments))
        return view

    monkeypatch.setattr(ranking, "lease_view", noting)
    first = await page(alice, 3, unknowns_last=True)
    await page(alice, state="frozen")
    await page(alice, health="unhealthy")
    assert (read, list(first.unknowns), first.beds_in_lab) == ({f"bed/rack-{n}/lb0" for n in (1, 2, 3, 4)}, [], 5)
    last = await page(alice, 3, first.next_page_token, unknowns_last=True)
    assert [(each.kind, each.subject) for each in last.unknowns] == [
        (api.UNKNOWN_KIND_KEY_NOT_IN_MANIFEST, "bed/rack-6/lb0")
    ]
