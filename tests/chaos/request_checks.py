"""Checks that each request got what it asked for, and that what the hub keeps for a user reaches them."""

import hashlib
import random
from collections import Counter, defaultdict
from itertools import pairwise

PORTAL = "portal"
# The file that each bundle writes. Its bytes follow from the bundle's tag.
CAPTURE, CAPTURE_BYTES = "capture.bin", 1_500_000
# The hub keeps a detached wait's place for this long, whatever has become of the replica that served it.
_PLACE_KEPT_S = 30
_STAYED = ("granted", "timed_out")
_LEASE_WAS_LOST = ("LEASE_EXPIRED", "FENCING_STALE", "KEY_FROZEN")
_NOTICES_OF_KEYS = {"frozen": "bed_frozen", "unhealthy": "bed_unhealthy", "reported": "bed_unhealthy"}


def grants_are_as_asked(history):
    """A lease's note is the tag of the request for it."""
    grants = _confirmed_grants(history)
    for call in (call for call in history.calls if call.action in ("book", "lock", "queue", "post_book")):
        if "another call of yours" in call.message:
            yield f"{call.tag} was told that it had been withdrawn, which nobody did."
        if len(grants[call.tag]) > 1:
            yield f"{call.tag} was granted {len(grants[call.tag])} leases."
        for event in grants[call.tag]:
            if call.is_refusal and call.error not in _LEASE_WAS_LOST:
                yield f"{call.tag} was refused ({call.error}), and granted {event.lease_id}."
            beds = sorted({key.split("/")[1] for key in event.tokens if key.startswith("bed/")})
            if call.bed_count and len(beds) != call.bed_count:
                yield f"{call.tag} asked for {call.bed_count} beds, and was granted {beds}."
            if call.beds_allowed and {bed.partition("-")[0] for bed in beds} - {*call.beds_allowed}:
                yield f"{call.tag} would take only {call.beds_allowed}, and was granted {beds}."


def waits_are_kept(history):
    """A cancel or the loss of a right may overtake a grant, whose booking must then be given back."""
    by_id, by_tag = {each.wait_id: each for each in history.waits}, {each.tag: each for each in history.waits}
    for call in history.calls:
        if call.wait_id and call.wait_id not in by_id:
            yield f"Wait {call.wait_id} was acknowledged to {call.actor}, and is gone."
        elif call.wait_id and call.result not in ("", "waiting", by_id[call.wait_id].state):
            yield f"Wait {call.wait_id} was {call.result} for {call.actor}, and is {by_id[call.wait_id].state}."
        elif call.action == "collect" and call.error == "REQUEST_ID_REUSED":
            yield f"Wait {call.wait_id} has lost the reason for its end: {call.message}"
        elif call.action == "queue" and call.is_refusal and call.tag in by_tag:
            yield f"{call.tag} was refused ({call.error}), and is kept as wait {by_tag[call.tag].wait_id}."
    grants, ended = _confirmed_grants(history), {event.lease_id for event in history.events if event.kind == "ended"}
    for wait in history.waits:
        leases = {event.lease_id for event in grants[wait.tag]}
        if wait.state == "granted" and wait.lease_id not in leases:
            yield f"Wait {wait.wait_id} names {wait.lease_id}, which was not granted to it."
        is_overtaken = wait.state == "cancelled" or any(loss.user == wait.owner for loss in history.losses)
        if wait.state != "granted" and (leases - ended if is_overtaken else leases):
            yield f"Wait {wait.wait_id} is {wait.state}, and has had a booking."
        if wait.state == "timed_out" and wait.ended_at < wait.deadline:
            yield f"Wait {wait.wait_id} timed out {wait.deadline - wait.ended_at:.3f} s early."


def waiters_keep_their_order(history):
    """For waits whose call names their one bed. A wait that was cancelled or refused has left the queue."""
    grants, states = _confirmed_grants(history), {wait.wait_id: wait.state for wait in history.waits}
    calls = [call for call in history.calls if call.action == "queue" and call.keys and not call.error]
    for first, second in pairwise(sorted(calls, key=lambda call: (call.keys, call.began))):
        if first.keys == second.keys and first.ended < second.began and states.get(first.wait_id) in _STAYED:
            due_until = min([first.began + _PLACE_KEPT_S, *(event.at for event in grants[first.tag])])
            for event in (event for event in grants[second.tag] if event.at < due_until):
                yield f"Event {event.sequence} serves {second.tag}, while {first.tag} had been waiting for longer."


