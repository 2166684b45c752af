"""Changes that share a commit, and the plain ones among them that are made all at once."""

import asyncio
import json
import re
from itertools import count

import pytest

from bedkeeper import errors
from bedkeeper.api.leases.v1.lease_pb2 import Process, Tenure
from bedkeeper_common.callers import Service
from bedkeeper_leases.batching import Batches
from tests.support.hub import running_hub
from tests.support.leasing import (
    HEARTBEAT,
    HOUR,
    MAINTENANCE,
    acquire,
    any_of,
    give_back,
    queue_up,
)
from tests.support.waiting import eventually

TERMS = {"lock/short/": {"per_grant": "10m", "ttl": "1m", "may_opt_out": False}}


@pytest.fixture
def settings():
    return {"lease_terms": TERMS}


async def in_one_batch(hub, *calls):
    """Results or errors of calls that all reach the batches before any is sent."""
    [servicer] = hub.apps[Service.LEASES].servicers.values()
    batches = servicer._leases.store._batches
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


async def test_a_plain_request_never_overtakes_the_queue_or_a_freeze(hub, alice, bob, mia):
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

    batches = Batches(commit)
    one, other = await asyncio.gather(batches.submit({"n": 1}), batches.submit({"n": 2}), return_exceptions=True)
    assert (sent, type(one), type(other), one is other) == ([[{"n": 1}, {"n": 2}]], *[errors.OutcomeUnknown] * 2, False)


async def test_plain_changes_leave_what_the_general_ones_would(hub, postgres, migrated_template):
    """The same story twice: once by named keys, and once as a list of alternatives with the plain path taken out."""
    beating = Tenure(
        term="TERM_HEARTBEAT", process=Process(host="h", boot_id="b", pid_namespace="n", pid=7), priority=0
    )
    wishes = [
        (["lock/a", "lock/b"], {"note": "n", "station": "s", "duration": HOUR / 7}),
        (["lock/short/a"], {}),
        (["lock/short/b"], {"tenure": beating}),
        (["lock/c"], {"tenure": HEARTBEAT}),
        (["lock/d", "lock/short/d"], {}),
        (["lock/short/e"], {"duration": HOUR}),
        (["lock/short/f"], {"tenure": Tenure(term="TERM_HEARTBEAT", policy="HAND_OVER_POLICY_WAIT")}),
    ]

    async def story(hub, want):
        alice, ids, sql = await hub.add_user("alice"), map(str, count()), await hub.sql()
        answers = [
            (
                await asyncio.gather(
                    acquire(alice, **want(keys), **fields, request_id=next(ids)), return_exceptions=True
                )
            )[0]
            for keys, fields in wishes
        ]
        maintenance = await queue_up(hub.admin, "lock/b", tenure=MAINTENANCE, request_id="m")
        for lease in answers[:5]:
            await alice.leases.ReleaseLease(lease_id=lease.lease_id, request_id=next(ids))
        await acquire(alice, **want(["lock/a"]))
        await maintenance.granted()
        tables = [
            await sql.fetchval(f"SELECT jsonb_agg({row} ORDER BY {order}) FROM leases.{table} t")
            for table, row, order in (
                ("leases", "to_jsonb(t) || jsonb_build_object('span', expires_at - granted_at)", "serial"),
                ("keys", "t", "key"),
                ("events", "t", "sequence"),
                ("event_keys", "t", "sequence, key"),
                ("requests", "to_jsonb(t) - 'digest'", "request_id"),
            )
        ]
        ids_seen = {}
        text = re.sub(
            r"[0-9a-f-]{36}", lambda found: str(ids_seen.setdefault(found[0], len(ids_seen))), "\n".join(tables)
        )
        return list(map(json.loads, re.sub(r"\d{4}-\d\d-\d\dT[^\"]+", "time", text).splitlines())), str(answers[5:])

    plain = await story(hub, lambda keys: {"keys": {"keys": keys}})
    async with running_hub(postgres.new_database(like=migrated_template), Service.LEASES, lease_terms=TERMS) as other:
        await (await other.sql()).execute(
            "CREATE OR REPLACE FUNCTION leases.change_plain(commands jsonb, now timestamptz) RETURNS jsonb[] "
            "LANGUAGE sql AS 'SELECT NULL::jsonb[]'"
        )
        assert plain == await story(other, lambda keys: {"alternatives": any_of(keys)})
    assert (len(plain[0][0]), plain[1].count("LeaseTermExceeded")) == (7, 2)


async def test_those_far_back_in_the_queue_hear_their_places_too(alice, bob):
    await acquire(alice, "lock/a")
    waiters = [await queue_up(bob, "lock/a") for _ in range(25)]
    await waiters[0].leave()
    for position, waiter in enumerate(waiters[1:], 1):
        await waiter.queued(position)
    for waiter in waiters:
        waiter.task.cancel()
