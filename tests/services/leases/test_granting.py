import random
from datetime import UTC, datetime, timedelta

import asyncpg
import pytest

from bedkeeper import errors
from bedkeeper.api.leases.v1 import lease_pb2 as api
from bedkeeper_common.database import to_json
from bedkeeper_leases.commands import Acquire, Sender
from tests.support.leasing import (
    HOUR,
    acquire,
    addresses,
    any_of,
    current,
    held_keys,
    pass_time,
    race,
    some,
    token_of,
)


def free_at(refusal):
    return datetime.fromisoformat(refusal.value.metadata["free_at"])


async def test_a_grant_lasts_two_hours_unless_told_otherwise(alice):
    lease = await acquire(alice, "lock/a", note="soak", station="desk 4")
    assert lease.expires_at - lease.granted_at == 2 * HOUR
    assert (lease.holder, lease.state, lease.note, lease.station) == ("alice", api.LEASE_STATE_ACTIVE, "soak", "desk 4")


async def test_a_held_key_is_refused_with_its_holder_and_free_time(alice, bob):
    lease = await acquire(alice, "lock/a")
    with pytest.raises(errors.LeaseUnavailable, match="held by alice") as refusal:
        await acquire(bob, "lock/a")
    assert free_at(refusal) == lease.expires_at.ToDatetime(UTC)
    with pytest.raises(errors.LeaseUnavailable, match=f"extend lease {lease.lease_id}") as refusal:
        await acquire(alice, "lock/a")
    assert free_at(refusal) == lease.expires_at.ToDatetime(UTC)


async def test_of_twenty_racers_one_wins_and_the_token_rises_by_one(alice, sql):
    await alice.leases.ReleaseLease(lease_id=(await acquire(alice, "lock/a")).lease_id)
    results = await race(sql, [acquire(alice, "lock/a") for _ in range(20)])
    assert sorted(type(result).__name__ for result in results) == ["Lease"] + ["LeaseUnavailable"] * 19
    assert await token_of(sql, "lock/a") == 2


async def test_sixteen_racers_for_any_of_sixteen_all_succeed(alice, sql):
    keys = [f"lock/{number:02}" for number in range(16)]
    leases = await race(sql, [acquire(alice, alternatives=any_of(*keys)) for _ in keys])
    assert sorted(lease.keys[0] for lease in leases) == keys


async def test_sixteen_racers_for_an_address_all_succeed(agent, sql):
    pool = addresses(1, "192.0.2.1", "192.0.2.16")
    leases = await race(sql, [acquire(agent, alternatives=pool) for _ in range(16)])
    assert {lease.keys[0] for lease in leases} == {f"ip/192.0.2.0/192.0.2.{host}" for host in range(1, 17)}


async def test_overlapping_alternatives_in_any_order_never_deadlock(alice, sql):
    shuffle = random.Random(1)
    keys = [f"lock/{letter}" for letter in "abcdef"]
    wishes = [any_of(*(shuffle.sample(keys, 2) for _ in range(3))) for _ in range(20)]
    results = await race(sql, [acquire(alice, alternatives=wish) for wish in wishes])
    assert {type(result) for result in results} == {api.Lease, errors.LeaseUnavailable}
    assert sorted(key for lease in results if isinstance(lease, api.Lease) for key in lease.keys) == await held_keys(
        alice
    )


async def test_a_partial_conflict_holds_nothing(alice, bob, sql):
    await acquire(alice, "lock/b")
    with pytest.raises(errors.LeaseUnavailable):
        await acquire(bob, "lock/a", "lock/b", "lock/c")
    assert await held_keys(bob) == ["lock/b"]
    assert await token_of(sql, "lock/a") == 0


async def test_a_group_takes_its_first_free_options_and_promises_the_nth_soonest(alice, bob):
    two_of_three = api.AlternativeList(alternatives=[api.Alternative(groups=[some(2, "lock/a", "lock/b", "lock/c")])])
    soonest = await acquire(alice, "lock/a", duration=HOUR)
    taken = await acquire(bob, alternatives=two_of_three, duration=3 * HOUR)
    assert taken.keys == ["lock/b", "lock/c"]
    with pytest.raises(errors.LeaseUnavailable) as refusal:
        await acquire(alice, alternatives=two_of_three)
    assert soonest.expires_at.ToDatetime(UTC) < free_at(refusal) == taken.expires_at.ToDatetime(UTC)


