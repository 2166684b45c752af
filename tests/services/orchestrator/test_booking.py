from datetime import UTC, datetime, timedelta

import pytest

from bedkeeper import errors
from bedkeeper.api.inventory.v1 import bed_pb2 as api
from bedkeeper.api.leases.v1 import lease_pb2 as leases
from tests.support.booking import (
    LAB,
    LB,
    addresses_of,
    bed,
    book,
    change,
    device,
    facts,
    manifest_of,
    many_beds,
    publish,
    release,
    search,
)
from tests.support.leasing import HOUR, held_keys, pass_time, race, token_of


async def test_a_booking_gives_a_lease_an_expiry_and_addresses(alice):
    booked = await book(alice, build="Edge_10_6_2", duration=2 * HOUR, addresses=4)
    lease = booked.lease
    assert (lease.state, lease.holder, lease.label) == (leases.LEASE_STATE_ACTIVE, "alice", "bed-a")
    assert lease.expires_at.ToDatetime() - lease.granted_at.ToDatetime() == 2 * HOUR
    assert addresses_of(booked) == ["192.0.2.13", "192.0.2.14", "192.0.2.15", "192.0.2.16"]
    assert booked.run.result.booking.addresses[0].prefix_length == 26


async def test_a_booked_device_is_refused_to_everyone_with_the_earliest_free_time(alice, bob):
    lease = (await book(alice, "bed-a", need=LB)).lease
    for actor, words in ((bob, "held by alice"), (alice, f"extend lease {lease.lease_id}")):
        with pytest.raises(errors.LeaseUnavailable, match=words) as refusal:
            await book(actor, "BED-A")
        assert datetime.fromisoformat(refusal.value.metadata["free_at"]) == lease.expires_at.ToDatetime(UTC)
    assert await held_keys(alice) == ["bed/bed-a/lb0"]
    assert not (await bob.orchestrator.ListRuns()).runs


async def test_of_twenty_racers_for_a_bed_one_wins(alice, sql):
    results = await race(sql, [book(alice, "bed-c") for _ in range(20)])
    assert sum(isinstance(result, errors.LeaseUnavailable) for result in results) == 19
    assert await token_of(sql, "bed/bed-c/lb0") == 1
    assert len((await alice.orchestrator.ListRuns()).runs) == 1


async def test_sixteen_racers_for_any_bed_each_get_their_own(hub, alice, sql):
    await publish(hub, many_beds(16))
    results = await race(sql, [book(alice, build="R1", addresses=1) for _ in range(16)])
    assert len({result.lease.label for result in results}) == 16


async def test_sixteen_racers_on_one_subnet_each_get_their_own_address(hub, alice, sql):
    await publish(hub, manifest_of(*(bed(f"b{n}", device("lb", ipv4=[f"192.0.2.{n}/26"])) for n in range(1, 17))))
    results = await race(sql, [book(alice, addresses={"192.0.2.0/26": 1}) for _ in range(16)])
    assert {addresses_of(result)[0] for result in results} == {f"192.0.2.{n}" for n in range(17, 33)}


async def test_addresses_skip_what_is_reserved_or_in_use_run_out_and_come_back(alice, bob):
    most = await book(alice, "bed-a", need=LB, addresses=48)
    assert addresses_of(most) == [f"192.0.2.{n}" for n in range(13, 62) if n != 20]
    with pytest.raises(errors.AddressesExhausted):
        await book(bob, "bed-a", need={"client": 1}, addresses=2)
    assert "bed/bed-a/client0" not in await held_keys(bob)
    assert (await facts(bob, "bed-a")).result.facts.facts.subnets[0].free_count == "1"
    await release(alice, most)
    assert addresses_of(await book(bob, "bed-a", addresses=2)) == ["192.0.2.13", "192.0.2.14"]


async def test_addresses_come_in_the_order_asked_for_from_either_family(alice):
    booked = await book(alice, "bed-a", addresses={"192.0.2.64/26": 1, "2001:DB8:A::/64": 2})
    assert addresses_of(booked) == ["192.0.2.65", "2001:db8:a::1", "2001:db8:a::2"]
    assert (await facts(alice, "bed-a")).result.facts.facts.subnets[2].first_free == "2001:db8:a::3"


async def test_only_a_matching_bed_is_taken_unless_the_caller_allows_more(alice):
    wanted = {"need": LB, "build": "SecureEdge_10_6_2"}
    assert [(await book(alice, **wanted)).lease.label for _ in range(2)] == ["bed-b", "bed-a"]
    with pytest.raises(errors.LeaseUnavailable):
        await book(alice, **wanted)
    assert (await book(alice, **wanted, allow_no_record=True)).lease.label == "bed-d"
    with pytest.raises(errors.BuildMismatch, match="Edge_10_6_0"):
        await book(alice, "bed-c", **wanted)
    upgrade = (await book(alice, **wanted, allow_upgrade=True)).run.result.booking
    assert (upgrade.bed, upgrade.build.verdict) == ("bed-c", api.BUILD_VERDICT_NEEDS_UPGRADE)


