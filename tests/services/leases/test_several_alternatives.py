"""Several alternatives in one lease, and equal alternatives that take turns."""

import pytest

from bedkeeper import errors
from bedkeeper.api.leases.v1.lease_pb2 import AddressPool, AddressRange, Alternative, AlternativeList, Group
from tests.support.leasing import acquire, events_of, give_back, held_keys, queue_up, set_time_slice, some


def beds(names, count=0, *, tied=""):
    alternatives = [
        Alternative(label=name, groups=[some(1, f"bed/{name}/lb")], ties_with_previous=name in tied) for name in names
    ]
    return AlternativeList(alternatives=alternatives, count=count)


def labels(lease):
    return "".join(part.label for part in lease.parts) or lease.label


async def test_several_are_granted_all_or_none(agent, alice):
    held = await acquire(agent, alternatives=beds("b"))
    with pytest.raises(errors.LeaseUnavailable, match="bed/b/lb"):
        await acquire(agent, alternatives=beds("abc", 3))
    assert await held_keys(agent) == ["bed/b/lb"]

    listed = beds("aabc", 2)
    listed.alternatives[1].groups[0].options[0].keys[0] = "bed/a/other"
    for each in listed.alternatives:
        each.groups.append(some(1, "shared/psu"))
    lease = await acquire(agent, alternatives=listed)
    assert (lease.label, lease.keys) == ("a", ["bed/a/lb", "shared/psu", "bed/c/lb"])
    assert [list(part.keys) for part in lease.parts] == [["bed/a/lb", "shared/psu"], ["bed/c/lb", "shared/psu"]]
    assert (await agent.leases.ListLeases(labels=["C"])).leases == [lease]
    await give_back(agent, lease)
    assert [labels(event.lease) for event in await events_of(alice, lease_id=lease.lease_id)] == ["ac", "ac"]
    assert await held_keys(agent) == held.keys

    with pytest.raises(errors.InvalidArgument, match="fewer have different labels"):
        await acquire(agent, alternatives=beds("aa", 2))
    with pytest.raises(errors.LimitExceeded, match="at most 32"):
        await acquire(agent, alternatives=beds("ab", 33))


async def test_each_part_has_its_own_addresses_and_a_short_pool_is_passed_over_or_waited_for(agent):
    def with_pools(names, count):
        listed = beds(names, count)
        for first, last in (("192.0.2.1", "192.0.2.2"), ("198.51.100.1", "198.51.100.1")):
            listed.pools.append(AddressPool(label=first, ranges=[AddressRange(first=first, last=last)]))
        for each in listed.alternatives:
            each.groups.append(Group(count=1, pool=int(each.label == "z")))
        return listed

    def addresses_of(lease):
        return {part.label: part.keys[1].rpartition("/")[2] for part in lease.parts}

    with pytest.raises(errors.AddressesExhausted):
        await acquire(agent, alternatives=with_pools("abcd", 3))
    lease = await acquire(agent, alternatives=with_pools("abcdz", 3))
    assert addresses_of(lease) == {"a": "192.0.2.1", "b": "192.0.2.2", "z": "198.51.100.1"}
    await give_back(agent, lease)

    other = await acquire(agent, alternatives=with_pools("d", 1))
    waiter = await queue_up(agent, alternatives=with_pools("ab", 2))
    await give_back(agent, other)
    assert addresses_of(await waiter.granted()) == {"a": "192.0.2.1", "b": "192.0.2.2"}


@pytest.mark.parametrize("time_slice", ["0", "1 minute"])
async def test_crossing_requests_are_served_in_order_and_smaller_ones_cannot_starve_them(agent, sql, time_slice):
    await set_time_slice(sql, time_slice)
    a, b = [await acquire(agent, alternatives=beds(name)) for name in "ab"]
    line = [await queue_up(agent, alternatives=beds(names, 2)) for names in ("ab", "ba", "bc", "ca")]
    await give_back(agent, a)
    for wanted in ("a", "c"):
        with pytest.raises(errors.LeaseUnavailable):
            await acquire(agent, alternatives=beds(wanted))
    assert await held_keys(agent) == ["bed/a/lb", "bed/b/lb", "bed/c/lb"]
    assert (await agent.leases.ListLeases()).leases == [b]
    lease = b
    for waiter, names in zip(line, ("ab", "ba", "bc", "ca"), strict=True):
        await give_back(agent, lease)
        lease = await waiter.granted()
        assert labels(lease) == names


async def test_of_equals_the_one_idle_longest_goes_first_whichever_list_used_it(agent):
    async def use(listed):
        return labels(await give_back(agent, await acquire(agent, alternatives=listed)))

    equal = beds("abcd", tied="bc")
    assert [await use(equal) for _ in range(4)] == list("abca")
    await use(beds("b"))
    assert [await use(equal) for _ in range(3)] == list("cab")
    assert await use(beds("abcd", 2, tied="bc")) == "ac"
    assert await use(equal) == "b"

    # A grant that is never confirmed is no use, and nor is a check, or a lock with the same label.
    await give_back(agent, await acquire(agent, alternatives=beds("a"), is_check=True))
    unused = await acquire(agent, alternatives=equal, run_id="r")
    await agent.leases.AbandonLease(lease_id=unused.lease_id)
    await use(AlternativeList(alternatives=[Alternative(label="a", groups=[some(1, "lock/a")])]))
    assert await use(equal) == unused.label == "a"
    assert [await use(beds("abc")) for _ in range(2)] == list("aa")
