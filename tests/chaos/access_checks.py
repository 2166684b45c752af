"""Checks of who may get in, and of what each is shown."""

from collections import Counter, defaultdict
from math import inf

_NEEDS_RIGHTS = ("book", "extend", "get_login", "heartbeat", "lock")


def lost_rights_stay_lost(history):
    """A grant that is never confirmed may follow from a request that was on its way, and reaches nobody."""
    heard_by = defaultdict(lambda: inf, {loss.user: loss.heard_by or inf for loss in history.losses})
    confirmed = {event.lease_id for event in history.events if event.state == "active"}
    for call in history.calls:
        if call.action in _NEEDS_RIGHTS and not call.error and call.began > heard_by[call.actor]:
            yield f"{call.actor} had lost their rights, and their {call.action} succeeded."
    for event in history.events:
        if event.kind == "granted" and event.lease_id in confirmed and event.at > heard_by[event.holder]:
            yield f"{event.holder} had lost their rights, and event {event.sequence} grants them {[*event.tokens]}."
    for user in sorted({user for _, user, at in history.typed if at > heard_by[user]}):
        yield f"{user} had lost their rights, and went on typing."


def consoles_keep_holders_apart(history):
    """Output that is still on its way may reach the next holder, but none that the agent has shown to the last."""
    for (lease_id, user, at), count in Counter(map(tuple, history.console_lines)).items():
        if count > 1:
            yield f"The console got the line that {user} sent at {at:.3f} under {lease_id} {count} times."
    first_shown = {}
    for holding, line in history.screens:
        if first_shown.setdefault(line, holding) != holding:
            yield f"The console showed {line!r} to {first_shown[line]}, and to {holding}."


def the_board_is_true(history):
    """An event takes effect after its own time, and before a watcher or the form that caused it has its answer."""
    seen_at = defaultdict(lambda: inf, zip((each[0] for each in history.watched), history.watched_at, strict=False))
    given_up_at = {
        (call.actor, call.lease_id): call.ended
        for call in reversed(history.calls)
        if call.action in ("post_release", "post_transfer") and not call.error
    }
    holdings = _holdings(history)
    for call in (call for call in history.calls if call.action == "view" and not call.error):
        own = holdings[call.actor]
        for lease_id in call.leases_shown:
            events, end = own.get(lease_id, ([], None))
            over_by = min(seen_at[end and end.sequence], given_up_at.get((call.actor, lease_id), inf))
            if not events or events[0].at > call.ended or over_by < call.began:
                yield f"{call.keys[0]} told {call.actor} at {call.ended:.3f} that {lease_id} was theirs."
        for lease_id, (events, end) in own.items() if call.result == "nothing" else ():
            began = (each for each in events if each.state == "active" and seen_at[each.sequence] < call.began)
            if any(call.ended < min(each.expires_at, end.at if end else inf) for each in began):
                yield f"{call.keys[0]} told {call.actor} at {call.ended:.3f} that they held nothing, with {lease_id}."


def _holdings(history):
    """By user and lease: its events while it was theirs, and the one that took it from them."""
    holdings, holders = defaultdict(dict), {}
    for event in (event for event in history.events if event.lease_id):
        if event.kind in ("ended", "transferred") and (holder := holders.pop(event.lease_id, None)):
            holdings[holder][event.lease_id][1] = event
        if event.kind in ("granted", "transferred"):
            holders[event.lease_id], holdings[event.holder][event.lease_id] = event.holder, [[], None]
        if holder := holders.get(event.lease_id):
            holdings[holder][event.lease_id][0].append(event)
    return holdings


def sign_ins_last_and_end(history):
    """The provider ends a person's sign-in if its answer to a refresh was lost. Nothing may end a CI job's."""
    sign_ins = {call.tag: call for call in history.calls if call.action == "sign_in"}
    sign_outs = {call.tag: call for call in history.calls if call.action == "sign_out"}
    for call in (call for call in history.calls if call.action in ("sign_in", "refresh")):
        out = sign_outs.get(call.tag)
        if not call.error and call.result != call.actor:
            yield f"The {call.action} {call.tag} gave {call.actor} the user {call.result}."
        if call.action == "refresh" and not call.error and out and not out.error and out.ended < call.began:
            yield f"Sign-in {call.tag} gave a token after its sign-out."
        is_lost = call.action == "refresh" and call.error == "UNAUTHENTICATED" and not (out and out.began < call.ended)
        if is_lost and (sign_ins[call.tag].keys == ["ci"] or "no record" in call.message):
            yield f"Sign-in {call.tag} was acknowledged, and is gone: {call.message}"
