"""Each check rejects a history that is known to be bad, and that differs from a good one in one thing."""

from dataclasses import replace

import pytest

from tests.chaos.checks import CHECKS, SHELL_KEY, violations
from tests.chaos.faults import KINDS, draw
from tests.chaos.history import Arrival, Call, Event, History, Job, Reservation

KEY, RENAMED, WASHED = "bed/one/psu", "bed/uno/supply", "bed/two/washed"
SLOT = "bed/slot/jig"


def good():
    """Ann books and sends a command. Bob then runs a job, which is first not sent and then retried.

    The reset after Gus's lease fails, and is sent again when an admin asks. Ida uses the gap before Jo's reservation.
    """
    events = [
        Event(1, 1, "granted", "A", {KEY: 1}, holder="ann"),
        Event(2, 3, "pinned", "A", {KEY: 1}, [KEY]),
        Event(3, 8, "ended", "A", {KEY: 1}, [KEY], cause="released"),
        Event(4, 9, "unpinned", "A", {KEY: 1}),
        Event(5, 10, "granted", "B", {KEY: 2}, holder="bob"),
        Event(6, 20, "ended", "B", {KEY: 2}, cause="expired"),
        Event(7, 21, "granted", "E", {SHELL_KEY: 1}, holder="eve"),
        Event(8, 24, "ended", "E", {SHELL_KEY: 1}, cause="released"),
        Event(9, 30, "granted", "F", {SHELL_KEY: 2}, holder="fay"),
        Event(10, 40, "granted", "G", {WASHED: 1}, holder="gus"),
        Event(11, 42, "ended", "G", {WASHED: 1}, cause="released"),
        Event(12, 44, "unhealthy", tokens={WASHED: 1}, state=None),
        Event(13, 49, "returned", tokens={WASHED: 1}, state=None),
        Event(14, 50, "granted", "H", {WASHED: 2}, holder="hal"),
        Event(15, 61, "granted", "I", {SLOT: 1}, holder="ida", expires_at=70),
        Event(16, 70, "ended", "I", {SLOT: 1}, cause="expired"),
        Event(17, 71, "granted", "K", {SLOT: 2}, holder="jo", expires_at=80, reservation_id="R"),
        Event(18, 71, "confirmed", "K", {SLOT: 2}, holder="jo", expires_at=80, reservation_id="R"),
    ]
    calls = [
        Call("ann", "book", 0, 2, lease_id="A", keys=[KEY], run_id="r1", expires_at=100),
        Call("ann", "command", 2.5, 5, tag="c1", lease_id="A", result="c1"),
        Call("ann", "fence", 6, 7, lease_id="A", keys=[KEY]),
        Call("ann", "release", 7.5, 9, lease_id="A"),
        Call("bob", "book", 4, 11, lease_id="B", keys=[KEY], run_id="r2", expires_at=20),
        Call("bob", "submit", 11, 12, tag="j1", lease_id="B", job_id="J"),
        Call("bob", "follow", 12, 13, tag="j1", job_id="J", result="not_sent"),
        Call("bob", "retry", 14, 15, tag="j1"),
        Call("bob", "fence", 17, 18, lease_id="B", keys=[KEY]),
        Call("ann", "command", 17, 18, "LEASE_EXPIRED", is_refusal=True, tag="c2", lease_id="A"),
        Call("cat", "lock", 17, 18),
        Call("bob", "follow", 15, 19, tag="j1", keys=["one"], job_id="J", result="accepted"),
        Call("dee", "publish", 17, 18),
        Call("eve", "session", 17, 18, result="typed"),
        Call("admin", "check", 45, 46, keys=[WASHED]),
        Call("hal", "look", 51, 52, lease_id="H", keys=[WASHED]),
        Call("jo", "unreserve", 56, 57, reservation_id="Q"),
        Call("jo", "reserve", 59, 60, reservation_id="R"),
    ]
    return History(
        hardware={RENAMED: KEY},
        calls=calls,
        events=events,
        watched=[(event.sequence, event.kind, event.lease_id) for event in events[:4]],
        arrivals=[Arrival("c1", KEY, 4), Arrival("j1", KEY, 16)],
        typed=[("E", "eve", 22), ("E", "eve", 25), ("F", "fay", 32)],
        resets=[(WASHED, "began", 43), (WASHED, "began", 47), (WASHED, "done", 48)],
        reset_keys=[WASHED],
        runs=["r1", "r2"],
        jobs=[Job("J", outcome="accepted", succeeded=True), Job("S", "stuck", lease_id="C", next_action="Dispose.")],
        reservations=[
            Reservation("Q", [SLOT], 55, 65, 75, "cancelled", 57),
            Reservation("R", [SLOT], 60, 70, 80, "started", 71, "K"),
        ],
        team=["ida", "jo"],
        team_limit=1,
        keys_left={"bed/two/lb0": ["C"]},
    )


