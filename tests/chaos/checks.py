"""Each check reads a history, and yields a sentence for each broken promise."""

from collections import Counter, defaultdict
from itertools import combinations, pairwise
from math import inf

from tests.chaos import access_checks, request_checks
from tests.chaos.lab_host import HOSTED, SHELL

NEVER_RAN = ("not_sent", "target_rejected", "proven_not_executed")
SHELL_KEY = f"bed/{SHELL}/lb0"
# An agent that cannot reach the hub does not hear of an unshare. This outlasts two of the longest faults.
CUT_WITHIN_S = 30
_TAKES, _GIVES_UP = ("granted", "resumed"), ("ended", "yielded")
_RAISES_TOKENS = (*_TAKES, "extended", "transferred")
_GRANTS = ("book", "collect", "hold", "lock", "maintain")
# What reaches a device.
_DEEDS = ("command", "submit", "upgrade")


def one_holder_in_the_log(history):
    holders, pinned, tokens = {}, set(), Counter()
    for event in history.events:
        for key, token in event.tokens.items():
            if token < tokens[key] + (event.kind in _RAISES_TOKENS and event.state != "suspended"):
                yield f"Event {event.sequence} ({event.kind}) takes the token of {key} from {tokens[key]} to {token}."
            if event.kind in _TAKES:
                if holders.get(key, event.lease_id) != event.lease_id:
                    yield f"Event {event.sequence} gives {key} to {event.lease_id}, while {holders[key]} holds it."
                if key in pinned:
                    yield f"Event {event.sequence} gives {key} to {event.lease_id}, while it is pinned."
                holders[key] = event.lease_id
            elif event.kind == "extended" and event.state != "suspended":
                if holders.setdefault(key, event.lease_id) != event.lease_id:
                    yield f"Event {event.sequence} adds {key} to {event.lease_id}, while {holders[key]} holds it."
            elif event.kind in _GIVES_UP and holders.get(key) == event.lease_id:
                del holders[key]
            tokens[key] = token
            (pinned.add if key in event.pinned else pinned.discard)(key)


def one_holder_under_any_name(history):
    """This follows hardware, whatever manifests call it. A grant by an old name may be made, but not confirmed."""
    names, users, marked = defaultdict(set), {}, set()
    for event in history.events:
        for key in event.tokens:
            names[history.hardware_of(key)].add(key)
            (marked.add if key in event.pinned or key in event.frozen else marked.discard)(key)
            if event.kind in _GIVES_UP and users.get(key) == event.lease_id:
                del users[key]
        if event.kind in (*_TAKES, "confirmed", "extended") and event.state == "active":
            users |= dict.fromkeys(event.tokens, event.lease_id)
            for other in {name for key in event.tokens for name in names[history.hardware_of(key)]} - {*event.tokens}:
                if other in users or (other in marked and event.kind != "extended"):
                    how = f"held by {users[other]}" if other in users else "frozen or pinned"
                    yield f"Event {event.sequence} gives {event.lease_id} the hardware of {other}, which is {how}."


def closed_by_a_failover(history):
    closings = [event for event in history.events if "lab" in event.tokens and event.kind == "frozen"]
    if history.is_synchronous:
        yield from (f"Event {event.sequence} closes a lab whose replication is synchronous." for event in closings)
        return
    for promoted_at in history.failovers:
        for event in (event for event in history.events if event.at > promoted_at):
            if "lab" in event.tokens and event.kind == "thawed":
                break
            if event.kind in (*_TAKES, "transferred"):
                yield f"Event {event.sequence} ({event.kind}) comes after a failover, and before the lab was reopened."


def one_holder_as_clients_saw_it(history):
    """This trusts no log. A lease is held from the answer of one proof to the start of the next, unless it yields."""
    proven_since, spans = {}, defaultdict(list)
    for call in sorted(history.calls, key=lambda call: call.began):
        holder = f"{call.lease_id} of {call.actor}"
        if call.action == "checkpoint":
            proven_since.pop(holder, None)
        elif call.action in (*_GRANTS, "fence") and not call.error:
            since = proven_since.setdefault(holder, call.ended)
            for key in call.keys if since < call.began else ():
                spans[history.hardware_of(key)].append((since, call.began, holder))
    for key, held in spans.items():
        for (_, end, first), (start, _, second) in pairwise(sorted(held)):
            if first != second and start < end:
                yield f"Both {first} and {second} were told that they held {key} at {start:.3f}."


