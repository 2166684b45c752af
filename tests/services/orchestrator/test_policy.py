"""Pools, terms and limits, from the document `policy` to each way of getting a bed."""

import asyncio
from datetime import timedelta

import pytest

from bedkeeper import errors
from bedkeeper.api.identity.v1.identity_service_pb2 import FEATURE_BEDS, FEATURE_MAINTENANCE
from bedkeeper.api.leases.v1.lease_pb2 import Tenure
from bedkeeper.api.orchestrator.v1.run_pb2 import Acquire
from bedkeeper.cli.reports import csv_of
from bedkeeper.contract.usage import usage_of
from bedkeeper_common.callers import Service
from bedkeeper_inventory.policy import sender
from tests.support.booking import bed, book, booking_need, change, manifest_of, publish, release, search
from tests.support.hub import Actor
from tests.support.leasing import HOUR, MAINTENANCE, acquire, events_of, pass_time
from tests.support.policies import DEMO, SOAK, done, lab_of, member, queue_of, set_policy, waiting

DAY = timedelta(days=1)


async def test_a_restricted_bed_is_neither_given_nor_offered_to_others(hub, alice, bob):
    await publish(hub, lab_of(a="demo", b="ci"))
    sam = await member(hub, "sam", "sales")
    before, other = await book(alice), await book(alice)
    assert before.lease.label == "a"
    named, unnamed = await waiting(hub, bob, "a"), await waiting(hub, bob)
    await set_policy(hub, dry_run=True, pools=[DEMO])
    assert len(await queue_of(hub)) == 2

    await set_policy(hub, pools=[DEMO])
    with pytest.raises(errors.NotAvailableToYou, match="in the pool demo, which is only for the team sales"):
        await done(named)
    await alice.leases.CheckFence(lease_id=before.lease.lease_id, keys=before.lease.keys)
    assert (await alice.orchestrator.ReplayRun(run_id=before.run.run_id)).identical
    await alice.orchestrator.RecheckRun(run_id=before.run.run_id)
    with pytest.raises(errors.NotAvailableToYou, match="you are not a member"):
        await change(alice, extend={"lease_id": before.lease.lease_id})
    with pytest.raises(errors.NotAvailableToYou, match=r"bob is not a member.* provider's groups"):
        await alice.leases.TransferLease(lease_id=before.lease.lease_id, to_user="bob")
    with pytest.raises(errors.NotAvailableToYou, match="bob is not a member"):
        await alice.leases.ShareLease(lease_id=before.lease.lease_id, user="bob")
    await alice.leases.ShareLease(lease_id=before.lease.lease_id, user="sam")
    await alice.leases.TransferLease(lease_id=before.lease.lease_id, to_user="sam")
    await release(sam, before)

    with pytest.raises(errors.LeaseUnavailable, match=r"^b \("):
        await book(bob, teams=["sales"])
    await release(alice, other)
    assert (await done(unnamed)).lease.label == "b"
    assert [row.bed for row in (await search(bob)).result.search.beds] == ["b"]
    found = await search(sam)
    assert [row.bed for row in found.result.search.beds] == ["a", "b"]
    assert (await sam.orchestrator.ReplayRun(run_id=found.run_id)).identical
    with pytest.raises(errors.NoMatchingBed, match="1 bed is kept for other teams") as refusal:
        await book(bob, where=["env=demo"])
    assert refusal.value.metadata["nearest"] == "b"
    assert [(await each.orchestrator.ListBeds()).kept_for_other_teams for each in (bob, sam, hub.admin)] == [
        ["a"],
        [],
        [],
    ]
    shown = [await each.orchestrator.GetBed(bed="a") for each in (bob, sam, hub.admin)]
    assert [each.is_kept_for_other_teams for each in shown] == [True, False, False]

    await hub.admin.identity.UpdateUser(name="sam", acts_for={"names": ["bob"]})
    await hub.admin.identity.UpdateUser(name="bob", acts_for={"names": ["sam"]})
    await hub.refresh_trust()
    mia = await hub.add_user("mia", features=[FEATURE_BEDS, FEATURE_MAINTENANCE])
    for way_in in (
        book(bob, "a"),
        book(bob, "a", need={"client": 1}),
        book(alice, "b", other_beds=["a"]),
        book(sam.as_person("bob"), "a"),
        change(mia, acquire=Acquire(booking=booking_need("a"), tenure=MAINTENANCE)),
        # As for one operation of a time-shared instrument.
        acquire(await hub.service(Service.ORCHESTRATOR, bob), "bed/a/lb0"),
    ):
        with pytest.raises(errors.NotAvailableToYou, match="pool demo"):
            await way_in
    await release(hub.admin, await book(hub.admin, "a"))
    await release(sam, await book(bob.as_person("sam")))

    # A manifest moves beds between pools, and a user leaves a team.
    await publish(hub, lab_of(a="ci", b="ci", c="demo"))
    assert (await book(alice)).lease.label == "a"
    with pytest.raises(errors.NotAvailableToYou):
        await book(alice, "c")
    await hub.admin.identity.UpdateUser(name="sam", teams={})
    await hub.refresh_trust()
    with pytest.raises(errors.NotAvailableToYou):
        await book(sam, "c")
    await set_policy(hub)
    assert (await book(sam)).lease.label == "c"


