"""Each check rejects a history that is known to be bad, and that differs from a good one in one thing."""

import hashlib
from dataclasses import replace

import pytest

from tests.chaos.checks import CHECKS, SHELL_KEY, violations
from tests.chaos.faults import KINDS, draw
from tests.chaos.history import Arrival, Call, Event, History, Job, Loss, Notice, Reservation, Wait
from tests.chaos.request_checks import capture_digest, image_of

KEY, RENAMED, WASHED = "bed/one/psu", "bed/uno/supply", "bed/two/washed"
SLOT, PAIR = "bed/slot/jig", {"bed/left/psu": 1, "bed/right-2/psu": 1}
HOSTED, DESK, KIOSK = "bed/hosted/lb0", "bed/desk/lb0", "bed/kiosk/stool"


def good():
    """Ann books and sends a command. Bob then runs a job, which is first not sent and then retried.

    The reset after Gus's lease fails, and is sent again when an admin asks. Ida uses the gap before Jo's reservation.
    The portal waits for two beds for Lu, who shares them with Mo for a time. Fay shares her login bed with Ned.
    Oz installs an image and runs a job through the agent. Pia is disabled. Quin books on the board, and releases.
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
        Event(19, 72, "granted", "M", PAIR, holder="lu", note="w1", state="provisional", acted_by="portal"),
        Event(20, 72, "confirmed", "M", PAIR, holder="lu", note="w1", is_booking_after_wait=True),
        Event(21, 73, "shared", "M", PAIR, holder="lu", colleagues=["mo"]),
        Event(22, 74, "unshared", "M", PAIR, holder="lu"),
        Event(23, 74, "shared", "F", {SHELL_KEY: 2}, holder="fay", colleagues=["ned"]),
        Event(24, 75, "unshared", "F", {SHELL_KEY: 2}, holder="fay"),
        Event(25, 76, "granted", "O", {HOSTED: 1}, holder="oz"),
        Event(26, 77, "granted", "P", {DESK: 1}, holder="pia"),
        Event(27, 78, "granted", "Q", {KIOSK: 1}, holder="quin", note="f1", expires_at=99),
        Event(28, 82, "ended", "Q", {KIOSK: 1}, holder="quin", cause="released"),
    ]
    calls = [
        Call("ann", "book", 0, 2, tag="b1", lease_id="A", keys=[KEY], run_id="r1", expires_at=100),
        Call("ann", "command", 2.5, 5, tag="c1", lease_id="A", result="c1"),
        Call("ann", "fence", 6, 7, lease_id="A", keys=[KEY]),
        Call("ann", "release", 7.5, 9, lease_id="A"),
        Call("bob", "book", 4, 11, tag="b2", lease_id="B", keys=[KEY], run_id="r2", expires_at=20),
        Call("bob", "submit", 11, 12, tag="j1", lease_id="B", job_id="J"),
        Call("bob", "follow", 12, 13, tag="j1", job_id="J", result="not_sent"),
        Call("bob", "retry", 14, 15, tag="j1"),
        Call("bob", "fence", 17, 18, lease_id="B", keys=[KEY]),
        Call("ann", "command", 17, 18, "LEASE_EXPIRED", is_refusal=True, tag="c2", lease_id="A"),
        Call("cat", "lock", 17, 18, tag="l1"),
        Call("bob", "follow", 15, 19, tag="j1", keys=["one"], job_id="J", result="accepted"),
        Call("dee", "publish", 17, 18),
        Call("eve", "session", 17, 18, result="typed"),
        Call("admin", "check", 45, 46, keys=[WASHED]),
        Call("hal", "look", 51, 52, lease_id="H", keys=[WASHED]),
        Call("jo", "unreserve", 56, 57, reservation_id="Q"),
        Call("jo", "reserve", 59, 60, reservation_id="R"),
        Call(
            "lu", "queue", 65, 66, tag="w1", wait_id="W", result="waiting", bed_count=2, beds_allowed=["left", "right"]
        ),
        Call("lu", "collect", 66, 73, wait_id="W", lease_id="M", result="granted"),
        Call("mo", "command", 73.5, 75, tag="c3", lease_id="M", result="c3"),
        Call("ned", "old_login", 76, 77, lease_id="F"),
        Call("bob", "download", 20, 21, tag="j1", result=capture_digest("j1")),
        Call("bob", "output", 21, 22, tag="j1", result="j1"),
        Call("eve", "cycle", 22, 26, lease_id="E", result="on"),
        Call("oz", "upgrade", 76, 77, tag="u1", lease_id="O"),
        Call("oz", "follow", 77, 79, tag="u1", keys=["hosted"], result="accepted", has_succeeded=True),
        Call("oz", "submit", 79, 80, tag="j2", lease_id="O"),
        Call("oz", "follow", 80, 82, tag="j2", keys=["hosted"], result="accepted", has_succeeded=True),
        Call("pia", "extend", 85, 91, lease_id="P"),
        Call("pia", "get_login", 91, 92, "UNAUTHENTICATED", lease_id="P"),
        Call("eve", "console", 22, 23, result="typed"),
        Call("quin", "post_book", 77, 79, tag="f1", bed_count=1),
        Call("quin", "view", 82.5, 84, keys=["/bed"], leases_shown=["Q"]),
        Call("quin", "post_release", 81, 83, lease_id="Q"),
        Call("quin", "view", 78.5, 80, keys=["/"], result="nothing"),
        *(Call(way, "sign_in", 1, 2, tag=way, keys=[way], result=way) for way in ("board", "terminal", "ci")),
        Call("ci", "exec", 2, 3),
        Call("ci", "refresh", 3, 4, tag="ci", result="ci"),
        Call("ci", "sign_out", 5, 6, tag="ci"),
        Call("ci", "refresh", 7, 8, "UNAUTHENTICATED", tag="ci"),
        Call("board", "refresh", 7, 8, "UNAUTHENTICATED", "The provider refuses it.", tag="board"),
    ]
    return History(
        hardware={RENAMED: KEY},
        calls=calls,
        events=events,
        watched=[(event.sequence, event.kind, event.lease_id) for event in events],
        watched_at=[event.at + 1 for event in events[:-1]] + [90],
        arrivals=[
            *(Arrival("c1", KEY, 4), Arrival("j1", KEY, 16), Arrival("c3", "bed/left/psu", 74.5)),
            Arrival("u1", HOSTED, 78, "image", hashlib.sha256(image_of("u1")).hexdigest()),
            *(Arrival("j2", HOSTED, 80.5), Arrival("j2", HOSTED, 81, "login")),
        ],
        typed=[("E", "eve", 22), ("E", "eve", 25), ("F", "fay", 32), ("F", "ned", 75.5), ("P", "pia", 89)],
        console_lines=[("E", "eve", 22), ("E", "eve", 23), ("F", "fay", 31)],
        screens=[("E of eve", "first"), ("E of eve", "first"), ("F of fay", "second")],
        losses=[Loss("pia", "disabled", 80, 90), Loss("oz", "revoked", 70)],
        switchings=[("off", 23), ("on", 25)],
        resets=[(WASHED, "began", 43), (WASHED, "began", 47), (WASHED, "done", 48)],
        reset_keys=[WASHED],
        runs=["r1", "r2"],
        jobs=[
            Job("J", outcome="accepted", succeeded=True, capture=capture_digest("j1")),
            Job("S", "stuck", lease_id="C", next_action="Dispose."),
        ],
        reservations=[
            Reservation("Q", [SLOT], 55, 65, 75, "cancelled", 57),
            Reservation("R", [SLOT], 60, 70, 80, "started", 71, "K"),
        ],
        waits=[Wait("W", "w1", "granted", "lu", "M", 90, 72, "portal"), Wait("X", "w2", "timed_out", "mo", "", 9, 10)],
        notices=[
            Notice("n1", "job_ended", "bob", "J", 19),
            Notice("n2", "bed_unhealthy", at=44),
            *[Notice("n3", "wait_granted", "lu", "M", 72)] * 2,
        ],
        notices_stored=["n1", "n2", "n3"],
        represented=["lu"],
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


def behind_mo(began):
    def spoil(history):
        change("calls", 18, keys=["left"])(history)
        history.calls.append(Call("mo", "queue", began, began + 1, tag="w2", keys=["left"], wait_id="X"))

    return spoil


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
    "at_most_once": [
        ("heard j1 2 times", also("arrivals", Arrival("j1", KEY, 17))),
        ("heard j2 2 times", also("arrivals", Arrival("j2", HOSTED, 82, "login"))),
    ],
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
        ("of ned under F arrived at 73", also("typed", ("F", "ned", 73))),
        ("of mo under F", also("typed", ("F", "mo", 75))),
        ("31 s after the share had ended", also("typed", ("F", "ned", 106))),
        ("of eve under E arrived at 32", also("console_lines", ("E", "eve", 32))),
        ("ned got in under F", change("calls", 21, result="typed")),
    ],
    "no_stale_command": [
        ("c3 of mo, when it was M's", change("calls", 20, began=74.2)),
        ("c3 of mo, when it was M's", without("events", 20)),
        ("c3 of mo, when it was M's", change("events", 21, kind="transferred", holder="cat")),
        ("when it was B's", also("arrivals", Arrival("c2", KEY, 17.5))),
        ("when it was B's", renamed_for_bob(also("arrivals", Arrival("c2", KEY, 17.5)))),
        ("j1 of bob, when", lambda h: h.events.insert(5, Event(6, 15, "transferred", "B", {KEY: 3}, holder="cat"))),
        ("when it was None's", change("arrivals", 0, at=0.5)),
        ("begun after B had let go", lambda h: (change("calls", 5, began=21)(h), change("arrivals", 1, at=22)(h))),
    ],
    "power_is_switched_as_asked": [
        ("got ['off', 'on', 'off'] under E", also("switchings", ("off", 26))),
        ("got ['off'] under E, which was answered on", without("switchings", 1)),
        ("got ['on'] under F, which asked for nothing", also("switchings", ("on", 31))),
        ("which was answered LEASE_EXPIRED", change("calls", 24, error="LEASE_EXPIRED", is_refusal=True)),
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
    "grants_are_as_asked": [
        ("w1 was granted 2 leases", change("events", 0, note="w1")),
        ("f1 was granted 2 leases", change("events", 0, note="f1")),
        ("w1 was refused (UNAVAILABLE)", change("calls", 18, error="UNAVAILABLE", is_refusal=True)),
        ("l1 was told that it had been withdrawn", change("calls", 10, message="by another call of yours.")),
        ("asked for 2 beds", change("events", 18, tokens={"bed/left/psu": 1})),
        ("would take only", change("calls", 18, beds_allowed=["left", "middle"])),
    ],
    "waits_are_kept": [
        ("W was acknowledged", without("waits", 0)),
        ("W was cancelled for lu, and is granted", change("calls", 19, action="dequeue", result="cancelled")),
        ("is kept as wait W", change("calls", 18, wait_id="", error="NO_MATCHING_BED", is_refusal=True)),
        ("W has lost the reason", change("calls", 19, error="REQUEST_ID_REUSED", result="")),
        ("W names A", change("waits", 0, lease_id="A")),
        ("W is cancelled, and has had a booking", change("waits", 0, state="cancelled")),
        ("X is timed_out, and has had a booking", change("events", 0, note="w2")),
        ("X timed out 1.000 s early", change("waits", 1, ended_at=8)),
    ],
    "waiters_keep_their_order": [
        ("serves w1, while w2 had been waiting", behind_mo(began=60)),
    ],
    "acting_is_on_record": [
        ("Lease M of lu is on record as taken by its owner", change("events", 18, acted_by="")),
        ("Lease A of ann is on record as taken by portal", change("events", 0, acted_by="portal")),
        ("Lease M belongs to portal", change("events", 18, holder="portal")),
        ("Lease M belongs to stranger", change("events", 18, holder="stranger")),
        ("Job J of lu", change("jobs", 0, owner="lu")),
        ("Wait W of lu", change("waits", 0, acted_by="")),
    ],
    "no_notice_is_lost": [
        ("n4 was stored", also("notices_stored", "n4")),
        ("no job_ended for J", without("notices", 0)),
        ("got 0 notices, and not 1, of ('bed_unhealthy'", without("notices", 1)),
        ("got 2 notices, and not 1, of ('wait_granted'", change("notices", 2, notice_id="n5")),
        ("of ('lease_forced_out', 'ann', 'A'", change("events", 2, cause="forced", holder="ann", actor="admin")),
        ("of ('maintenance_asks', 'lu', 'M'", change("events", 20, kind="hand_over_requested")),
        ("no reservation_late for Q", change("reservations", 0, state="missed")),
    ],
    "files_come_back": [
        ("downloaded for j1 is not the one", change("calls", 22, result=capture_digest("j2"))),
        ("has 'j1 j1' in place", change("calls", 23, result="j1 j1")),
        ("lacks the file that j1 wrote", change("jobs", 0, capture="")),
    ],
    "images_arrive_whole": [("installed u1 from another file", change("arrivals", 3, digest="0" * 64))],
    "lost_rights_stay_lost": [
        ("their extend succeeded", change("calls", 29, began=90.5)),
        ("their get_login succeeded", change("calls", 30, error="")),
        ("event 26 grants them", change("events", 25, at=91)),
        ("went on typing", also("typed", ("P", "pia", 91))),
    ],
    "consoles_keep_holders_apart": [
        ("under E 2 times", also("console_lines", ("E", "eve", 23))),
        ("'first' to E of eve, and to F of fay", also("screens", ("F of fay", "first"))),
        ("'first' to E of eve, and to E of heir", also("screens", ("E of heir", "first"))),
    ],
    "the_board_is_true": [
        ("that Q was theirs", change("calls", 33, began=83.5)),
        ("that Q was theirs", lambda h: (without("calls", 34)(h), change("calls", 33, began=91, ended=92)(h))),
        ("that Q was theirs", change("calls", 33, began=76, ended=77)),
        ("that P was theirs", change("calls", 33, leases_shown=["P"])),
        (
            "that Q was theirs",
            lambda h: (change("events", 27, kind="transferred", holder="heir")(h), change("calls", 33, began=83.5)(h)),
        ),
        ("that they held nothing, with Q", change("calls", 35, began=79.5)),
    ],
    "sign_ins_last_and_end": [
        ("gave board the user admin", change("calls", 36, result="admin")),
        ("ci gave a token after its sign-out", change("calls", 42, error="", result="ci")),
        ("ci was acknowledged, and is gone", change("calls", 40, error="UNAUTHENTICATED")),
        ("board was acknowledged, and is gone", change("calls", 43, message="The lab has no record of this sign-in.")),
    ],
    "slow_work_is_done": [
        ("Nobody has lost their rights", without("losses", 0)),
        ("by the way 'terminal'", without("calls", 37)),
        ("No command has held", without("calls", 39)),
        ("No page has shown", without("calls", 33)),
    ],
    "works_again": [
        ("No console has reached", change("calls", 31, result="")),
        ("No upgrade has succeeded through the agent", change("calls", 26, has_succeeded=False)),
        ("No submit has succeeded through the agent", change("calls", 28, has_succeeded=False)),
        ("No post_book has succeeded", change("calls", 32, error="UNAVAILABLE")),
        ("No queue has succeeded", change("calls", 18, error="UNAVAILABLE")),
        ("No reservation has started", change("reservations", 1, state="missed")),
        ("Nobody has been on bed/two/washed", without("calls", 15)),
        ("No lock has succeeded", change("calls", 10, error="UNAVAILABLE")),
        ("No job has run on one", change("calls", 11, result="cancelled")),
    ],
    "comes_to_rest": [
        ("R is pending", change("reservations", 1, closed_at=0)),
        ("Wait X has not ended", change("waits", 1, state="waiting")),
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


@pytest.mark.parametrize("began", [40, 64.5, 67], ids=["long before", "at the same time", "afterwards"])
def test_a_waiter_may_be_served_before_one_that_is_not_surely_ahead(began):
    behind_mo(began)(history := good())
    assert violations(history) == {}


def test_a_seed_fixes_the_faults_and_each_round_has_every_kind():
    faults = draw(7, len(KINDS), ["rig"])
    assert faults == draw(7, 300, ["rig"])[: len(KINDS)] != draw(8, len(KINDS), ["rig"])
    assert sorted(fault.kind for fault in faults) == sorted(KINDS)
