"""Admins' tasks."""

import json
import time
from contextlib import ExitStack, closing, suppress

from bedkeeper.api.leases.v1.lease_pb2 import EventKind
from bedkeeper.contract.enums import word_for
from bedkeeper.contract.keys import bed_of
from bedkeeper.errors import BedkeeperError, Refused
from tests.chaos.lab_host import DESK, HOSTED, SHELL
from tests.chaos.rewiring import benches_of, rewire
from tests.chaos.stack import METER


def publish(user):
    """Some edits are made to a bench that is frozen, and some under maintenance."""
    manifest = json.loads(user.lab.documents.get("beds").content)
    user.stack.benches = [bench["name"] for bench in benches_of(manifest)]
    bench = user.chance.choice(benches_of(manifest))
    with ExitStack() as stack:
        if user.happens(0.6):
            with suppress(Refused):
                stack.enter_context(user.maintaining(bench["name"]))
        if user.happens(0.2) and bench["devices"]:
            with user.call("freeze"):
                user.lab.freeze(bench["name"], "it smells")
        rewire(manifest, bench, user.stack.supplies, user.chance, next(user.numbers))
        with user.call("publish") as call:
            user.lab.documents.put("beds", json.dumps(manifest).encode(), request_id=call.tag)
    user.stack.benches = [bench["name"] for bench in benches_of(manifest)]
    time.sleep(user.chance.uniform(0, 2))


def administer(user):
    for job in user.lab.jobs.all(only_open=True):
        if job.doubt.needs_admin:
            with suppress(Refused), user.call("dispose") as call:
                call.job_id = job.job_id
                user.lab.jobs.dispose(job, "looked at the bed")
        elif job.HasField("doubt"):
            user.lab.jobs.resume(job)
    prefixes = (f"bed/{name}" for name in ("bench", "appliance", SHELL, HOSTED, DESK))
    states = list(user.lab.leases.key_states(*prefixes, METER))
    for state in (each for each in states if each.condition.needs_maintainer and not each.condition.is_check_due):
        with user.call("check") as call:
            call.keys = [state.key]
            user.lab.check(bed_of(state.key), wait="1s", request_id=call.tag)
    frozen = [state.key for state in states if state.freezes]
    for name in {key if key == METER else bed_of(key) for key in frozen}:
        with suppress(Refused), user.call("thaw"):
            user.lab.thaw(name, "looked at the bench")
    if user.lab.leases.closure():
        with user.call("reopen"):
            user.lab.reopen(reason="the standby had every commit")
    if user.happens(0.08) and (leases := list(user.lab.leases.live())):
        with user.call("force", lease := user.chance.choice(leases)):
            user.lab.leases.force_release(lease, "somebody needs it")
    time.sleep(1)


def watch(user):
    """Until its client is closed."""
    with suppress(BedkeeperError, ValueError), closing(user.lab.leases.watch(after=0)) as events:
        for event in events:
            user.history.watched.append((event.sequence, word_for(EventKind, event.kind), event.lease.lease_id))
            user.history.watched_at.append(time.time())
            if event.lease.note == "the end":
                return