async def test_the_earliest_free_time_follows_extensions_and_releases(alice, bob):
    first, second = await acquire(alice, "lock/a", duration=HOUR), await acquire(alice, "lock/b", duration=2 * HOUR)
    either = any_of("lock/a", "lock/b")
    with pytest.raises(errors.LeaseUnavailable) as refusal:
        await acquire(bob, alternatives=either)
    assert free_at(refusal) == first.expires_at.ToDatetime(UTC)

    await alice.leases.ExtendLease(lease_id=first.lease_id, duration=4 * HOUR)
    with pytest.raises(errors.LeaseUnavailable) as refusal:
        await acquire(bob, alternatives=either)
    assert free_at(refusal) == second.expires_at.ToDatetime(UTC)

    await alice.leases.ReleaseLease(lease_id=first.lease_id)
    assert (await acquire(bob, alternatives=either)).keys == ["lock/a"]


async def test_an_expired_key_is_taken_over_by_exactly_one_racer(alice, bob, sql):
    old = await acquire(alice, "lock/a", duration=HOUR)
    await pass_time(sql, HOUR)
    results = await race(sql, [acquire(bob, "lock/a") for _ in range(5)])
    assert sum(isinstance(result, api.Lease) for result in results) == 1
    assert (await current(alice, old)).ending.cause == api.END_CAUSE_EXPIRED
    assert await token_of(sql, "lock/a") == 2


async def test_addresses_run_out_without_holding_anything_and_come_back(agent):
    across_blocks = ("2001:db8:1:1:ffff:ffff:ffff:fffe", "2001:db8:1:2::1")
    first = await acquire(agent, alternatives=addresses(3, *across_blocks))
    assert first.keys == [
        "ip/2001:db8:1:1::/2001:db8:1:1:ffff:ffff:ffff:fffe",
        "ip/2001:db8:1:1::/2001:db8:1:1:ffff:ffff:ffff:ffff",
        "ip/2001:db8:1:2::/2001:db8:1:2::",
    ]
    two_more = addresses(2, *across_blocks, beside=["bed/a/lb"])
    with pytest.raises(errors.AddressesExhausted) as refusal:
        await acquire(agent, alternatives=two_more)
    assert free_at(refusal) == first.expires_at.ToDatetime(UTC)
    assert await held_keys(agent) == first.keys
    await agent.leases.ReleaseLease(lease_id=first.lease_id)
    assert (await acquire(agent, alternatives=two_more)).keys == ["bed/a/lb", *first.keys[:2]]


async def test_a_pool_that_is_too_small_promises_no_time(agent):
    with pytest.raises(errors.AddressesExhausted) as refusal:
        await acquire(agent, alternatives=addresses(3, "192.0.2.1", "192.0.2.2"))
    assert "free_at" not in refusal.value.metadata


async def test_an_ipv6_pool_is_not_enumerated(agent):
    lease = await acquire(agent, alternatives=addresses(2, "2001:db8:a::1", "2001:db8:a:0:ffff:ffff:ffff:ffff"))
    assert lease.keys == ["ip/2001:db8:a::/2001:db8:a::1", "ip/2001:db8:a::/2001:db8:a::2"]


async def test_a_stored_list_is_named_by_its_digest(agent):
    with pytest.raises(errors.AlternativesUnknown):
        await acquire(agent, alternatives_digest="0" * 64)
    stored = await agent.leases.PutAlternatives(alternatives=any_of("bed/a/lb", "bed/b/lb"))
    assert [(await acquire(agent, alternatives_digest=stored.digest)).keys[0] for _ in "ab"] == ["bed/a/lb", "bed/b/lb"]