async def test_a_pools_term_covers_its_addresses_and_an_admin_may_exceed_any(hub, alice):
    await publish(hub, lab_of(a="soak", b="ci"))
    await set_policy(hub, pools=[SOAK])
    ordinary = await book(alice, where=["env!=demo"])
    assert ordinary.lease.label == "b"
    await release(alice, ordinary)
    with pytest.raises(errors.NoMatchingBed, match="a is in the pool soak, so name it or ask with --where env=soak"):
        await book(alice, avoid_beds=["b"])
    for names, length, cap in ((["a"], 8 * DAY, "604800s"), (["b"], DAY, "28800s"), (["a", "b"], DAY, "28800s")):
        with pytest.raises(errors.LeaseTermExceeded) as refusal:
            await book(alice, names[0], other_beds=names[1:], duration=length)
        assert refusal.value.metadata["cap"] == cap
    soak = await book(alice, labels={"env": "soak"}, addresses=1, duration=6 * DAY)
    assert any(key.startswith("ip/") for key in soak.lease.keys)
    extend = {"lease_id": soak.lease.lease_id, "duration": DAY}
    await change(alice, extend=extend)
    with pytest.raises(errors.LeaseTermExceeded):
        await change(alice, extend=extend)

    beyond = Acquire(booking=booking_need("b"), duration=3 * DAY, tenure=Tenure(exceed_term_reason="a trade show"))
    for attempt in (change(alice, acquire=beyond), change(alice, extend=extend | {"exceed_term_reason": "please"})):
        with pytest.raises(errors.NotAvailableToYou):
            await attempt
    lease_id = (await change(hub.admin, acquire=beyond)).lease.lease_id
    lease = (await change(hub.admin, extend=extend | {"lease_id": lease_id, "exceed_term_reason": "day four"})).lease
    assert lease.expires_at - lease.granted_at == 4 * DAY
    reasons = [event.reason for event in await events_of(hub.admin, lease_id=lease_id) if event.reason]
    assert reasons == ["beyond its term: a trade show", "beyond its term: day four"]
    assert not (await hub.admin.leases.AuditLeases()).ListFields()


async def test_twenty_racing_requests_on_two_replicas_cannot_pass_a_limit(hub, alice):
    await publish(hub, manifest_of(*(bed(f"b{number}", executor=f"gateway{number}") for number in range(26))))
    second = await hub.start(Service.LEASES)
    replica = await hub.start(Service.ORCHESTRATOR, leases_address=second)
    channels = hub.channels | {
        Service.LEASES: await hub.connect(second),
        Service.ORCHESTRATOR: await hub.connect(replica),
    }
    gifts = [(await book(alice)).lease for _ in range(4)]
    await set_policy(hub, limits=[{"user": "*", "beds": 9}, {"team": "qa", "beds": 2}])
    quentin = await member(hub, "quentin", "qa")
    team = [await member(hub, "quinn", "qa"), Actor(channels, quentin.token, quentin.user)]

    token = (await hub.service(Service.DISPATCH)).token
    dispatch = [
        Actor(via, token, each.user, acts_for_user=True)
        for via, each in zip((hub.channels, channels), team, strict=True)
    ]

    async def job(number):
        """As dispatch asks for a job's bed."""
        order = {"lease_for_job_id": str(number), "acquire": {"booking": {}}, "order": {}}
        stream = dispatch[number % 2].orchestrator.FollowRun(start={"parameters": {"bed_job": order}})
        return [each async for each in stream]

    async def held():
        leases = (await hub.admin.leases.ListLeases()).leases
        return [lease for lease in leases if lease.holder != "alice"]

    def transfer(number):
        giver = Actor(channels if number % 2 else hub.channels, alice.token)
        return giver.leases.TransferLease(lease_id=gifts[number].lease_id, to_user=("quinn", "quentin")[number % 2])

    for calls in (
        lambda: [book(team[number % 2]) for number in range(20)],
        lambda: [book(team[number % 2], bed_count=2) for number in range(6)],
        lambda: map(job, range(20)),
        lambda: [*map(transfer, range(4)), *(book(team[number % 2]) for number in range(4))],
    ):
        results = await asyncio.gather(*calls(), return_exceptions=True)
        assert {type(each) for each in results if isinstance(each, Exception)} == {errors.QuotaExceeded}
        assert sum(len(lease.parts) or 1 for lease in await held()) == 2
        for lease in await held():
            await hub.admin.leases.ForceReleaseLease(lease_id=lease.lease_id, reason="the next round")


