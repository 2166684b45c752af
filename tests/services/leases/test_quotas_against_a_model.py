"""Several users book, wait, release and transfer at random, while their teams and quotas change."""

import random
from datetime import timedelta
from itertools import count
from uuid import uuid4

import asyncpg
import pytest

from bedkeeper.api.leases.v1.lease_pb2 import AlternativeList
from bedkeeper_common.database import connect
from bedkeeper_common.settings import DatabaseSettings
from bedkeeper_leases import alternatives, commands, terms
from bedkeeper_leases.store import Store
from tests.support.leasing import HOUR, pass_time, set_time_slice, some

USERS, TEAMS, LISTS = "uvw", "st", ("a", "ab", "cba", "abcde", "de")
STREAM = {"replica": uuid4(), "stream": uuid4()}


class Model:
    """A bed goes to the earliest waiter who is within every quota."""

    def __init__(self):
        self.holders, self.queue, self.members, self.quotas = {}, [], set(), {}

    def is_within(self, user, bed):
        groups = [((False, user), {user})]
        groups += [((True, t), {m for m, team in self.members if team == t}) for u, t in self.members if u == user]
        for (is_team, name), users in groups:
            held = {each for each, (holder, _) in self.holders.items() if holder in users}
            if bed not in held and len(held) >= self.quotas.get((is_team, name), self.quotas.get((is_team, "*"), 99)):
                return False
        return True

    def grant(self, user, name, beds):
        bed = next((each for each in beds if each not in self.holders), None)
        if bed and self.is_within(user, bed):
            self.holders[bed] = user, name
        return self.holders.get(bed) == (user, name)

    def serve(self):
        self.queue = [waiter for waiter in self.queue if not self.grant(*waiter)]


def acquire_command(name, beds):
    listed = AlternativeList(alternatives=[{"label": bed, "groups": [some(1, f"bed/{bed}/0")]} for bed in beds])
    return commands.Acquire(
        list_digest=beds,
        list=alternatives.storable(listed, most=9),
        duration=HOUR,
        term="TERM_BOOKING",
        policy="HAND_OVER_POLICY_WAIT",
        purpose="PURPOSE_PRODUCTION",
        note=name,
    )


class Story:
    def __init__(self, seed, store, sql):
        self.chance, self.store, self.sql = random.Random(seed), store, sql
        self.model, self.numbers, self.lease_ids = Model(), count(1), {}

    async def send(self, user, command):
        return await self.store.change(command, commands.Sender(user, user))

    async def ask(self):
        user, name, beds = self.chance.choice(USERS), str(next(self.numbers)), self.chance.choice(LISTS)
        command, waits = acquire_command(name, beds), len(self.model.queue) < 8 and self.chance.random() < 0.7
        if waits:
            command = commands.Wait(request=command, waiter=name, timeout=timedelta(days=999), **STREAM)
        answer = await self.send(user, command)
        assert ("lease" in answer) == self.model.grant(user, name, beds)
        if waits and "lease" not in answer:
            self.model.queue.append((user, name, beds))

    async def release(self):
        if self.model.holders:
            user, name = self.model.holders.pop(self.chance.choice(sorted(self.model.holders)))
            await self.send(user, commands.Release(lease_id=self.lease_ids[name], process_may_be_running=False))

    async def transfer(self):
        if self.model.holders:
            bed, (user, name) = self.chance.choice(sorted(self.model.holders.items()))
            to_user = self.chance.choice(USERS.replace(user, ""))
            give = commands.Transfer(lease_id=self.lease_ids[name], to_user=to_user, may_hold=True, may_maintain=False)
            is_within = self.model.is_within(to_user, bed)
            assert ("lease" in await self.send(user, give)) == is_within
            self.model.holders[bed] = to_user if is_within else user, name

    async def expire(self):
        await pass_time(self.sql, 2 * HOUR)
        self.model.holders.clear()

    async def set_quotas(self):
        subjects = [(False, "*"), (False, "u"), (True, "*"), (True, "s")]
        self.model.quotas = {each: self.chance.randint(1, 3) for each in self.chance.sample(subjects, 3)}
        quotas = [commands.Quota(*subject, most) for subject, most in self.model.quotas.items()]
        await self.store.change(commands.SetPolicy(rules=[], quotas=quotas, digest=str(quotas)))

    async def set_members(self):
        self.model.members = set(self.chance.sample([(user, team) for user in USERS for team in TEAMS], 3))
        members = [commands.Member(*each) for each in self.model.members]
        await self.store.change(commands.SetMembers(members=members, digest="any", version=next(self.numbers)))

    async def compare(self):
        await self.store.change(commands.ServeQueue())
        self.model.serve()
        live = await self.sql.fetch(
            "SELECT lease_id::text, note, holder, label, confirm_by FROM leases.leases WHERE ended_at IS NULL"
        )
        for lease in live:
            self.lease_ids[lease["note"]] = lease["lease_id"]
            if lease["confirm_by"]:
                await self.send(lease["holder"], commands.Confirm(lease_id=lease["lease_id"]))
        assert {lease["label"]: (lease["holder"], lease["note"]) for lease in live} == self.model.holders
        waiters = await self.sql.fetch("SELECT name, over_quota FROM leases.waiters WHERE in_line ORDER BY rank")
        assert [each["name"] for each in waiters] == [name for _, name, _ in self.model.queue]
        return sum(bool(each["over_quota"]) for each in waiters)


@pytest.mark.parametrize("time_slice", ["0", "1 hour"])
async def test_quotas_agree_with_the_model(migrated_url, time_slice):
    sql, passed_over = await asyncpg.connect(migrated_url), 0
    try:
        await set_time_slice(sql, time_slice)
        async with connect(DatabaseSettings(database_url=migrated_url), "leases") as database:
            story = Story(time_slice, Store(database, 8), sql)
            limits = {"most_locks": 99, "most_waiters": 99, "most_lock_history_bytes": 2**40}
            await story.store.change(commands.Configure(terms=terms.rows_of({}), is_synchronous=False, **limits))
            await story.set_quotas()
            steps = (story.ask, story.release, story.transfer, story.expire, story.set_quotas, story.set_members)
            for step in story.chance.choices(steps, (12, 8, 4, 1, 1, 1), k=200):
                await step()
                passed_over += await story.compare()
    finally:
        await sql.close()
    assert passed_over