def change(part, place, **fields):
    def spoil(history):
        getattr(history, part)[place] = replace(getattr(history, part)[place], **fields)

    return spoil


def without(part, place):
    return lambda history: getattr(history, part).pop(place)


def also(part, thing):
    return lambda history: getattr(history, part).append(thing)


def renamed_for_bob(spoil):
    def both(history):
        for place in (4, 5):
            change("events", place, tokens={RENAMED: 1})(history)
        for place in (4, 8):
            change("calls", place, keys=[RENAMED])(history)
        assert violations(history) == {}
        spoil(history)

    return both


BAD = {
    "one_holder_in_the_log": [
        ("while A holds it", without("events", 2)),
        ("while it is pinned", without("events", 3)),
        ("from 1 to 1", change("events", 4, tokens={KEY: 1})),
        ("from 2 to 1", change("events", 5, tokens={KEY: 1})),
        ("adds bed/one/psu to C", change("events", 5, kind="extended", lease_id="C")),
    ],
    "one_holder_under_any_name": [
        ("which is held by A", renamed_for_bob(without("events", 2))),
        ("which is frozen or pinned", renamed_for_bob(without("events", 3))),
        ("which is frozen or pinned", renamed_for_bob(change("events", 3, frozen=[KEY]))),
    ],
    "closed_by_a_failover": [
        ("Event 5 (granted) comes after a failover", also("failovers", 9.5)),
        (
            "closes a lab",
            lambda h: (setattr(h, "is_synchronous", True), h.events.append(Event(7, 21, "frozen", tokens={"lab": 0}))),
        ),
    ],
    "one_holder_as_clients_saw_it": [
        ("Both A of ann and B of bob", change("calls", 2, began=12, ended=13)),
        ("Both A of ann and B of bob", renamed_for_bob(change("calls", 2, began=12, ended=13))),
        (
            "Both B of bob and B of cat",
            lambda h: h.calls.extend(Call("cat", "fence", n, n, lease_id="B", keys=[KEY]) for n in (12, 13)),
        ),
    ],
    "nothing_is_lost": [
        ("B was acknowledged", without("events", 4)),
        ("r2 was acknowledged", without("runs", 1)),
        ("J was acknowledged", without("jobs", 0)),
        ("event number 2", without("watched", 1)),
    ],
    "leases_end_for_a_reason": [
        ("released for no reason", without("calls", 3)),
        ("expired for no reason", change("events", 5, at=19)),
        ("forced for no reason", change("events", 5, cause="forced")),
        ("preempted for no reason", change("events", 5, cause="preempted")),
        ("lapsed for no reason", change("events", 5, cause="lapsed")),
    ],
    "at_most_once": [("heard j1 2 times", also("arrivals", Arrival("j1", KEY, 17)))],
    "reports_are_true": [
        ("c1 was refused", change("calls", 1, error="UNAVAILABLE", is_refusal=True)),
        ("answered with 'c0'", change("calls", 1, result="c0")),
        ("heard 0 times", without("arrivals", 0)),
        ("reported as not_sent", without("calls", 7)),
        ("reported as not_sent", change("arrivals", 1, at=13.5)),
        ("recorded as proven_not_executed", change("jobs", 0, outcome="proven_not_executed")),
        ("recorded as accepted", without("arrivals", 1)),
    ],
    "no_stale_session": [
        ("of eve under E arrived at 31", also("typed", ("E", "eve", 31))),
        ("of fay under F", also("events", Event(10, 31, "transferred", "F", {SHELL_KEY: 3}, holder="gus"))),
    ],
    "no_stale_command": [
        ("when it was B's", also("arrivals", Arrival("c2", KEY, 17.5))),
        ("when it was B's", renamed_for_bob(also("arrivals", Arrival("c2", KEY, 17.5)))),
        ("j1 of bob, when", lambda h: h.events.insert(5, Event(6, 15, "transferred", "B", {KEY: 3}, holder="cat"))),
        ("when it was None's", change("arrivals", 0, at=0.5)),
        ("begun after B had let go", lambda h: (change("calls", 5, began=21)(h), change("arrivals", 1, at=22)(h))),
    ],
    "no_unfit_bed": [
        ("unfit since event 12", without("events", 12)),
        ("unfit since event 13", change("events", 12, kind="reported")),
        ("no reset has cleaned since G", without("resets", 2)),
        ("no reset has cleaned since G", change("events", 10, at=47.5)),
        ("H of hal found what G had left", change("calls", 15, result="G")),
    ],
    "no_reset_unasked": [
        ("at 47.000, again and unasked", without("calls", 14)),
        ("at 48.500, again and unasked", also("resets", (WASHED, "began", 48.5))),
        ("at 51.000, while it was held", also("resets", (WASHED, "began", 51))),
    ],
    "reservations_are_kept": [
        ("R was acknowledged", without("reservations", 1)),
        ("Q was cancelled, and started", change("reservations", 0, state="started")),
        ("Q and R overlap", change("reservations", 0, closed_at=60.5)),
        ("lets I run into reservation R", change("events", 14, expires_at=70.5)),
        ("lets I run into reservation R", change("events", 15, kind="extended", at=69, expires_at=72)),
        ("starts reservation R early", change("reservations", 1, starts_at=72)),
        ("another end", change("events", 16, expires_at=81)),
        ("starts reservation R again", also("events", Event(19, 75, "confirmed", "L", reservation_id="R"))),
    ],
    "quotas_are_kept": [
        ("(granted) gives the team 2 beds", also("team", "hal")),
        (
            "(transferred) gives the team 2",
            also("events", Event(19, 75, "transferred", "H", {WASHED: 3}, holder="ida")),
        ),
    ],
    "works_again": [
        ("No reservation has started", change("reservations", 1, state="missed")),
        ("Nobody has been on bed/two/washed", without("calls", 15)),
        ("No lock has succeeded", change("calls", 10, error="UNAVAILABLE")),
        ("No job has run on one", change("calls", 11, result="cancelled")),
    ],
    "comes_to_rest": [
        ("R is pending", change("reservations", 1, closed_at=0)),
        ("names nothing", change("jobs", 1, next_action="")),
        ("nobody is using", change("jobs", 1, state="ended")),
    ],
    "nothing_breaks": [
        ("a fault in Bedkeeper", change("calls", 2, error="INTERNAL")),
        ("exited", also("breakages", "leases exited")),
    ],
}


def test_a_good_history_passes():
    assert violations(good()) == {}


@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__)
def test_each_check_rejects_its_bad_histories(check):
    for words, spoil in BAD[check.__name__]:
        spoil(history := good())
        assert words in " ".join(check(history))


def test_a_seed_fixes_the_faults_and_each_round_has_every_kind():
    faults = draw(7, len(KINDS), ["rig"])
    assert faults == draw(7, 300, ["rig"])[: len(KINDS)] != draw(8, len(KINDS), ["rig"])
    assert sorted(fault.kind for fault in faults) == sorted(KINDS)