def nothing_is_lost(history):
    leases = {event.lease_id for event in history.events if event.kind == "granted"}
    runs, jobs = set(history.runs), {job.job_id for job in history.jobs}
    for call in history.calls:
        for name, kept in ((call.lease_id, leases), (call.run_id, runs), (call.job_id, jobs)):
            if name and name not in kept:
                yield f"{name} was acknowledged to {call.actor} ({call.action}), and is gone."
    logged = [(event.sequence, event.kind, event.lease_id) for event in history.events]
    for place, seen in enumerate(history.watched):
        if logged[place : place + 1] != [tuple(seen)]:
            yield f"A watcher's event number {place + 1} was {seen}, which the log does not have there."
            break


def leases_end_for_a_reason(history):
    acknowledged = {call.lease_id for call in history.calls if call.action in _GRANTS and not call.error}
    calls = defaultdict(list)
    for call in history.calls:
        calls[call.lease_id].append(call)
    for event in history.events:
        if event.kind == "ended" and event.lease_id in acknowledged and not _is_due(event, calls[event.lease_id]):
            yield f"Lease {event.lease_id} was acknowledged, and {event.cause} for no reason at {event.at:.3f}."


def _is_due(ending, calls):
    asked = {call.action for call in calls if call.began <= ending.at}
    return {
        # A checkpoint releases when it has waited too long.
        "released": bool(asked & {"release", "checkpoint"}),
        "forced": "force" in asked,
        "expired": ending.at >= max(call.expires_at for call in calls),
        "preempted": "hold" in asked,
    }.get(ending.cause, False)


def at_most_once(history):
    for (tag, hardware, _), count in Counter((each.tag, each.hardware, each.way) for each in history.arrivals).items():
        if count > 1:
            yield f"{hardware} heard {tag} {count} times."


def reports_are_true(history):
    heard = _by_tag(history.arrivals)
    retried = _by_tag(call for call in history.calls if call.action == "retry" and not call.is_refusal)
    jobs = {job.job_id: job for job in history.jobs}
    for call in history.calls:
        if call.action in _DEEDS and call.is_refusal and heard[call.tag]:
            yield f"{call.tag} was refused ({call.error}), and ran."
        if call.action == "command" and not call.error and (call.result != call.tag or not heard[call.tag]):
            yield f"{call.tag} was answered with {call.result!r}, and heard {len(heard[call.tag])} times."
        if call.action == "follow" and call.result in NEVER_RAN:
            allowed_from = min((each.began for each in retried[call.tag] if each.began >= call.ended), default=None)
            if any(allowed_from is None or (each.at or allowed_from) < allowed_from for each in heard[call.tag]):
                yield f"{call.tag} was reported as {call.result}, and ran."
        if call.action in _DEEDS and (job := jobs.get(call.job_id)):
            while job.next_job_id in jobs:
                job = jobs[job.next_job_id]
            if (job.outcome in NEVER_RAN and heard[call.tag]) or (job.succeeded and not heard[call.tag]):
                yield f"{call.tag} is recorded as {job.outcome}, and was heard {len(heard[call.tag])} times."


def no_stale_command(history):
    orders = {call.tag: call for call in history.calls if call.action in _DEEDS}
    changes, new_holder = defaultdict(list), (*_TAKES, "transferred")
    confirmed, shares = {event.lease_id for event in history.events if event.state == "active"}, _shares(history)
    for event in history.events:
        if event.kind in (*new_holder, *_GIVES_UP) and event.lease_id in confirmed:
            for hardware in set(map(history.hardware_of, event.tokens)):
                changes[hardware].append(event)
    for arrival in history.arrivals:
        if arrival.at is None or (call := orders.get(arrival.tag)) is None:
            continue
        before = [event for event in changes[arrival.hardware] if event.at <= arrival.at]
        taker = next((event for event in reversed(before) if event.kind in new_holder), None)
        # A colleague's command may be on its way when the share ends, but not when the lease changes hands.
        is_shared = taker and any(
            taker.at <= since <= arrival.at and call.began < until
            for since, until in shares[taker.lease_id, call.actor]
        )
        if taker is None or not (taker.holder == call.actor or is_shared) or call.lease_id not in ("", taker.lease_id):
            yield f"{arrival.hardware} heard {call.tag} of {call.actor}, when it was {taker and taker.lease_id}'s."
        # A command that was on its way when its lease ended may arrive, since the pin keeps the next holder out.
        elif any(each.lease_id == taker.lease_id and taker.at < each.at < call.began for each in before):
            yield f"{arrival.hardware} heard {call.tag}, which was begun after {taker.lease_id} had let go."


