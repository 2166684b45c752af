"""What a bed's page says and offers in each state, from made-up answers of the lab."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from bedkeeper.api.identity.v1 import identity_service_pb2 as identity
from bedkeeper.api.inventory.v1 import bed_pb2 as beds
from bedkeeper.api.leases.v1 import lease_pb2 as api
from bedkeeper.api.leases.v1.reservation_pb2 import Reservation
from bedkeeper.api.orchestrator.v1.orchestrator_service_pb2 import GetBedResponse
from bedkeeper.api.orchestrator.v1.wait_pb2 import WAIT_STATE_TIMED_OUT, DetachedWait
from bedkeeper_web.lease_standing import warnings_of
from bedkeeper_web.sections.bed.access import access_to
from bedkeeper_web.sections.bed.holdings import holdings_of
from bedkeeper_web.sections.bed.marks import command_to_give_up, marks_of
from bedkeeper_web.sections.bed.offers import offers_of
from bedkeeper_web.sections.bed.safety import safety_of
from bedkeeper_web.sections.bed.view import BedView
from bedkeeper_web.topology import picture_of

NOON, HOUR = datetime(2030, 1, 1, 12, tzinfo=UTC), timedelta(hours=1)
LB, CH1, CH2, SCOPE, OVEN = "bed/a b/lb", "bed/a b/psu/ch1", "bed/a b/psu/ch2", "shared/scope", "shared/oven"
WHOLE = [LB, CH1, CH2, SCOPE]
DEVICES = [
    {"name": "lb", "keys": [LB], "agent": "rack", "has_ssh": True, "has_power": True},
    {"name": "psu", "keys": [CH1, CH2], "channels": ["CH1", "CH2"], "has_connection": True},
    {"name": "scope", "keys": [SCOPE], "shared": True},
    {"name": "oven", "keys": [OVEN], "shared": True, "has_connection": True, "access": beds.ACCESS_SHARED_READ},
]
ANN = identity.User(name="ann", features=[identity.FEATURE_BEDS, identity.FEATURE_INSTRUMENTS])
MIA = identity.User(name="mia", features=[identity.FEATURE_BEDS, identity.FEATURE_MAINTENANCE])
ADMIN = identity.User(name="admin", role=identity.ROLE_ADMIN)
ASKED = {"maintainer": "mia", "yield_by": NOON}
BEATING = {"term": api.TERM_HEARTBEAT, "ttl": timedelta(seconds=59), "policy": api.HAND_OVER_POLICY_PREEMPT}
WAITER = {"user": "mia", "label": "a b", "position": 1, "purpose": api.PURPOSE_MAINTENANCE, "deadline": NOON + HOUR}
OVERRIDE = "It overrides."


def lease(holder="ann", **fields):
    usual = {"label": "a b", "keys": WHOLE, "state": api.LEASE_STATE_ACTIVE, "term": api.TERM_BOOKING}
    times = {"granted_at": NOON - HOUR, "expires_at": NOON + 2 * HOUR}
    return api.Lease(**{"lease_id": holder, "holder": holder} | usual | times | fields)


def maintenance(holder="mia", **fields):
    return lease(holder, purpose=api.PURPOSE_MAINTENANCE, **fields)


def frozen(actor="admin", freeze_id="f", **fields):
    return {"freezes": [{"actor": actor, "freeze_id": freeze_id, "reason": "smoke", "frozen_at": NOON, **fields}]}


def pinned(service, lease_id="old", **fields):
    return {"pins": [{"service": service, "pin_id": "p", "lease_id": lease_id, **fields}]}


def view(me, *leases, lb=(), scope=(), booked=(), waits=(), reserved=(), **found):
    states = {key: dict(marks) for key, marks in ((LB, lb), (SCOPE, scope)) if marks}
    for each in leases:
        for key in set(each.keys) & {*WHOLE, OVEN}:
            states.setdefault(key, {}).update(lease_id=each.lease_id, holder=each.holder, purpose=each.purpose)
    facts = {
        "bed": "a b",
        "devices": [{"access": beds.ACCESS_EXCLUSIVE} | each for each in DEVICES],
        "subnets": [{"subnet": "192.0.2.0/24"}, {"subnet": "192.0.2.0/26"}],
        "key_states": [{"key": key, **state} for key, state in states.items()],
    }
    return BedView(GetBedResponse(facts=facts, leases=leases, **found), me, UTC, booked, waits, reserved)


def safety(seen, fence=""):
    return safety_of(seen, lambda _: fence)


def test_a_technician_whose_maintenance_ran_out_is_told_to_stop():
    assert safety(view(MIA, lb=frozen("mia"))).headline == "Do not touch"
    assert safety(view(MIA, lb=frozen())) is safety(view(ADMIN, lb=frozen())) is None


def test_the_hubs_words_to_a_technician_are_in_the_readers_zone():
    late = {"holder": "mia", "label": "a b", "purpose": api.PURPOSE_MAINTENANCE}
    said = "Held until 2030-01-01 12:00 UTC."
    for seen in (
        view(MIA, maintenance()),
        view(MIA, waiters=[WAITER | {"reason": said}]),
        view(MIA, reserved=[Reservation(**late, late_reason=said)]),
    ):
        assert safety(replace(seen, zone=ZoneInfo("Asia/Tokyo")), said).reasons == ["Held until 2030-01-01 21:00 JST."]


def test_a_lease_is_not_said_to_be_forced_out_under_its_running_job():
    asked = lease(**BEATING, hand_over=ASKED)
    idle, busy = (next(warnings_of(asked, [api.KeyState(**marks)], ANN, UTC)) for marks in ({}, pinned("dispatch")))
    assert ("forced out at 2030" in idle, "forced out once its job has finished" in busy) == (True, True)


def test_it_is_safe_under_maintenance_but_never_for_what_that_does_not_hold():
    whole = safety(view(MIA, maintenance(), lb=pinned("broker", "mia")))
    assert (whole.is_safe, whole.headline) == (True, "Safe now")
    assert "until 2030-01-01 14:00 UTC" in whole.outlook
    assert whole.reasons == ["Do not touch oven, which you do not hold and others may be using."]
    part = safety(view(MIA, maintenance(keys=[CH1]), lease(keys=[LB])))
    assert part.headline == "Safe now: only psu/CH1"
    assert "lb, psu/CH2, scope, oven" in part.reasons[0]
    assert safety(view(ADMIN, maintenance("admin", warning=OVERRIDE), lb=frozen())).is_safe
    assert safety(view(ANN, maintenance())) is safety(view(MIA, lease("mia"))) is None
    assert safety(view(MIA, maintenance(label="other", keys=[SCOPE]))) is None


@pytest.mark.parametrize(
    ("fields", "marks", "why"),
    [
        ({"state": api.LEASE_STATE_PROVISIONAL}, {}, "not confirmed"),
        ({}, frozen(), "Frozen by admin"),
        ({"warning": OVERRIDE}, frozen(freeze_id="lab"), "Closed"),
        ({"warning": OVERRIDE}, pinned("dispatch"), "A job may be running on lb"),
        ({}, pinned("dispatch", "mia"), "A job may be running on lb"),
        ({}, pinned("agent", lab_host="rack"), "until the agent rack has ended it"),
        ({}, pinned("broker", "mia", holder="max"), "Commands may still reach lb"),
        ({}, pinned("lease", holder="ci", stop_by=NOON), "The process of ci"),
        ({}, pinned("newer"), "Pinned by the newer service"),
        ({}, {"condition": {"is_claimed": True, "lab_host": "rack"}}, "rack is resetting or checking lb"),
        ({}, {"condition": {"former_lab_host": "old"}}, "old is resetting"),
    ],
)
def test_a_maintenance_lease_alone_does_not_make_it_safe(fields, marks, why):
    found = safety(view(MIA, maintenance(**fields), lb=marks))
    assert (found.is_safe, found.headline) == (False, "Do not touch yet")
    assert why in found.reasons[0]


def test_it_is_not_safe_without_a_fence_check_or_with_an_unknown_job_or_after_a_failed_wait():
    assert safety(view(MIA, maintenance()), "no answer").reasons == ["no answer"]
    assert not safety(view(MIA, maintenance(), jobs=[{"job_id": "j", "doubt": {"needs_admin": True}}])).is_safe
    acquire = {"booking": {"bed": "A B"}, "tenure": {"purpose": api.PURPOSE_MAINTENANCE}}
    assert (
        safety(view(MIA, waits=[DetachedWait(acquire=acquire, state=WAIT_STATE_TIMED_OUT)])).headline == "Do not touch"
    )


@pytest.mark.parametrize(
    ("holder", "marks", "outlook", "why"),
    [
        (lease(hand_over=ASKED), {}, "clear by 2030-01-01 14:00 UTC", "ann holds it until 2030-01-01 14:00 UTC"),
        (lease(hand_over=ASKED), {}, "gives up at 2030-01-01 13:00 UTC, which is sooner", "asked to yield"),
        (lease(hand_over=ASKED, **BEATING), {}, "clear by 2030-01-01 12:01 UTC", "forced out at 2030-01-01 12:00 UTC"),
        (lease(hand_over=ASKED, **BEATING), pinned("dispatch", "ann"), "No time", "a job that is running finishes"),
        (lease(term=api.TERM_HEARTBEAT, hand_over=ASKED), {}, "No time", "until its next checkpoint"),
        (lease(label="rack-7", keys=[SCOPE]), {}, "clear by", "ann holds scope through rack-7"),
    ],
)
def test_a_waiting_technician_reads_until_when_and_why(holder, marks, outlook, why):
    found = safety(view(MIA, holder, lb=marks, waiters=[WAITER]))
    assert not found.is_safe
    assert outlook in found.outlook
    assert why in found.reasons[0]


@pytest.mark.parametrize(
    ("me", "held", "marks", "offers"),
    [
        (ANN, lease(), {}, "extend release share transfer unshare"),
        (ANN, lease(hand_over=ASKED, **BEATING), {}, "release share unshare yield"),
        (ANN, lease(), pinned("dispatch", "ann"), "extend release share unshare"),
        (ANN, lease(state=api.LEASE_STATE_PROVISIONAL), {}, ""),
        (ANN, maintenance("ann"), {}, "release share transfer unshare"),
        (ADMIN, maintenance("admin", warning=OVERRIDE), {}, "extend release unshare"),
        (MIA, lease(shares=[{"user": "mia"}]), {}, ""),
        (ADMIN, lease(), {}, "force-release"),
    ],
)
def test_a_lease_offers_what_works_on_it(me, held, marks, offers):
    [holding] = holdings_of(view(me, held, lb=marks))
    assert sorted(holding.offers) == offers.split()


def test_what_is_mine_has_its_channels_prefixes_and_other_beds_and_is_still_shown_once_it_has_yielded():
    parts = [{"label": "a b", "keys": [CH2, "ip/x/192.0.2.9"]}, {"label": "c", "keys": ["ip/x/192.0.2.99"]}]
    [holding] = holdings_of(view(ANN, lease(keys=[CH2, "ip/x/192.0.2.9", "ip/x/192.0.2.99"], parts=parts)))
    assert (holding.part, holding.addresses, holding.other_beds) == (["psu/CH2"], ["192.0.2.9/26"], ["c"])
    yielded = lease(state=api.LEASE_STATE_SUSPENDED, version=2)
    mine, theirs = holdings_of(seen := view(ANN, maintenance(), booked=[yielded]))
    assert (mine.title, theirs.title) == ("Your lease", "mia\u2019s maintenance")
    assert ("Do not touch it" in mine.warnings[0], "transfer" in mine.offers) == (True, False)
    assert [each.device.name for each in access_to(seen) if each.commands] == ["oven"]
    [resumed] = holdings_of(view(ANN, lease(version=3), booked=[yielded]))
    assert resumed.warnings == []


@pytest.mark.parametrize(
    ("me", "marks", "action"),
    [
        (ADMIN, {"lb": frozen()}, "thaw"),
        (MIA, {"lb": frozen()}, ""),
        (MIA, {"lb": frozen("mia")}, "thaw"),
        (ADMIN, {"lb": frozen("service:dispatch") | pinned("dispatch")}, ""),
        (ADMIN, {"lb": frozen() | pinned("dispatch")}, "thaw"),
        (ADMIN, {"scope": frozen(bed_key="bed/rack-7/lb")}, ""),
        (ADMIN, {"lb": frozen(freeze_id="lab")}, "reopen-bed"),
        (MIA, {"lb": frozen(freeze_id="lab")}, ""),
    ],
)
def test_a_thaw_is_offered_only_where_it_helps_and_to_those_who_may(me, marks, action):
    assert marks_of(view(me, **marks))[0].action == action


@pytest.mark.parametrize(
    ("seen", "offers"),
    [
        (view(ANN), "book"),
        (view(MIA, is_kept_for_other_teams=True), "report"),
        (view(ANN, lease()), "report"),
        (view(ANN, lease(label="rack-7", keys=[SCOPE])), "book"),
        (view(MIA, lease()), "book report request-maintenance"),
        (view(MIA, lease(), waiters=[WAITER]), "book report"),
        (view(MIA, lb=frozen()), "book report"),
        (view(ADMIN, lb=frozen()), "book override report"),
        (view(ADMIN, lb=pinned("agent")), "book freeze report request-maintenance"),
        (view(ADMIN, lb=pinned("dispatch")), "book freeze override report request-maintenance"),
        (view(ADMIN, maintenance()), "freeze report"),
        (view(ANN, lb={"condition": {"lab_host": "rack"}}), "book check"),
        (view(ANN, lb={"condition": {"lab_host": "rack"}}, status={"health": {"needs_maintainer": True}}), "book"),
    ],
)
def test_a_bed_offers_what_works_on_it(seen, offers):
    assert sorted(offers_of(seen)) == offers.split()


def test_only_an_admin_is_told_how_to_give_up_on_an_agent():
    commands = [command_to_give_up(view(me, lb=pinned("agent", lab_host="rack"))) for me in (ADMIN, MIA)]
    assert commands == ["bedkeeper bed thaw 'a b' --force", ""]


def test_commands_are_quoted_and_given_only_for_what_can_be_used_now():
    def commands(seen):
        return [command.removeprefix("bedkeeper ") for each in access_to(seen) for _, command in each.commands]

    reading = "instrument query 'a b/oven'"
    assert commands(view(ANN)) == commands(view(ANN, lease(), lb=frozen())) == [reading]
    assert commands(view(ANN, lease(keys=[LB]))) == ["ssh 'a b/lb'", "forward 'a b/lb'", reading]
    assert commands(view(ANN, lease(keys=[CH2], **BEATING)))[0] == "instrument query --lease ann 'a b/psu/CH2'"
    shared = view(MIA, lease(shares=[{"user": "mia"}]))
    assert (commands(shared), access_to(shared)[0].power_lease_id) == (["ssh 'a b/lb'", "forward 'a b/lb'"], "ann")


def test_a_reservation_for_maintenance_is_not_safe_until_it_has_started():
    late = Reservation(holder="mia", label="a b", purpose=api.PURPOSE_MAINTENANCE, late_reason="ann has it")
    found = safety(view(MIA, lease(), reserved=[late]))
    assert (found.headline, found.reasons) == ("Do not touch yet", ["ann has it"])


def test_the_picture_never_gives_a_build_that_is_in_doubt():
    facts = beds.BedFacts(devices=[{"name": "lb", "build": "R1", "build_doubt": "an upgrade is under way"}])
    assert picture_of(facts).boxes[0].build == "build unknown"