async def test_a_waiter_over_its_limit_keeps_its_place_and_holds_up_nobody(hub, alice, bob):
    await publish(hub, lab_of(a="ci", b="ci", c="ci", d="ci"))
    quinn, quentin = await member(hub, "quinn", "qa"), await member(hub, "quentin", "qa")
    limits = [{"user": "*", "beds": 1}, {"user": "Quinn", "beds": 5}, {"team": "qa", "beds": 2}]
    await set_policy(hub, limits=limits)
    own = await book(alice, "a", need={"client": 1})
    await release(alice, await book(alice, "a", need={"load-balancer": 1}))
    with pytest.raises(errors.QuotaExceeded, match=r"You may hold 1 bed at a time, and have 1: a\.") as refusal:
        await book(alice)
    assert {"user": "alice", "limit": "1", "held": "1"}.items() <= refusal.value.metadata.items()
    with pytest.raises(errors.QuotaExceeded, match="This asks for 3"):
        await change(quinn, acquire=Acquire(booking=booking_need(bed_count=3), wait={"timeout": HOUR}))
    await acquire(alice, "lock/free-of-charge")

    # It earmarks the free bed until a colleague takes the team over the limit.
    pair = await waiting(hub, quinn, "a", other_beds=["b"])
    with pytest.raises(errors.LeaseUnavailable, match="earmarked"):
        await book(bob, "b")
    colleagues = await book(quentin, "c")
    assert [each.reason for each in await queue_of(hub)] == ["The team qa may hold 2 beds at a time, and has 1: c"]
    bobs = await book(bob, "b")
    first, second = await waiting(hub, alice), await waiting(hub, alice)
    await release(bob, bobs)
    await release(bob, await book(bob))
    await release(quentin, colleagues)
    await release(alice, own)
    assert [part.label for part in (await done(pair)).lease.parts] == ["a", "b"]
    assert (await done(first)).lease.label in "cd"
    assert [(each.user, each.position) for each in await queue_of(hub)] == [("alice", 1)]

    late = await waiting(hub, quentin, timeout=HOUR / 4)
    await pass_time(await hub.sql(), HOUR / 2)
    with pytest.raises(errors.QuotaExceeded, match=r"Gave up after waiting 15 min\. The team qa"):
        await done(late)
    await set_policy(hub, limits=[{"user": "alice", "beds": 2}, {"team": "*", "beds": 1}])
    await done(second)
    # The team is over its new limit, which ends no lease and keeps none from a colleague.
    await quinn.leases.TransferLease(lease_id=(await pair).lease.lease_id, to_user="quentin")

    usage = usage_of(await bob.leases.GetUsage(within=DAY), [])
    [qa] = usage.teams
    assert (qa.name, qa.leases, qa.waits, qa.timeouts) == ("qa", 2, 1, 1)
    assert HOUR <= qa.held < 2 * HOUR
    assert '"qa","team"' in csv_of(usage).decode()


async def test_a_wrong_policy_is_refused_whole_with_each_place_named(hub, alice):
    await publish(hub, lab_of(a="demo"))
    await member(hub, "sally", "sales")
    limits = [{"team": "*", "beds": 9}, {"team": "sales", "beds": 8}, {"team": "salse", "beds": 1}]
    published = await set_policy(hub, pools=[DEMO, SOAK], limits=limits)
    assert [each.pointer for each in published.warnings] == ["/pools/1/where", "/limits/2/team"]
    assert published.warnings[1].fix == "Did you mean 'sales'?"
    wrong = b"""
schema: lab-policy@1
pools:
  - {name: demo, where: [evn=demo], team: [sales]}
  - {name: Demo, where: [], teams: [], longest: 7}
  - {name: new, where: ["build>=2", "env=("], teams: [a b], only_if_asked: maybe}
limits:
  - {user: "*", team: qa, beds: 1}
  - {team: qa, beds: -1}
  - {team: QA}
limit: []
"""
    checked = await hub.admin.documents.CheckDocument(name="policy", content=wrong)
    assert sorted(each.pointer for each in checked.problems) == [
        *("/limit", "/limits/0", "/limits/1/beds", "/limits/2/beds", "/limits/2/team"),
        *("/pools/0/team", "/pools/0/where/0", "/pools/1/longest", "/pools/1/name", "/pools/1/teams", "/pools/1/where"),
        *("/pools/2/only_if_asked", "/pools/2/teams/0", "/pools/2/where/0", "/pools/2/where/1"),
    ]
    for content in (wrong, b"", b"[]", b"pools: []"):
        with pytest.raises(errors.InvalidDocument):
            await hub.admin.documents.PublishDocument(name="policy", content=content)
    with pytest.raises(errors.NotAvailableToYou):
        await book(alice, "a")


async def test_a_publish_that_fails_after_reaching_the_lease_service_is_undone(hub, alice, monkeypatch):
    await publish(hub, lab_of(a="demo"))
    await set_policy(hub, pools=[DEMO])
    senders, send = [], sender.PolicySender.send

    async def lose_the_answer(self, *arguments):
        senders.append(self)
        await send(self, *arguments)
        raise errors.Unavailable("The answer was lost.")

    monkeypatch.setattr(sender.PolicySender, "send", lose_the_answer)
    with pytest.raises(errors.Unavailable):
        await set_policy(hub)
    await senders[0].follow()
    with pytest.raises(errors.NotAvailableToYou):
        await book(alice, "a")