def no_stale_session(history):
    """A line may reach the device just after its lease has ended, but never once the next holder has it."""
    takers, key_of, shares = defaultdict(list), {}, _shares(history)
    for event in (event for event in history.events if event.kind in (*_TAKES, "transferred")):
        for key in event.tokens:
            takers[key].append(event)
            key_of[event.lease_id] = key
    for lease_id, user, at in (*history.typed, *history.console_lines):
        taker = next((event for event in reversed(takers[key_of.get(lease_id)]) if event.at <= at), None)
        ends = [until for since, until in shares[lease_id, user] if taker and taker.at <= since <= at]
        if taker is None or taker.lease_id != lease_id or not (taker.holder == user or ends):
            yield f"A line of {user} under {lease_id} arrived at {at:.3f}, after event {taker and taker.sequence}."
        elif taker.holder != user and at > max(ends) + CUT_WITHIN_S:
            yield f"A line of {user} under {lease_id} arrived {at - max(ends):.0f} s after the share had ended."
    for call in (call for call in history.calls if call.action == "old_login" and call.result):
        yield f"{call.actor} got in under {call.lease_id}, with a login that had been withdrawn."


def _shares(history):
    """By lease and colleague, when each share began and when the colleague was taken off the lease."""
    spans, present = defaultdict(list), defaultdict(set)
    for event in history.events:
        for user in set(event.colleagues) - present[event.lease_id]:
            spans[event.lease_id, user].append([event.at, inf])
        for user in present[event.lease_id] - set(event.colleagues):
            spans[event.lease_id, user][-1][1] = event.at
        present[event.lease_id] = set(event.colleagues)
    return spans


def power_is_switched_as_asked(history):
    """A lease asks for at most one cycle. What the outlet gets counts for the lease that was granted last."""
    grants = [event for event in history.events if event.kind in _TAKES and SHELL_KEY in event.tokens]
    heard = defaultdict(list)
    for state, at in history.switchings:
        heard[next((event.lease_id for event in reversed(grants) if event.at <= at), "")].append(state)
    cycles = {call.lease_id: call for call in history.calls if call.action == "cycle"}
    for lease_id in sorted(heard.keys() | cycles.keys()):
        if (call := cycles.get(lease_id)) is None or call.is_refusal:
            possible = [[]]
        else:
            possible = [[], ["off"], ["off", "on"]] if call.error else [["off", "on"]]
        if heard[lease_id] not in possible:
            answer = "asked for nothing" if call is None else f"was answered {call.error or call.result}"
            yield f"The outlet got {heard[lease_id]} under {lease_id}, which {answer}."


def no_unfit_bed(history):
    """Nobody takes maintenance on a bed that an agent checks, so every grant counts."""
    unfit, last_ended = {}, {}
    confirmed = {event.lease_id for event in history.events if event.state == "active"}
    for event in history.events:
        for key in event.tokens:
            if event.kind in ("unhealthy", "reported"):
                unfit[key] = event
            elif event.kind == "returned":
                unfit.pop(key, None)
            elif event.kind == "ended" and event.lease_id in confirmed and key in history.reset_keys:
                last_ended[key] = event
            elif event.kind == "granted":
                if key in unfit:
                    yield f"Event {event.sequence} grants {key}, which is unfit since event {unfit[key].sequence}."
                if (ended := last_ended.get(key)) and not _is_reset_between(history, key, ended.at, event.at):
                    yield f"Event {event.sequence} grants {key}, which no reset has cleaned since {ended.lease_id}."
    looks = (call for call in history.calls if call.action == "look" and call.result)
    yield from (f"{call.lease_id} of {call.actor} found what {call.result} had left." for call in looks)