@pytest.mark.new_database
async def test_a_grant_reads_no_more_rows_in_a_long_list_than_in_a_short_one(agent, sql):
    async def rows_read(size):
        stored = await agent.leases.PutAlternatives(alternatives=any_of(*(f"bed/{size}/{n}" for n in range(size))))
        for _ in range(size // 10):
            await acquire(agent, alternatives_digest=stored.digest)
        tenure = {"term": "TERM_BOOKING", "purpose": "PURPOSE_PRODUCTION", "policy": "HAND_OVER_POLICY_WAIT"}
        arguments = Acquire(list_digest=stored.digest, **tenure)
        command = to_json([{"action": "acquire", "sender": Sender("a", "a"), "arguments": arguments}])
        read = "SELECT sum(seq_tup_read + idx_tup_fetch) FROM pg_stat_xact_all_tables WHERE schemaname = 'leases'"
        async with sql.transaction():
            before = await sql.fetchval(read)
            assert '"lease"' in await sql.fetchval("SELECT leases.change($1)", command)
            return await sql.fetchval(read) - before

    short = await rows_read(20)
    assert 0 < await rows_read(2000) <= short + 2


async def test_the_unique_key_is_the_backstop(alice, sql):
    await acquire(alice, "lock/a")
    with pytest.raises(asyncpg.UniqueViolationError):
        await sql.execute("SELECT leases.take_keys(l) FROM leases.leases l")


async def test_a_provisional_grant_keeps_others_out_passes_no_fence_and_lapses(agent, bob, sql):
    lease = await acquire(agent, "lock/a", run_id="run")
    with pytest.raises(errors.LeaseUnavailable):
        await acquire(bob, "lock/a")
    with pytest.raises(errors.LeaseStateConflict):
        await agent.leases.CheckFence(lease_id=lease.lease_id)
    await pass_time(sql, timedelta(seconds=60))
    with pytest.raises(errors.LeaseExpired, match="lapsed"):
        await agent.leases.ConfirmLease(lease_id=lease.lease_id)
    assert (await acquire(bob, "lock/a")).holder == "bob"


async def test_a_run_never_holds_a_second_lease(agent):
    either = any_of("bed/a/lb", "bed/b/lb")
    first = await acquire(agent, alternatives=either, run_id="run")
    second = await acquire(agent, alternatives=either, run_id="run")
    assert (await current(agent, first)).ending.cause == api.END_CAUSE_REPLACED
    await agent.leases.ConfirmLease(lease_id=second.lease_id)

    assert (await acquire(agent, alternatives=either, run_id="run")).lease_id == second.lease_id
    await agent.leases.AbandonLease(lease_id=first.lease_id)
    with pytest.raises(errors.LeaseStateConflict):
        await agent.leases.AbandonLease(lease_id=second.lease_id)
    assert await held_keys(agent) == ["bed/a/lb"]


async def test_a_request_id_gives_the_first_answer_and_belongs_to_its_caller(alice, bob, sql):
    either = any_of("lock/a", "lock/b")
    first, again = await race(sql, [acquire(alice, alternatives=either, request_id="r") for _ in range(2)])
    assert first == again
    with pytest.raises(errors.RequestIdReused):
        await acquire(alice, "lock/c", request_id="r")
    assert (await acquire(bob, alternatives=either, request_id="r")).keys == ["lock/b"]


@pytest.mark.parametrize(
    "fields",
    [
        {"keys": api.KeySet(keys=["lock/a", "bed/a/lb"])},
        {"alternatives": addresses(1, "192.0.2.1", "192.0.2.2")},
        {"alternatives_digest": "0" * 64},
        {"keys": api.KeySet(keys=["lock/a"]), "run_id": "run"},
    ],
)
async def test_users_lease_only_locks_directly(alice, fields):
    with pytest.raises(errors.NotAvailableToYou):
        await alice.leases.AcquireLease(**fields)


async def test_malformed_and_oversized_requests_are_refused(agent):
    for fields, error in [
        ({}, errors.InvalidArgument),
        ({"keys": api.KeySet()}, errors.InvalidArgument),
        ({"keys": api.KeySet(keys=["lock/\0"])}, errors.InvalidArgument),
        ({"keys": api.KeySet(keys=["lock/a"]), "duration": -HOUR}, errors.InvalidArgument),
        ({"alternatives": any_of(["lock/a", "lock/a"])}, errors.InvalidArgument),
        ({"alternatives": addresses(1, "192.0.2.9", "192.0.2.1")}, errors.InvalidArgument),
        ({"keys": api.KeySet(keys=["x" * 513])}, errors.LimitExceeded),
        ({"keys": api.KeySet(keys=[f"lock/{n}" for n in range(1025)])}, errors.LimitExceeded),
        ({"alternatives": addresses(10**9, "2001:db8::1", "2001:db8::ffff:ffff")}, errors.LimitExceeded),
    ]:
        with pytest.raises(error):
            await agent.leases.AcquireLease(**fields)
    assert await held_keys(agent) == []