def acting_is_on_record(history):
    """The people in `represented` do all through the portal, and nobody else does anything through it."""
    records = [
        (f"Lease {each.lease_id}", each.holder, each.acted_by) for each in history.events if each.kind == "granted"
    ]
    records += [(f"Job {each.job_id}", each.owner, each.acted_by) for each in history.jobs]
    records += [(f"Wait {each.wait_id}", each.owner, each.acted_by) for each in history.waits]
    for what, owner, acted_by in records:
        if owner in (PORTAL, history.stranger):
            yield f"{what} belongs to {owner}, who can have got it only through the portal, wrongly."
        elif acted_by != (PORTAL if owner in history.represented else ""):
            yield f"{what} of {owner} is on record as taken by {acted_by or 'its owner'}."


def no_notice_is_lost(history):
    """What is due follows from the log, the jobs and the reservations, and not only from what the hub has stored."""
    taken = {each.notice_id: each for each in history.notices}.values()
    for notice_id in sorted(set(history.notices_stored) - {each.notice_id for each in taken}):
        yield f"Notice {notice_id} was stored, and never delivered."
    told = Counter((each.kind, each.user, each.subject, round(each.at, 6)) for each in taken)
    for due, count in Counter(filter(None, map(_notice_of, history.events))).items():
        if told[due] != count:
            yield f"The webhook got {told[due]} notices, and not {count}, of {due}."
    subjects = {(each.kind, each.subject) for each in taken}
    due = [("job_ended", job.job_id) for job in history.jobs if job.state == "ended"]
    due += [("reservation_late", each.reservation_id) for each in history.reservations if each.state == "missed"]
    yield from (f"The webhook got no {kind} for {subject}." for kind, subject in due if (kind, subject) not in subjects)


def _notice_of(event):
    if not event.lease_id:
        return (kind := _NOTICES_OF_KEYS.get(event.kind)) and (kind, "", "", round(event.at, 6))
    if event.kind == "confirmed" and event.is_booking_after_wait:
        kind = "wait_granted"
    elif event.kind == "hand_over_requested":
        kind = "maintenance_asks"
    elif event.kind == "ended" and event.cause in ("forced", "preempted") and event.actor != event.holder:
        kind = "lease_forced_out"
    else:
        return None
    # A service gets no notices.
    return ":" not in event.holder and (kind, event.holder, event.lease_id, round(event.at, 6))


def files_come_back(history):
    jobs = {job.job_id: job for job in history.jobs}
    for call in (call for call in history.calls if not call.error):
        if call.action == "download" and call.result != capture_digest(call.tag):
            yield f"The file that was downloaded for {call.tag} is not the one that it wrote: {call.result}."
        if call.action == "output" and call.result != call.tag:
            yield f"The output of {call.tag} has {call.result!r} in place of its tag."
        if call.action == "submit" and (job := jobs.get(call.job_id)):
            while job.next_job_id in jobs:
                job = jobs[job.next_job_id]
            if job.succeeded and job.capture != capture_digest(call.tag):
                yield f"The hub lacks the file that {call.tag} wrote: {job.capture}."


def images_arrive_whole(history):
    for arrival in (each for each in history.arrivals if each.way == "image"):
        if arrival.digest != hashlib.sha256(image_of(arrival.tag)).hexdigest():
            yield f"{arrival.hardware} installed {arrival.tag} from another file than was sent: {arrival.digest}."


def image_of(tag):
    """One in five travels in two parts."""
    chance = random.Random(tag)
    return chance.randbytes(4_300_000 if chance.random() < 0.2 else 100_000)


def capture_digest(tag):
    return hashlib.sha256(random.Random(tag).randbytes(CAPTURE_BYTES)).hexdigest()


def _confirmed_grants(history):
    """By note."""
    confirmed, grants = {event.lease_id for event in history.events if event.state == "active"}, defaultdict(list)
    for event in history.events:
        if event.kind == "granted" and event.lease_id in confirmed:
            grants[event.note].append(event)
    return grants
