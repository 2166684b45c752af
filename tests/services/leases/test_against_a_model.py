"""Random sequences of changes give the same holders, tokens, queue and earmarks in PostgreSQL as in the model."""

import asyncio
import os
import random
from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from itertools import count, product
from typing import NamedTuple
from uuid import uuid4

import asyncpg
import pytest

from bedkeeper.api.leases.v1 import lease_pb2 as api
from bedkeeper_common.database import connect
from bedkeeper_common.settings import DatabaseSettings
from bedkeeper_leases import alternatives, commands, terms
from bedkeeper_leases.audit import audit
from bedkeeper_leases.queries import Queries
from bedkeeper_leases.reservations import Reservations
from bedkeeper_leases.store import Store
from tests.support.lease_model import CLEANUP, GRACE, Group, Model, Request, Reservation
from tests.support.leasing import pass_time, set_time_slice

STORIES, STEPS = int(os.environ.get("BEDKEEPER_TEST_STORIES", 24)), 60
KEYS = "abcde"
ADDRESSES = [f"ip/192.0.2.0/192.0.2.{n}" for n in (1, 2, 3, 8)]
POOL = api.AddressPool(
    label="pool", ranges=[{"first": "192.0.2.1", "last": "192.0.2.3"}, {"first": "192.0.2.8", "last": "192.0.2.8"}]
)
TERMS = terms.rows_of({"": terms.Terms(grace=timedelta(minutes=GRACE), total=timedelta(days=999))})
# By the service that pins.
LAB_HOSTS = {"dispatch": None, "agent": "rack-1"}
UNITS = {"u/1": frozenset("ab"), "u/2": frozenset("c")}
VERSIONS = count(1)
STREAM = {"replica": uuid4(), "stream": uuid4()}
USERS, TEAMS = "uvw", "st"
TABLES = """
    leases keys pins events event_keys lists alternatives pool_ranges hint_keys freed_keys waiters lines earmarks
    conditions set_aside reservations reserved_keys members
"""
RESERVED = "SELECT k.key, r.note FROM leases.reserved_keys k JOIN leases.reservations r USING (reservation_id)"
# In minutes. It orders the steps as the database's clock does.
TICK = 1e-6


class Step(NamedTuple):
    # A lease's id stands for its heartbeat.
    command: commands.Command | str
    # Makes the same change in a model, and gives the outcome. None accepts any.
    in_model: Callable
    user: str = "u"


def as_list(wanted, label):
    def group(each):
        if each.is_pool:
            return api.Group(count=each.count, pool=0)
        return api.Group(count=each.count, options=[api.KeySet(keys=keys) for keys in each.options])

    listed = [{"label": label or str(number), "groups": map(group, groups)} for number, groups in enumerate(wanted)]
    return api.AlternativeList(alternatives=listed, pools=[POOL])


def booking_of(wanted, name, label, **fields):
    plain = {"term": "TERM_BOOKING", "policy": "HAND_OVER_POLICY_WAIT", "purpose": "PURPOSE_PRODUCTION"}
    listed = alternatives.storable(as_list(wanted, label), most=3)
    return commands.Acquire(list_digest=f"{wanted} {label}", list=listed, note=name, **plain | fields)