def _is_reset_between(history, key, start, end):
    steps = [step for each, step, at in history.resets if each == key and start < at < end]
    return "began" in steps and "done" in steps[steps.index("began") :]


def no_reset_unasked(history):
    """A lease's end, a reopening and an admin's check each allow one reset, until the device is next granted."""
    confirmed = {event.lease_id for event in history.events if event.state == "active"}
    for key in history.reset_keys:
        # Each has its time, what it is, and until when its effect may still be on its way.
        steps = [(at, "reset", at) for each, step, at in history.resets if (each, step) == (key, "began")]
        steps += [
            (call.began, "allowed", inf if call.error else call.ended)
            for call in history.calls
            if call.action == "check" and key in call.keys
        ]
        for event in history.events:
            is_own = key in event.tokens and event.lease_id in confirmed
            if is_own and event.kind in ("granted", "ended"):
                steps.append((event.at, event.kind, event.at))
            if (is_own and event.kind == "ended") or (event.kind == "thawed" and "lab" in event.tokens):
                steps.append((event.at, "allowed", event.at))
        yield from _unasked_resets(key, sorted(steps))


def _unasked_resets(key, steps):
    allowed, is_held = [], False
    for at, what, until in steps:
        if what == "allowed":
            allowed = sorted([*allowed, until])
        elif what in ("granted", "ended"):
            is_held = what == "granted"
            allowed = [each for each in allowed if each > at or not is_held]
        elif is_held or not allowed:
            yield f"{key} was reset at {at:.3f}, {'while it was held' if is_held else 'again and unasked'}."
        else:
            del allowed[0]


def reservations_are_kept(history):
    """One that has moved is left out of the overlaps, since the keys that it had at first are not on record."""
    by_id = {each.reservation_id: each for each in history.reservations}
    for call in (call for call in history.calls if call.reservation_id and not call.error):
        if call.reservation_id not in by_id:
            yield f"Reservation {call.reservation_id} was acknowledged to {call.actor}, and is gone."
        elif call.action == "unreserve" and by_id[call.reservation_id].state == "started":
            yield f"Reservation {call.reservation_id} was cancelled, and started."
    ends = {event.lease_id: event.at for event in history.events if event.kind == "ended"}
    unmoved = [each for each in history.reservations if not each.has_moved]
    for pair in combinations(unmoved, 2):
        # Until it was cancelled or missed, or its booking ended.
        first_gone = min(ends.get(each.lease_id, inf) if each.lease_id else each.closed_at or inf for each in pair)
        stood_together = max(each.created_at for each in pair) < first_gone
        overlap = max(each.starts_at for each in pair) < min(each.ends_at for each in pair)
        if stood_together and overlap and set(pair[0].keys) & set(pair[1].keys):
            yield f"Reservations {pair[0].reservation_id} and {pair[1].reservation_id} overlap."
    for event in history.events:
        yield from _wrong_start(event, by_id.get(event.reservation_id))
        for each in unmoved if event.kind in ("granted", "extended") else ():
            stands = each.created_at < event.at < min(each.closed_at or inf, each.ends_at)
            is_other = event.reservation_id != each.reservation_id
            if stands and is_other and event.expires_at > each.starts_at and event.tokens.keys() & each.keys:
                yield f"Event {event.sequence} lets {event.lease_id} run into reservation {each.reservation_id}."


def _wrong_start(event, reservation):
    if reservation and event.kind == "granted":
        if event.at < reservation.starts_at:
            yield f"Event {event.sequence} starts reservation {event.reservation_id} early."
        if abs(event.expires_at - reservation.ends_at) > 0.001:
            yield f"Event {event.sequence} gives reservation {event.reservation_id} another end."
    if reservation and event.kind == "confirmed" and event.lease_id != reservation.lease_id:
        yield f"Event {event.sequence} starts reservation {event.reservation_id} again, or unknown to it."


def quotas_are_kept(history):
    held = {}
    for event in (event for event in history.events if event.kind in (*_TAKES, *_GIVES_UP, "transferred")):
        held.pop(event.lease_id, None)
        if event.holder in history.team and event.kind not in _GIVES_UP:
            held[event.lease_id] = {key.split("/")[1] for key in event.tokens if key.startswith("bed/")}
            if len(beds := set().union(*held.values())) > history.team_limit:
                yield f"Event {event.sequence} ({event.kind}) gives the team {len(beds)} beds."


