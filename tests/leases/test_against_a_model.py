"""Random sequences of changes give the same holders, tokens and queue in PostgreSQL as in the model."""

import asyncio
from contextlib import AsyncExitStack
from datetime import timedelta
from itertools import count
from uuid import uuid4

import asyncpg
from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

from bedkeeper_common.database import connect
from bedkeeper_common.migrations import migrate
from bedkeeper_common.settings import DatabaseSettings
from bedkeeper_leases import alternatives, terms
from bedkeeper_leases.store import Store
from tests.support.lease_model import GRACE, Model, Request
from tests.support.leasing import pass_time

KEYS = st.frozensets(st.sampled_from("abc"), min_size=1, max_size=2)
PICK = st.integers(0, 20)
TERMS = terms.by_prefix({"": terms.Terms(grace=timedelta(minutes=GRACE), total=timedelta(days=999))})
STREAM = {"replica": str(uuid4()), "stream": str(uuid4())}
TABLES = "leases, keys, pins, events, event_keys, lists, alternatives, pool_ranges, blocks, waiters, lines, earmarks"


class Machine(RuleBasedStateMachine):
    def __init__(self, run, store, sql, reached):
        super().__init__()
        self.run, self.store, self.sql, self.reached = run, store, sql, reached
        self.model, self.names, self.lease_ids = Model(), map(str, count()), {}
        run(sql.execute(";".join(f"DELETE FROM leases.{table}" for table in TABLES.split(", ")[::-1])))

    def change(self, action, **arguments):
        return self.run(self.store.change({"action": action, "caller": "u", "terms": TERMS, **arguments}))

    def leases(self):
        return [each for each in self.model.requests if each.name in self.lease_ids][-5:]

    def on_lease(self, action, pick, **arguments):
        request = self.leases()[pick % len(self.leases())]
        return request, "refused" not in self.change(action, lease_id=self.lease_ids[request.name], **arguments)

    @rule(keys=KEYS, hours=st.sampled_from([1, 4]), waits=st.sampled_from([None, 90, 600, 600]), beats=st.booleans(),
          kind=st.sampled_from(["production", "production", "urgent", "maintenance"]))  # fmt: skip
    def ask(self, keys, hours, waits, beats, kind):
        request = Request(next(self.names), keys, 60 * hours, kind == "maintenance", beats, int(kind == "urgent"))
        request.deadline = self.model.now + (waits or 0)
        answer = self.change(
            "wait" if waits else "acquire",
            list_digest="".join(sorted(keys)),
            list=alternatives.storable(alternatives.all_of(sorted(keys)), most=1),
            duration=3600 * hours,
            timeout=60 * (waits or 0),
            term="TERM_HEARTBEAT" if beats else "TERM_BOOKING",
            policy="HAND_OVER_POLICY_PREEMPT" if beats else "HAND_OVER_POLICY_WAIT",
            purpose="PURPOSE_MAINTENANCE" if request.maintains else "PURPOSE_PRODUCTION",
            priority=request.priority,
            note=request.name,
            waiter=request.name,
            station="",
            **STREAM,
        )
        outcome = "granted" if "lease" in answer else "queued" if "ticket" in answer else "refused"
        assert outcome == self.model.ask(request, waits=bool(waits))

    @rule(key=st.sampled_from("abc"), then=st.sampled_from(["nothing", "yield", "grace"]), ends=st.booleans())
    def interrupt(self, key, then, ends):
        """A hand-over takes more steps in a row than chance often gives."""
        for kind in ("production", "maintenance"):
            self.ask(frozenset(key), hours=4, waits=600, beats=True, kind=kind)
            self.agrees_with_the_model()
        if then == "grace":
            self.time_passes(GRACE)
        elif then == "yield" and self.model.asked_to_yield:
            self.give_way(elsewhere=False)
        self.agrees_with_the_model()
        if ends:
            for request in self.model.requests[-2:]:
                if request in self.model.stopping or (request.maintains and request.state == "holding"):
                    self.change("release", lease_id=self.lease_ids[request.name])
                    self.model.end(request)
                    self.agrees_with_the_model()

    @precondition(lambda self: self.model.in_state("waiting"))
    @rule(pick=PICK)
    def leave(self, pick):
        waiting = self.model.in_state("waiting")
        self.change("leave", waiter=(request := waiting[pick % len(waiting)]).name)
        self.model.end(request)

    @precondition(lambda self: self.lease_ids)
    @rule(pick=PICK, forced=st.booleans(), elsewhere=st.booleans())
    def release(self, pick, forced, elsewhere):
        request, _ = self.on_lease("force_release" if forced else "release", pick, process_may_be_running=elsewhere)
        self.model.end(request, forced=forced, elsewhere=elsewhere)

    @precondition(lambda self: self.lease_ids)
    @rule(pick=PICK, beat=st.booleans())
    def renew(self, pick, beat):
        request, done = self.on_lease("heartbeat" if beat else "extend", pick, duration=3600)
        assert done == (request.state != "over" and request.beats == beat)
        if done:
            request.expires = self.model.now + request.minutes if beat else request.expires + 60
            self.model.tokens.update(request.keys if request.state == "holding" and not beat else ())

    @precondition(lambda self: self.model.asked_to_yield)
    @rule(elsewhere=st.booleans())
    def give_way(self, elsewhere):
        request = self.model.asked_to_yield[0]
        self.change("yield", lease_id=self.lease_ids[request.name], process_may_be_running=elsewhere)
        self.model.give_way(request, elsewhere=elsewhere)

    @precondition(lambda self: self.lease_ids)
    @rule(pick=PICK)
    def pin(self, pick):
        pin = {"pin_id": next(self.names), "service": "dispatch", "keys": [], "forbids_preemption": False}
        request, done = self.on_lease("pin", pick, **pin)
        assert done == (self.model.may_touch(request) and not request.keys & self.model.pinned)
        if done:
            self.model.pins[pin["pin_id"]] = request.keys

    @precondition(lambda self: self.model.pins)
    @rule()
    def unpin(self):
        self.change("unpin", service="dispatch", pin_id=self.model.pins.popitem()[0])

    @precondition(lambda self: not self.model.freezes)
    @rule(key=st.sampled_from("abc"))
    def freeze(self, key):
        self.change("freeze", keys=[key], actor="u", reason="broken")
        self.model.freezes.append({key})

    @precondition(lambda self: self.model.freezes)
    @rule(keys=KEYS)
    def thaw(self, keys):
        self.change("thaw", keys=sorted(keys), actor="u", reason="mended", freeze_id="", any_freeze=True, force=False)
        self.model.freezes = [each for each in self.model.freezes if not each & keys]

    @rule(minutes=st.sampled_from([25, 45, 70]))
    def time_passes(self, minutes):
        self.run(pass_time(self.sql, timedelta(minutes=minutes)))
        self.model.pass_time(minutes)

    @invariant()
    def agrees_with_the_model(self):
        self.model.serve()
        live = self.run(self.store.leases(holder="", key_prefix="", host="", after_serial=0, limit=999))
        for lease in live:
            self.lease_ids[lease["note"]] = lease["lease_id"]
            if lease["confirm_by"]:
                self.change("confirm", lease_id=lease["lease_id"])
                self.reached.add("granted after a wait")
        rows = self.run(
            self.sql.fetch("SELECT k.*, l.note FROM leases.keys k LEFT JOIN leases.leases l USING (lease_id)")
        )
        assert {row["key"]: row["note"] for row in rows if row["note"]} == {
            key: holder.name for key, holder in self.model.holders.items()
        }
        assert {row["key"]: row["token"] for row in rows if row["token"]} == self.model.tokens
        assert {row["key"] for row in rows if row["pins"]} == self.model.pinned
        assert {row["key"] for row in rows if row["freezes"]} == self.model.frozen
        assert [row["note"] for row in self.run(self.store.queue())["waiters"]] == [w.name for w in self.model.queue]
        assert {lease["note"] for lease in live if lease["yield_by"]} == {
            each.name for each in self.model.asked_to_yield
        }

    def teardown(self):
        assert self.change("audit", rebuild=False) == {"keys": [], "lease_ids": []}
        happened = "SELECT unnest(ARRAY[lease->>'end_cause', kind, reason]) FROM leases.events"
        self.reached.update(row[0] for row in self.run(self.sql.fetch(happened)))


def test_the_store_agrees_with_the_model(database_url):
    reached, stack = set(), AsyncExitStack()
    # A loop of its own, which leaves the one that async tests share in place.
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:

        def run(work):
            return runner.get_loop().run_until_complete(work)

        database = run(stack.enter_async_context(connect(DatabaseSettings(database_url=database_url), "leases")))
        try:
            run(migrate(database, "bedkeeper_leases"))
            sql = run(asyncpg.connect(database_url))
            stack.push_async_callback(sql.close)
            chosen = settings(
                max_examples=15, stateful_step_count=50, deadline=None, database=None, suppress_health_check=HealthCheck
            )
            run_state_machine_as_test(seed(2026)(lambda: Machine(run, Store(database), sql, reached)), settings=chosen)
        finally:
            run(stack.aclose())
    assert reached >= {"granted after a wait", "EVENT_KIND_RESUMED", "END_CAUSE_PREEMPTED", "END_CAUSE_EXPIRED"}
    assert reached >= {"its process has stopped", "its TTL has passed"}
