"""One run: the work and the faults together, then quiet, then what the lab has kept."""

import json
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from bedkeeper.api.dispatch.v1.job_pb2 import JobState
from bedkeeper.api.leases.v1.reservation_pb2 import ReservationState
from bedkeeper.contract.enums import word_for
from tests.chaos import checks
from tests.chaos.faults import Injector
from tests.chaos.history import Event, Job, Reservation
from tests.chaos.stack import TEAM, TEAM_LIMIT
from tests.chaos.work import TASKS, TEAM_TASKS, User
from tests.support.jobs import outcome
from tests.support.postgres import query

_REST_WITHIN_S = 90
_EVENTS = """
    SELECT e.sequence, extract(epoch FROM e.at)::float8, lower(substr(e.kind::text, 12)),
        coalesce(e.lease_id::text, ''),
        jsonb_object_agg(k.key, k.token), array_remove(array_agg(CASE WHEN k.pins IS NOT NULL THEN k.key END), NULL),
        e.lease->>'holder', (leases.lease_at(e)).note, lower(substr(e.lease->>'end_cause', 11)),
        array_remove(array_agg(CASE WHEN k.freezes IS NOT NULL THEN k.key END), NULL),
        lower(substr(e.lease->>'state', 13)),
        extract(epoch FROM (e.lease->>'expires_at')::timestamptz)::float8, (leases.lease_at(e)).reservation_id::text
    FROM leases.events e JOIN leases.event_keys k USING (sequence) GROUP BY e.sequence ORDER BY e.sequence
"""
_KEYS_LEFT = """
    SELECT key, lease_id::text FROM leases.keys WHERE lease_id IS NOT NULL
    UNION SELECT key, jsonb_path_query(pins, 'strict $.**.lease_id') #>> '{}' FROM leases.keys
"""


def run(stack, history, faults, tell=lambda _: None):
    """Fills the history."""
    history.reset_keys = [f"bed/{name}/lb0" for name in stack.appliances]
    stop, history.is_synchronous = threading.Event(), stack.is_synchronous
    with ExitStack() as clients, ThreadPoolExecutor(len(TASKS) + 3) as threads:

        def user(name, shell):
            lab = clients.enter_context(shell.client(retry_for="2m"))
            lab.users.me()
            return User(name, lab, stack, history)

        admin, rights = user("admin", stack.admin), ["beds", "jobs", "upgrades", "maintenance", "instruments"]
        names = [f"{task.__name__.replace('_', '')}{n}" for n, task in enumerate(TASKS)]
        history.team = [name for name, task in zip(names, TASKS, strict=True) if task in TEAM_TASKS]
        history.team_limit = TEAM_LIMIT
        users = [user(name, stack.user(name, features=rights, teams=[TEAM] * (name in history.team))) for name in names]
        heir = user("heir", stack.user("heir", features=rights))
        for each in users:
            each.heir = heir
        publisher = user("publisher", stack.user("publisher", admin=True))
        watching = threads.submit(admin.watch)
        work = [threads.submit(each.keep_doing, task, stop) for each, task in zip(users, TASKS, strict=True)]
        work.append(threads.submit(admin.keep_doing, User.administer, stop))
        work.append(threads.submit(publisher.keep_doing, User.publish, stop))
        try:
            Injector(stack, history).inject(faults, tell)
            history.calm_since = time.time()
            while any(checks.works_again(history)) and time.time() < history.calm_since + _REST_WITHIN_S:
                time.sleep(0.5)
                _read_reservations(admin.lab, history)
        finally:
            stop.set()
            admin.lab.reopen(reason="the run is over")
            admin.lab.release(admin.lab.leases.lock("the-end", note="the end"))
        for each in (*work, watching):
            each.result()
        _await_rest(stack, admin.lab, history)
        _collect(stack, admin.lab, history)


def _await_rest(stack, admin, history):
    deadline = time.monotonic() + _REST_WITHIN_S
    while True:
        history.jobs = [_job(each) for each in admin.jobs.all()]
        _read_reservations(admin, history)
        history.keys_left = defaultdict(list)
        for key, lease_id in query(stack.database_url, _KEYS_LEFT):
            history.keys_left[key].append(lease_id)
        history.keys_left = dict(history.keys_left)
        if not any(checks.comes_to_rest(history)) or time.monotonic() > deadline:
            return
        time.sleep(0.5)


def _job(job):
    needs = job.doubt.next_action if job.doubt.needs_admin else ""
    state = word_for(JobState, job.state)
    return Job(job.job_id, state, outcome(job), job.succeeded, job.lease_id, needs, job.next_job_id)


def _read_reservations(admin, history):
    history.reservations = [_reservation(each) for each in admin.reservations.all(include_closed=True)]


def _reservation(found):
    *times, closed_at = (
        each.ToMicroseconds() / 1e6 for each in (found.created_at, found.starts_at, found.ends_at, found.closed_at)
    )
    state, has_moved = word_for(ReservationState, found.state), bool(found.moved_from)
    return Reservation(found.reservation_id, list(found.keys), *times, state, closed_at, found.lease_id, has_moved)


def _collect(stack, admin, history):
    history.arrivals, history.typed = stack.arrivals(), stack.typed_lines()
    history.resets = stack.resets()  # Before the events, so that each one's cause is among those.
    history.events = [Event(*row[:4], json.loads(row[4]), *row[5:]) for row in query(stack.database_url, _EVENTS)]
    history.hardware = {key: stack.hardware_of(key) for event in history.events for key in event.tokens}
    history.runs = [run.run_id for run in admin.runs()]
    audit = admin.leases.audit()
    for name in (*audit.differing_keys, *audit.differing_lease_ids):
        history.breakages.append(f"The tables and the events differ about {name}.")
    for process in stack.every_process():
        lines = process.log_file.read_text().splitlines()
        history.breakages += [f"{process.name} logged {line[:3000]}" for line in lines if _is_alarming(line)]


def _is_alarming(line):
    return '"level":"error"' in line.replace(" ", "") or line.startswith("Traceback")