async def test_beds_that_use_one_exclusive_device_exclude_each_other(hub, alice):
    await publish(
        hub, manifest_of(bed("a", uses=["scope"]), bed("b", uses=["Scope"]), shared=[device("scope", "scope")])
    )
    await book(alice, "a")
    with pytest.raises(errors.LeaseUnavailable, match="shared/scope"):
        await book(alice, "b")


async def test_a_time_shared_device_is_not_booked(hub, alice):
    await publish(hub, manifest_of(bed("a", device("dmm", "multimeter", access="time-shared"))))
    with pytest.raises(errors.NoMatchingBed, match="need no booking"):
        await book(alice, need={"multimeter": 1})


@pytest.mark.parametrize(
    ("wanted", "error", "words"),
    [
        ({"name": "bed-aa"}, errors.NotFound, "Did you mean 'bed-a'"),
        ({"need": {"load-balancer": 2}}, errors.NoMatchingBed, "bed-a has 1 load-balancer, not 2"),
        ({"labels": {"site": "east"}}, errors.NoMatchingBed, "has site=north, not east"),
        ({"build": "R99"}, errors.NoMatchingBed, "--allow-upgrade"),
        ({"name": "bed-d", "addresses": 1}, errors.NoMatchingBed, "no listener subnet.*203.0.113.128/25"),
        ({"name": "bed-a", "addresses": 50}, errors.AddressesExhausted, "49 addresses"),
        ({"addresses": {"north": 1}}, errors.InvalidArgument, "not a subnet"),
        ({"addresses": 5000}, errors.LimitExceeded, "1,024"),
        ({"duration": 9 * HOUR}, errors.LeaseTermExceeded, "8 h"),
        ({"duration": timedelta(days=400)}, errors.LeaseTermExceeded, "366 d"),
    ],
)
async def test_what_cannot_be_met_says_why_and_holds_nothing(alice, wanted, error, words):
    with pytest.raises(error, match=words):
        await book(alice, **wanted)
    assert await held_keys(alice) == []
    assert not (await alice.orchestrator.ListRuns()).runs


async def test_a_booking_is_extended_once_per_request_and_released(alice, bob):
    booked = await book(alice, "bed-c")
    for _ in range(2):
        longer = await change(alice, extend={"duration": HOUR}, predecessor=booked.run.run_id, request_id="more")
        assert longer.lease.expires_at.ToDatetime() == booked.lease.expires_at.ToDatetime() + HOUR
    assert not (await release(alice, booked)).run.result.release.already_ended
    next_holder = await book(bob, "bed-c")
    assert (await release(alice, booked)).run.result.release.already_ended
    await bob.leases.CheckFence(lease_id=next_holder.lease.lease_id)


async def test_an_expired_booking_is_not_extended_and_is_taken_over(alice, bob, sql):
    booked = await book(alice, "bed-c")
    await pass_time(sql, 2 * HOUR)
    with pytest.raises(errors.LeaseExpired):
        await change(alice, extend={"lease_id": booked.lease.lease_id, "duration": HOUR})
    assert (await book(bob, "bed-c")).lease.holder == "bob"


async def test_a_run_shows_why_its_lease_was_forced_out(hub, alice):
    booked = await book(alice, "bed-c")
    await hub.admin.leases.ForceReleaseLease(lease_id=booked.lease.lease_id, reason="smoke from the rack")
    ending = (await alice.orchestrator.GetRun(run_id=booked.run.run_id)).lease.ending
    assert (ending.actor, ending.reason) == ("admin", "smoke from the rack")


async def test_the_lineage_belongs_to_the_holder_and_moves_with_a_transfer(alice, bob):
    booked = await book(alice, "bed-c")
    extend = {"extend": {"duration": HOUR}, "predecessor": booked.run.run_id}
    with pytest.raises(errors.NotAvailableToYou):
        await change(bob, **extend)
    await alice.leases.TransferLease(lease_id=booked.lease.lease_id, to_user="bob")
    descendant = await change(bob, **extend)
    with pytest.raises(errors.NotAvailableToYou):
        await change(alice, **extend)
    assert (await change(bob, release={}, predecessor=descendant.run.run_id)).lease.ending.actor == "bob"


