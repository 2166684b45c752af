"""Changes that share a commit."""

import asyncio

from bedkeeper import errors
from bedkeeper_common.batching import Again, Batches
from bedkeeper_common.callers import Service
from tests.support.leasing import (
    acquire,
    give_back,
    queue_up,
)
from tests.support.waiting import eventually


async def in_one_batch(hub, *calls):
    """Results or errors of calls that all reach the batches before any is sent."""
    servicer = hub.servicer(Service.LEASES, "LeaseService")
    batches = servicer._leases.store._changes
    batches._latest = object()
    tasks = []
    for call in calls:
        tasks.append(asyncio.create_task(call))
        await eventually(lambda: len(batches._waiting) == len(tasks))
    batches._start_next()
    return await asyncio.gather(*tasks, return_exceptions=True)


async def test_one_batch_grants_each_key_once_and_answers_twins_alike(hub, alice, bob, sql):
    mine, theirs = await acquire(alice, "lock/mine"), await acquire(bob, "lock/theirs")
    answers = await in_one_batch(
        hub,
        acquire(alice, "lock/a", "lock/b"),
        acquire(bob, "lock/b", "lock/c"),
        *(acquire(alice, "lock/twin", request_id="twin") for _ in range(2)),
        acquire(alice, "lock/other", request_id="twin"),
        *(alice.leases.ReleaseLease(lease_id=lease.lease_id) for lease in (mine, mine, theirs)),
        acquire(bob, "lock/d"),
        acquire(bob, "lock/e"),
    )
    kinds = [type(each).__name__ for each in answers]
    assert sorted(kinds[:2]) == ["Lease", "LeaseUnavailable"]
    assert (answers[2], kinds[4], kinds[7]) == (answers[3], "RequestIdReused", "NotAvailableToYou")
    assert sorted(each.already_ended for each in answers[5:7]) == [False, True]
    assert answers[8].granted_at == answers[9].granted_at, "they shared a commit"
    assert await sql.fetchval("SELECT max(token) FROM leases.keys") == 1


async def test_a_request_in_a_batch_never_overtakes_the_queue_or_a_freeze(hub, alice, bob, mia):
    held, _ = await acquire(alice, "lock/a"), await hub.admin.leases.FreezeKeys(keys=["lock/frozen"], reason="x")
    large = await queue_up(mia, "lock/a", "lock/earmarked")
    answers = await in_one_batch(
        hub, acquire(bob, "lock/earmarked"), acquire(bob, "lock/a"), acquire(bob, "lock/frozen"), give_back(alice, held)
    )
    assert [type(each) for each in answers[:3]] == [errors.LeaseUnavailable] * 3
    assert (await large.granted()).holder == "mia"


async def test_a_command_that_the_database_rejects_fails_alone(hub, alice):
    held = await acquire(alice, "lock/a")
    bad, good = await in_one_batch(hub, alice.leases.LeaveQueue(request_id="\0"), give_back(alice, held))
    assert (type(bad), good.HasField("ending")) == (errors.InvalidArgument, True)


async def test_a_lost_commit_is_unknown_to_each_and_is_not_sent_again():
    sent = []

    async def commit(commands):
        sent.append(commands)
        raise errors.OutcomeUnknown("lost")

    batches = Batches(commit, at_once=1)
    one, other = await asyncio.gather(batches.submit({"n": 1}), batches.submit({"n": 2}), return_exceptions=True)
    assert (sent, type(one), type(other), one is other) == ([[{"n": 1}, {"n": 2}]], *[errors.OutcomeUnknown] * 2, False)


async def test_a_command_waits_for_one_slice_of_anothers_backlog_and_not_for_all_of_it():
    sent, done, late = [], [], []

    async def commit_one_large_command(commands):
        sent.extend(commands)
        if len(done) == 3:
            late.append(asyncio.create_task(batches.submit("small", "alice")))
            await asyncio.sleep(0)
        reached = commands[: 2 if commands[0] == "small" else 1]
        done.extend(reached)
        return [*reached, *[Again.NOT_REACHED] * (len(commands) - len(reached))]

    batches = Batches(commit_one_large_command, at_once=1)
    assert await asyncio.gather(*(batches.submit(number, "ci") for number in range(60))) == list(range(60))
    assert (await late[0], done) == ("small", [0, 1, 2, 3, "small", *range(4, 60)])
    assert len(sent) <= 3 * len(done), "the backlog is not sent again with each batch"


async def test_users_whose_every_command_fills_a_slice_take_turns():
    done = []

    async def commit_the_first(commands):
        done.append(commands[0])
        return [commands[0], *[Again.NOT_REACHED] * (len(commands) - 1)]

    batches = Batches(commit_the_first, at_once=1)
    await asyncio.gather(*(batches.submit(user, user) for user in "aaabbbccc"))
    assert "".join(done) == "abcabcabc"


async def test_those_far_back_in_the_queue_hear_their_places_too(alice, bob):
    await acquire(alice, "lock/a")
    waiters = [await queue_up(bob, "lock/a") for _ in range(25)]
    await waiters[0].leave()
    for position, waiter in enumerate(waiters[1:], 1):
        await waiter.queued(position)
    for waiter in waiters:
        waiter.task.cancel()