class Story:
    def __init__(self, seed, store, sql, reached, *, is_sliced):
        self.is_sliced = is_sliced
        self.chance, self.store, self.sql, self.reached = random.Random(seed), store, sql, reached
        self.units = UNITS if seed % 6 >= 4 else {}
        self.model, self.names, self.lease_ids = Model(self.units.values()), map(str, count()), {}
        self.claims, self.reservation_ids = {}, {}
        self.has_reservations = seed % 4 >= 2
        self.has_quotas = seed % 10 >= 6
        # Few, so that waiters share lines.
        self.lists = [self._alternatives() for _ in range(6)]

    async def play(self):
        await self.sql.execute(";".join(f"DELETE FROM leases.{table}" for table in TABLES.split()[::-1]))
        looked_after = [
            commands.UnitKey(key, name, "rack-1", True) for name, unit in self.units.items() for key in unit
        ]
        await self.store.change(commands.SetUnits(keys=looked_after))
        await self._set_policy()
        for _ in range(STEPS):
            if self.has_quotas and self._happens(0.3):
                await self.chance.choice((self._transfer, self._transfer, self._transfer, self._set_policy))()
            if self.units and self._happens(0.6):
                await self._look_after()
            if self.has_reservations and self._happens(0.4):
                await self.chance.choice((self._reserve, self._reserve, self._start, self._start, self._cancel))()
            await self.chance.choices((self._one, self._batch, self._interrupt, self._time_passes), (12, 5, 1, 2))[0]()
        assert not (await audit(self.store, rebuild=False)).ListFields()
        happened = "SELECT unnest(ARRAY[lease->>'end_cause', kind::text, reason]) FROM leases.events"
        self.reached.update(row[0] for row in await self.sql.fetch(happened))

    async def _one(self):
        await self._take(self._any_step())

    async def _batch(self):
        # Work that is cut into slices lets later commands go first, and a heartbeat is in no batch of changes.
        steps = [self._any_step() for _ in range(1 if self.is_sliced else self.chance.randint(2, 3))]
        # Users take turns in a batch, so only one user's steps keep their order.
        await self._take(*(step for step in steps if not isinstance(step.command, str) and step.user == steps[0].user))

    async def _interrupt(self):
        """A hand-over takes more steps in a row than chance often gives."""
        wanted = ((Group(1, ((self.chance.choice(KEYS),),)),),)
        for kind in ("production", "maintenance"):
            await self._take(self._ask(wanted, kind, waits=600, beats=True))
        if self._happens(0.4):
            await self._time_passes(GRACE)
        elif step := self._give_way():
            await self._take(step)
        for name in list(self.model.requests)[-2:]:
            if name in self.lease_ids and self._happens(0.6):
                await self._take(self._release(name))

    async def _look_after(self):
        if self.claims and self._happens(0.6):
            claim_id, has_passed = self.chance.choice(list(self.claims)), self._happens(0.7)
            claim, verdict = self.claims.pop(claim_id), "CHECK_VERDICT_PASSED" if has_passed else "CHECK_VERDICT_FAILED"
            results = [
                commands.ClaimResult(
                    [key], verdict, None, (claim["reset_ids"] or {}).get(key, ""), "RESET_OUTCOME_DONE", has_passed, []
                )
                for key in claim["keys"]
            ]
            end = commands.EndClaim(lab_host="rack-1", claim_id=claim_id, results=results)
            await self._take(Step(end, lambda model: model.end_claim(claim_id, has_passed=has_passed)))
            return
        unit, claim_id = self.chance.choice(list(self.units)), uuid4()
        asked = commands.Claim(lab_host="rack-1", unit=unit, claim_id=claim_id, duration=timedelta(days=999))
        if claim := (await self._send(asked))["claim"]:
            self.claims[claim_id] = claim
        assert set(claim["keys"] if claim else ()) == self.model.claim(self.units[unit], claim_id)

    async def _set_policy(self):
        members, quotas = self.model.members, {}
        if self.has_quotas:
            subjects = [(False, "*"), (False, "u"), (True, "*"), (True, "s")]
            quotas = {each: self.chance.randint(1, 2) for each in self.chance.sample(subjects, 3)}
        if self.model.quotas and self._happens(0.5):
            await self._take(self._set_members(set(self.chance.sample(list(product(USERS, TEAMS)), 3))))
            return
        listed = [commands.Quota(*subject, most) for subject, most in quotas.items()]
        command = commands.SetPolicy(rules=[], quotas=listed, digest=str(uuid4()) if quotas else "")
        await self._take(Step(command, lambda model: model.set_policy(members, quotas)))

    def _set_members(self, members):
        listed = [commands.Member(*each) for each in members]
        command = commands.SetMembers(members=listed, digest="any", version=next(VERSIONS))
        return Step(command, lambda model: model.set_policy(members, model.quotas))

    async def _transfer(self):
        in_doubt = self.model.pinned | self.model.frozen
        plain = [each for each in self.model.in_state("holding") if not (each.beats or each.maintains)]
        if plain := [each for each in plain if each.yield_by is None and not each.keys & in_doubt]:
            lease = self.chance.choice(plain)
            user = self.chance.choice(USERS.replace(lease.user, ""))
            give = commands.Transfer(
                lease_id=self.lease_ids[lease.name], to_user=user, may_hold=True, may_maintain=False
            )
            await self._take(
                Step(give, lambda model: "granted" if model.transfer(lease, user) else "refused", lease.user)
            )

    def _label_of(self, wanted):
        """Under quotas a list has one label, since which of two equal offers a waiter is judged by is not defined."""
        return f"list {self.lists.index(wanted)}" if self.has_quotas and wanted in self.lists else ""

    async def _reserve(self):
        name, wanted = f"r{next(self.names)}", self.chance.choice(self.lists)
        user, label = self._a_user(), self._label_of(wanted)
        # On the half minute, where no lease begins or ends.
        ahead, minutes = self.chance.choice((20.5, 65.5, 130.5, 260.5)), self.chance.choice((50, 200))
        settings = {"most": 99, "horizon": timedelta(days=9), "cleanup": timedelta(minutes=CLEANUP)}
        command = commands.Reserve(
            reservation_id=self.reservation_ids.setdefault(name, uuid4()),
            request=booking_of(wanted, name, label, duration=timedelta(minutes=minutes)),
            starts_at=datetime.now(UTC) + timedelta(minutes=ahead),
            start_order="",
            **settings,
        )
        answer = await Reservations(self.store, **settings).make(command, commands.Sender(user, user))
        made = answer.get("reservation", {})
        self.reached.add("reserved" if made else "reserved over a quota" if "most" in answer else "no slot")
        chosen = wanted if label else (wanted[int(made.get("label", 0))],)

        def in_model(model):
            keys, starts = frozenset(made.get("keys", ())), model.now + ahead
            assert model.reserve(Reservation(name, wanted, chosen, keys, starts, starts + minutes, user, label))

        await self._take(Step(commands.ApplyDeadlines(), in_model))

    async def _start(self):
        if not self.model.reservations:
            return
        chosen = min(self.model.reservations.values(), key=lambda each: each.starts + self.chance.randrange(60))
        starts = {"reservation_id": self.reservation_ids[chosen.name], "confirm_within": timedelta(minutes=1)}
        answer = await self._send(booking_of(chosen.alternatives, chosen.name, chosen.label, **starts), chosen.user)
        if "lease" in answer:
            await self._send(commands.Confirm(lease_id=answer["lease"]["lease_id"]), chosen.user)
            self.reached.add("started" if {*answer["lease"]["keys"]} == chosen.keys else "moved")
        else:
            self.reached.add("late" if chosen.starts < self.model.now else "not due")

        def in_model(model):
            assert model.start(chosen) == _outcome(answer)

        await self._take(Step(commands.ApplyDeadlines(), in_model))

    async def _cancel(self):
        if self.model.reservations:
            name = self.chance.choice(list(self.model.reservations))
            cancel = commands.CancelReservation(reservation_id=self.reservation_ids[name], is_admin=False)
            await self._take(Step(cancel, lambda model: model.close(name), self.model.reservations[name].user))

    async def _time_passes(self, minutes=None):
        minutes = minutes or self.chance.choice((25, 45, 70))
        await pass_time(self.sql, timedelta(minutes=minutes))
        steps = [Step(commands.ApplyDeadlines(), lambda model: model.pass_time(minutes))]
        if self.has_quotas and self.has_reservations:
            # The store sees that a waiter would now run into its own reservation only when it next looks at its line.
            steps.append(self._set_members(self.model.members))
        await self._take(*steps)

    async def _take(self, *steps):
        """Steps that are sent together share a batch, and run in their order."""
        answers = await asyncio.gather(*(self._send(step.command, step.user) for step in steps))
        await self.store.change(commands.ServeQueue())
        seen, self.model.favourites = await self._read()
        self.model.now += TICK
        for step, answer in zip(steps, answers, strict=True):
            assert step.in_model(self.model) in (None, _outcome(answer)), step.command
            self.model.serve()
        assert seen == _state_of(self.model), steps

    def _send(self, command, user="u"):
        if isinstance(command, str):
            return self.store.heartbeat(command, user)
        return self.store.change(command, commands.Sender(user, user))

    async def _read(self):
        live = await Queries(self.store).leases(holder="", key_prefix="", host="", after_serial=0, limit=999)
        for lease in live:
            self.lease_ids[lease["note"]] = lease["lease_id"]
            if lease["confirm_by"]:
                await self._send(commands.Confirm(lease_id=lease["lease_id"]), lease["holder"])
                self.reached.add(
                    "an address after a wait" if {*ADDRESSES} & {*lease["keys"]} else "a grant after a wait"
                )
        rows = await self.sql.fetch("SELECT k.*, l.note FROM leases.keys k LEFT JOIN leases.leases l USING (lease_id)")
        queue = await Queries(self.store).queue()
        lines = {line["list_id"]: frozenset(line["earmarks"]) for line in queue["lines"]}
        earmarks = {waiter["note"]: lines.get(waiter["list_id"], frozenset()) for waiter in queue["waiters"]}
        over_quota = {waiter["note"] for waiter in queue["waiters"] if waiter["over_quota"]}
        self.reached.update("passed over" for _ in over_quota)
        seen = {
            "holders": {row["key"]: row["note"] for row in rows if row["note"]},
            "tokens": {row["key"]: row["token"] for row in rows if row["token"]},
            "pinned": {row["key"] for row in rows if row["pins"]},
            "frozen": {row["key"] for row in rows if row["freezes"]},
            "unhealthy": {row["key"] for row in rows if row["fitness"] == "unhealthy"},
            "queue": list(earmarks.items()),
            "over quota": over_quota,
            "reserved": {tuple(row) for row in await self.sql.fetch(RESERVED)},
            "asked to yield": {lease["note"] for lease in live if lease["yield_by"]},
        }
        return seen, {self.lists[int(name.split()[1])]: keys for name, keys in earmarks.items() if " " in name}

    def _alternatives(self):
        def groups():
            keys = self.chance.sample(KEYS, 3)
            named = self.chance.choice(
                (Group(1, ((keys[0],),)), Group(1, (tuple(keys[:2]),)), Group(2, tuple((key,) for key in keys)))
            )
            pool = Group(self.chance.choice((1, 2, 2, 3, 5)), tuple((key,) for key in ADDRESSES), is_pool=True)
            # As a bed's devices are listed.
            one_by_one = tuple(Group(1, ((key,),)) for key in keys[:2]) if self._happens(0.3) else (named,)
            return (*one_by_one, pool) if self._happens(0.3) else one_by_one

        return tuple(groups() for _ in range(self.chance.choice((1, 1, 2, 3))))

    def _any_step(self):
        kinds = (self._ask,) * 5 + (self._release,) * 3 + (self._renew, self._keep, self._give_way, self._leave)
        while not (step := self.chance.choice((*kinds, self._pin, self._unpin, self._freeze, self._thaw))()):
            pass
        return step

    def _ask(self, wanted=None, kind=None, *, waits=None, beats=None):
        name = next(self.names)
        if wanted is None:
            wanted, beats = self.chance.choice(self.lists), self._happens(0.5)
            kind = self.chance.choice(("production", "production", "production", "urgent", "maintenance"))
            waits, name = self.chance.choice((None, 90, 600, 600)), f"{name} {self.lists.index(wanted)}"
        minutes = self.chance.choice((60, 240))
        by_name = len(wanted) == 1 and len(wanted[0]) == 1 and len(wanted[0][0].options) == 1
        user, label = self._a_user(), "" if by_name else self._label_of(wanted)
        request = Request(name, wanted, minutes, kind == "maintenance", beats, int(kind == "urgent"), user, label)
        asking = booking_of(
            wanted,
            name,
            label,
            duration=timedelta(minutes=minutes),
            term="TERM_HEARTBEAT" if beats else "TERM_BOOKING",
            policy="HAND_OVER_POLICY_PREEMPT" if beats else "HAND_OVER_POLICY_WAIT",
            purpose="PURPOSE_MAINTENANCE" if request.maintains else "PURPOSE_PRODUCTION",
            priority=request.priority,
        )
        if by_name:
            asking = replace(asking, keys=wanted[0][0].options[0], list_digest=None, list=None)
        if waits:
            asking = commands.Wait(request=asking, waiter=name, timeout=timedelta(minutes=waits), **STREAM)
        return Step(
            asking, lambda model: model.ask(replace(request, deadline=model.now + (waits or 0)), waits=waits), user
        )

    def _leave(self):
        if waiting := self.model.in_state("waiting"):
            name = self.chance.choice(waiting).name
            return Step(commands.Leave(waiter=name), lambda model: model.end(model.requests[name]), self._user_of(name))
        return None

    def _release(self, name=None):
        forced, elsewhere = (False, False) if name else (self._happens(0.3), self._happens(0.3))
        if name := name or self._a_lease():
            lease_id = self.lease_ids[name]
            return Step(
                commands.ForceRelease(lease_id=lease_id, reason="needed")
                if forced
                else commands.Release(lease_id=lease_id, process_may_be_running=elsewhere),
                lambda model: model.end(model.requests[name], forced=forced, elsewhere=elsewhere),
                self._user_of(name),
            )
        return None

    def _renew(self):
        beat = self._happens(0.5)
        if name := self._a_lease():
            lease_id = self.lease_ids[name]
            return Step(
                lease_id
                if beat
                else commands.Extend(lease_id=lease_id, duration=timedelta(hours=1), may_maintain=True),
                lambda model: "granted" if model.renew(model.requests[name], by_heartbeat=beat) else "refused",
                self._user_of(name),
            )
        return None

    def _keep(self):
        if name := self._a_lease():
            return Step(
                commands.Keep(lease_id=self.lease_ids[name], duration=timedelta(minutes=107), may_maintain=True),
                lambda model: "granted" if model.keep(model.requests[name], 107) else "refused",
                self._user_of(name),
            )
        return None

    def _give_way(self):
        elsewhere = self._happens(0.2)
        if asked := self.model.asked_to_yield:
            name = self.chance.choice(asked).name
            return Step(
                commands.Yield(lease_id=self.lease_ids[name], process_may_be_running=elsewhere),
                lambda model: model.give_way(model.requests[name], elsewhere=elsewhere),
                self._user_of(name),
            )
        return None

    def _pin(self):
        service, pin_id = self.chance.choice(list(LAB_HOSTS)), next(self.names)
        pin = {"pin_id": pin_id, "service": service, "lab_host": LAB_HOSTS[service], "keys": []}
        if name := self._a_lease():
            return Step(
                commands.Pin(lease_id=self.lease_ids[name], forbids_preemption=False, **pin),
                lambda model: "done" if model.pin(model.requests[name], service, pin_id) else "refused",
                self._user_of(name),
            )
        return None

    def _unpin(self):
        if pin := next(iter(self.model.pins), None):
            service, pin_id = pin
            unpin = commands.Unpin(service=service, lab_host=LAB_HOSTS[service], pin_id=pin_id)
            return Step(unpin, lambda model: model.pins.pop(pin, None) and None)
        return None

    def _freeze(self):
        key = self.chance.choice((*KEYS, ADDRESSES[0]))
        if len(self.model.freezes) < 2:
            freeze = commands.Freeze(keys=[key], reason="broken")
            return Step(freeze, lambda model: model.freezes.append({key}))
        return None

    def _thaw(self):
        if not self.model.frozen:
            return None
        key = self.chance.choice(sorted(self.model.frozen))

        def thaw(model):
            model.freezes = [each for each in model.freezes if key not in each]

        which = {"freeze_id": "", "any_freeze": True, "force": False}
        return Step(commands.Thaw(keys=[key], reason="mended", **which), thaw)

    def _a_user(self):
        return self.chance.choice(USERS) if self.has_quotas else USERS[0]

    def _user_of(self, name):
        return self.model.requests[name].user

    def _a_lease(self):
        recent = list(self.lease_ids)[-5:]
        return self.chance.choice(recent) if recent else None

    def _happens(self, likelihood):
        return self.chance.random() < likelihood