async def test_new_runs_freeze_the_new_manifest_and_old_ones_replay_with_theirs(hub, alice):
    old = [
        (await book(alice, build="Edge_10_6_2", addresses=2)).run,
        await search(alice, need=LB, page_size=2),
        await facts(alice, "bed-a", resolve=["192.0.2.13"]),
    ]
    await change(alice, release={}, predecessor=old[0].run_id)
    published = await publish(hub, many_beds(100))
    new = (await book(alice, build="R1")).run
    assert new.context.manifest_digest == published.version.digest
    for run in [*old, new]:
        assert (await alice.orchestrator.GetRun(run_id=run.run_id)).run == run
        replayed = await alice.orchestrator.ReplayRun(run_id=run.run_id)
        assert (replayed.lease_request, replayed.result, replayed.identical) == (run.lease_request, run.result, True)
    assert {run.context.manifest_digest for run in old} == {published.previous_digest}


async def test_a_replay_notices_a_record_that_does_not_follow_from_its_context(alice, sql):
    run = (await book(alice, "bed-c")).run
    run.lease_request.note = "edited"
    await sql.execute("UPDATE orchestrator.runs SET record = $1", run.SerializeToString())
    assert not (await alice.orchestrator.ReplayRun(run_id=run.run_id)).identical


async def test_a_run_that_was_stored_before_instruments_were_marked_replays_the_same(alice, sql):
    run = (await alice.orchestrator.GetRun(run_id=(await book(alice, "bed-a")).run.run_id)).run
    devices = [*run.result.booking.devices, *run.result.booking.facts.devices]
    assert {each.name for each in devices if each.has_connection} == {"psu0", "chamber"}
    for each in devices:
        each.has_connection = False
    await sql.execute("UPDATE orchestrator.runs SET record = $1", run.SerializeToString())
    assert (await alice.orchestrator.ReplayRun(run_id=run.run_id)).identical


async def test_a_held_device_that_the_manifest_dropped_stays_held_and_shows_as_unknown(hub, alice):
    booked = await book(alice, "bed-a")
    published = await publish(hub, LAB.replace(b"name: psu0", b"name: psu1"), held_keys=booked.lease.keys)
    assert published.warnings[0].message.startswith("bed/bed-a/psu0 is held")
    await alice.leases.CheckFence(lease_id=booked.lease.lease_id, keys=["bed/bed-a/psu0"])
    for unknowns in (
        (await facts(alice, "bed-a")).result.facts.facts.unknowns,
        (await alice.orchestrator.ListBeds()).unknowns,
    ):
        assert [(each.kind, each.subject) for each in unknowns] == [
            (api.UNKNOWN_KIND_KEY_NOT_IN_MANIFEST, "bed/bed-a/psu0")
        ]


async def test_an_address_resolves_to_what_is_known_of_it(alice):
    booked = await book(alice, "bed-a", addresses=1)
    asked = ["192.0.2.90", "192.0.2.13", "192.0.2.14", "198.51.100.10"]
    server, allocated, reachable, elsewhere = (await facts(alice, "bed-a", asked)).result.facts.resolutions
    assert (server.kind, server.device, server.services[0].port) == (api.ADDRESS_KIND_DEVICE, "server0", 80)
    assert (allocated.kind, allocated.lease_id) == (api.ADDRESS_KIND_ALLOCATION, booked.lease.lease_id)
    assert (reachable.kind, elsewhere.kind) == (api.ADDRESS_KIND_REACHABLE, api.ADDRESS_KIND_UNREACHABLE)


async def test_a_run_is_no_larger_in_a_large_lab_and_survives_a_forgotten_list(hub, alice, sql):
    await publish(hub, many_beds(2000))
    first = await book(alice, build="R1", addresses=4)
    await sql.execute("DELETE FROM leases.lists")
    second = await book(alice, build="R1", addresses=4)
    assert (first.lease.label, second.lease.label) == ("bed-00000", "bed-00001")
    assert second.run.ByteSize() < 2000


async def test_searches_beds_and_runs_page_without_gaps(hub, alice):
    await publish(hub, many_beds(5))
    searched, listed, token, other_token = [], [], "", ""
    for _ in range(3):
        page = (await search(alice, page_size=2, page_token=token)).result.search
        other = await alice.orchestrator.ListBeds(page_size=2, page_token=other_token)
        searched, listed = [*searched, *page.beds], [*listed, *other.beds]
        token, other_token = page.next_page_token, other.next_page_token
    assert [row.bed for row in searched] == [row.bed for row in listed] == [f"bed-0000{n}" for n in range(5)]
    assert token == other_token == ""
    newest = await alice.orchestrator.ListRuns(page_size=2)
    oldest = await alice.orchestrator.ListRuns(page_size=2, page_token=newest.next_page_token)
    assert [bool(run.parameters.bed_search.page_token) for run in [*newest.runs, *oldest.runs]] == [True, True, False]