def works_again(history):
    """A lab that refused everything would pass all the other checks."""
    calls = list(history.calls)
    done = [call for call in calls if call.began > history.calm_since and not call.error]
    wanted = {"book", "lock", "command", "submit", "publish", "queue", "post_book", "view", "sign_in"}
    for action in sorted(wanted - {call.action for call in done}):
        yield f"No {action} has succeeded since the faults stopped."
    for way in sorted({"session", "console"} - {call.action for call in done if call.result}):
        yield f"No {way} has reached its device since the faults stopped."
    hosted = {call.tag for call in done if call.has_succeeded and call.keys == [HOSTED]}
    for action in sorted({"submit", "upgrade"} - {call.action for call in calls if call.tag in hosted}):
        yield f"No {action} has succeeded through the agent since the faults stopped."
    for key in sorted(set(history.reset_keys) - {key for call in done if call.action == "look" for key in call.keys}):
        yield f"Nobody has been on {key} since the faults stopped."
    if not any(each.state == "started" and each.closed_at > history.calm_since for each in history.reservations):
        yield "No reservation has started since the faults stopped."
    rigs = {rig for call in calls if call.action == "follow" for rig in call.keys}
    for rig in sorted(rigs - {rig for call in done if call.result == "accepted" for rig in call.keys}):
        yield f"No job has run on {rig} since the faults stopped."


def slow_work_is_done(history):
    """What takes too long to wait for after the faults must have been done at some time in the run."""
    done = [call for call in list(history.calls) if not call.error]
    if not any(loss.heard_by for loss in history.losses):
        yield "Nobody has lost their rights for long enough to check it."
    for where in sorted({"board", "ci", "terminal"} - {call.keys[0] for call in done if call.action == "sign_in"}):
        yield f"No sign-in has succeeded by the way {where!r}."
    if not any(call.action == "exec" for call in done):
        yield "No command has held a bed under a sign-in."
    if not any(call.leases_shown for call in done):
        yield "No page has shown anyone a lease of theirs."


def comes_to_rest(history):
    needed = {job.lease_id for job in history.jobs if job.state != "ended"}
    for job in history.jobs:
        if job.state != "ended" and not job.next_action:
            yield f"Job {job.job_id} is still {job.state}, and names nothing that it needs."
    yield from (f"Reservation {each.reservation_id} is pending." for each in history.reservations if not each.closed_at)
    yield from (f"Wait {each.wait_id} has not ended." for each in history.waits if each.state == "waiting")
    notes = {event.lease_id: event.note for event in history.events}
    for key, leases in history.keys_left.items():
        for lease_id in sorted(set(leases) - needed):
            yield f"{key} is kept by {lease_id} ({notes.get(lease_id)}), which nobody is using."


def nothing_breaks(history):
    yield from history.breakages
    for call in history.calls:
        if call.error == "INTERNAL":
            yield f"{call.action} by {call.actor} met a fault in Bedkeeper: {call.message}"


CHECKS = (
    one_holder_in_the_log,
    one_holder_under_any_name,
    closed_by_a_failover,
    one_holder_as_clients_saw_it,
    nothing_is_lost,
    leases_end_for_a_reason,
    at_most_once,
    reports_are_true,
    no_stale_command,
    no_stale_session,
    power_is_switched_as_asked,
    no_unfit_bed,
    no_reset_unasked,
    reservations_are_kept,
    quotas_are_kept,
    request_checks.grants_are_as_asked,
    request_checks.waits_are_kept,
    request_checks.waiters_keep_their_order,
    request_checks.acting_is_on_record,
    request_checks.no_notice_is_lost,
    request_checks.files_come_back,
    request_checks.images_arrive_whole,
    access_checks.lost_rights_stay_lost,
    access_checks.consoles_keep_holders_apart,
    access_checks.the_board_is_true,
    access_checks.sign_ins_last_and_end,
    works_again,
    slow_work_is_done,
    comes_to_rest,
    nothing_breaks,
)


def violations(history):
    """By the name of each check that fails."""
    return {check.__name__: found for check in CHECKS if (found := list(check(history)))}


def _by_tag(things):
    grouped = defaultdict(list)
    for each in things:
        grouped[each.tag].append(each)
    return grouped