def _outcome(answer):
    if "refused" in answer:
        return "refused"
    return "queued" if "ticket" in answer else "granted" if "lease" in answer else "done"


def _state_of(model):
    return {
        "holders": {key: holder.name for key, holder in model.holders.items()},
        "tokens": dict(model.tokens),
        "pinned": model.pinned,
        "frozen": model.frozen,
        "unhealthy": model.unhealthy,
        "queue": [(each.name, model.earmarks.get(each.line, frozenset())) for each in model.queue],
        "over quota": {each.name for each in model.queue if each.is_over_quota},
        "reserved": {(key, name) for name, each in model.reservations.items() for key in each.keys},
        "asked to yield": {each.name for each in model.asked_to_yield},
    }


@pytest.mark.parametrize("is_sliced", [False, True])
async def test_the_store_agrees_with_the_model(migrated_url, is_sliced):
    reached, sql = set(), await asyncpg.connect(migrated_url)
    await set_time_slice(sql, "0" if is_sliced else "1 hour")
    async with connect(DatabaseSettings(database_url=migrated_url), "leases") as database:
        store = Store(database, 8)
        await store.change(
            commands.Configure(
                terms=TERMS, most_locks=99, most_waiters=99, most_lock_history_bytes=2**40, is_synchronous=False
            )
        )
        try:
            for seed in range(is_sliced, STORIES, 2):
                await Story(seed, store, sql, reached, is_sliced=is_sliced).play()
        finally:
            await sql.close()
    assert reached >= {
        "a grant after a wait",
        "an address after a wait",
        "its process has stopped",
        "its TTL has passed",
        "kept as a booking",
    }
    assert reached >= {"EVENT_KIND_RETURNED", "EVENT_KIND_RESUMED", "END_CAUSE_PREEMPTED", "END_CAUSE_EXPIRED"}
    assert reached >= {"reserved", "no slot", "not due", "started", "late"}
    assert reached >= {"passed over", "reserved over a quota", "EVENT_KIND_TRANSFERRED"}
