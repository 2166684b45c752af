"""One run: the work and the faults together, then quiet, then what the lab has kept."""

import json
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import datetime

from bedkeeper.api.dispatch.v1.job_pb2 import JOB_KIND_RUN, JobState
from bedkeeper.api.leases.v1.reservation_pb2 import ReservationState
from bedkeeper.api.orchestrator.v1.wait_pb2 import WaitState
from bedkeeper.contract.enums import word_for
from bedkeeper.errors import Incomplete, NotFound
from tests.chaos import checks
from tests.chaos.faults import Injector
from tests.chaos.history import Event, Job, Notice, Reservation, Wait
from tests.chaos.lab_host import APPLIANCES
from tests.chaos.request_checks import CAPTURE, PORTAL, no_notice_is_lost
from tests.chaos.stack import PEOPLE, TEAM, TEAM_LIMIT
from tests.chaos.work import admin as admins
from tests.chaos.work import beds, board, jobs, leaving, logins, signing_in
from tests.chaos.work.user import User, seconds_of
from tests.support.jobs import outcome
from tests.support.lab import Shell
from tests.support.postgres import query

# A submit that an agent never got is proven lost only at its deadline, two minutes later.
_REST_WITHIN_S = 180
# On a starved machine, faults join into outages of minutes. A user who gave up on a release would leave a booking.
_RETRY_FOR = "15m"
# A command whose answer was lost is retried for all this time if its instrument has been renamed since.
_RETRY_COMMANDS_FOR = "20s"
_RIGHTS = ["beds", "jobs", "upgrades", "maintenance", "instruments"]
_TEAM_TASKS = (beds.reserve, beds.reserve, beds.crowd, beds.crowd)
# One user for each.
_TASKS = (
    *(beds.book, beds.book, beds.hold, beds.hold, beds.maintain, beds.transfer, beds.gather, beds.queue, beds.queue),
    *(beds.lock, beds.lock, beds.measure, beds.hurry, jobs.run_job, jobs.run_job, jobs.run_job),
    *(logins.log_in, logins.log_in, logins.soil, logins.soil, *_TEAM_TASKS, jobs.use_agent, board.browse, beds.line_up),
)
_SIGN_IN_TASKS = (signing_in.as_person, board.browse_signed_in, signing_in.as_ci_job)
_SHARING_TASKS = (beds.book, beds.line_up, jobs.run_job, jobs.use_agent, logins.log_in)
# The first user of each works through the portal.
_PORTAL_TASKS = (beds.book, jobs.run_job, logins.log_in, beds.hold, beds.queue, beds.reserve)
_EVENTS = """
    SELECT e.sequence, extract(epoch FROM e.at)::float8, lower(substr(e.kind::text, 12)),
        coalesce(e.lease_id::text, ''),
        jsonb_object_agg(k.key, k.token), array_remove(array_agg(CASE WHEN k.pins IS NOT NULL THEN k.key END), NULL),
        e.lease->>'holder', (leases.lease_at(e)).note, lower(substr(e.lease->>'end_cause', 11)),
        array_remove(array_agg(CASE WHEN k.freezes IS NOT NULL THEN k.key END), NULL),
        lower(substr(e.lease->>'state', 13)),
        extract(epoch FROM (e.lease->>'expires_at')::timestamptz)::float8, (leases.lease_at(e)).reservation_id::text,
        ARRAY(SELECT jsonb_object_keys(e.lease->'shares')),
        (SELECT l.queued_at IS NOT NULL AND l.term = 'TERM_BOOKING' AND l.label <> '' FROM leases.lease_at(e) l),
        e.actor, coalesce(e.acted_by, '')
    FROM leases.events e JOIN leases.event_keys k USING (sequence) GROUP BY e.sequence ORDER BY e.sequence
"""
_NOTICES = "SELECT notice_id::text FROM orchestrator.notices"
_KEYS_LEFT = """
    SELECT key, lease_id::text FROM leases.keys WHERE lease_id IS NOT NULL
    UNION SELECT key, jsonb_path_query(pins, 'strict $.**.lease_id') #>> '{}' FROM leases.keys
"""


def run(stack, history, faults, tell=lambda _: None):
    """Fills the history."""
    history.reset_keys = [f"bed/{name}/lb0" for name in APPLIANCES]
    history.is_synchronous = stack.is_synchronous
    with ExitStack() as clients, ThreadPoolExecutor(2 * len(_TASKS)) as threads:

        def user(name, shell, **options):
            lab = clients.enter_context(shell.client(**{"retry_for": _RETRY_FOR} | options))
            instruments = clients.enter_context(shell.client(**{"retry_for": _RETRY_COMMANDS_FOR} | options))
            return User(name, lab, instruments, stack, history)

        admin = user("admin", stack.admin)
        tasks = [(admin, admins.administer), *_staff(stack, history, admin.lab, user)]
        watching = threads.submit(admins.watch, admin)
        work = [threads.submit(each.keep_doing, task) for each, task in tasks]
        try:
            Injector(stack, history).inject(faults, tell)
            history.calm_since = time.time()
            while _is_work_missing(history) and time.time() < history.calm_since + _REST_WITHIN_S:
                time.sleep(0.5)
                _read_reservations(admin.lab, history)
        finally:
            stack.is_over.set()
            admin.lab.reopen(reason="the run is over")
            admin.lab.release(admin.lab.leases.lock("the-end", note="the end"))
        for each in (*work, watching):
            each.result()
        _await_rest(stack, admin.lab, history)
        _collect(stack, admin.lab, history)


def _is_work_missing(history):
    return any(checks.works_again(history)) or any(checks.slow_work_is_done(history))


def _staff(stack, history, admin, user):
    """Each user with their task. `user` makes one from a name and a shell."""

    def add(name, **rights):
        return Shell(
            stack.admin.env | {"BEDKEEPER_TOKEN": admin.users.add(name, **{"features": _RIGHTS} | rights).token}
        )

    portal, heir, history.team_limit = add(PORTAL), user("heir", add("heir")), TEAM_LIMIT
    add(history.stranger)
    staff = [(user(history.stranger, portal, act_for=history.stranger), beds.trespass)]
    for n, task in enumerate(_TASKS):
        name = f"{task.__name__.replace('_', '')}{n}"
        history.team += [name] * (task in _TEAM_TASKS)
        shell = add(name, teams=[TEAM] * (task in _TEAM_TASKS))
        if task in _PORTAL_TASKS and n == _TASKS.index(task):
            history.represented.append(name)
            each = user(name, portal, act_for=name)
        else:
            each = user(name, shell, retry_for="0s") if task is beds.hurry else user(name, shell)
        each.heir = heir
        if task in _SHARING_TASKS:
            each.colleague = user(f"{name}mate", add(f"{name}mate"))
        staff.append((each, task))
    admin.users.update(PORTAL, acts_for=history.represented)
    add("ci")
    for name, task in zip((*PEOPLE, "ci"), _SIGN_IN_TASKS, strict=True):
        staff.append((User(name, None, None, stack, history), task))
    for name, task in (("publisher", admins.publish), ("warden", leaving.shut_out)):
        staff.append((user(name, add(name, admin=True, features=None)), task))
    return staff


def _await_rest(stack, admin, history):
    deadline = time.monotonic() + _REST_WITHIN_S
    while True:
        history.jobs = [_job(each) for each in admin.jobs.all()]
        history.waits = [_wait(each) for each in admin.waits.all()]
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
    found = Job(job.job_id, state, outcome(job), job.succeeded, job.lease_id, needs, job.next_job_id)
    found.owner, found.acted_by = job.owner, job.acted_by
    return found


def _wait(wait):
    state, times = word_for(WaitState, wait.state), map(seconds_of, (wait.deadline, wait.ended_at))
    return Wait(wait.wait_id, wait.acquire.note, state, wait.owner, wait.lease_id, *times, wait.acted_by)


def _read_reservations(admin, history):
    history.reservations = [_reservation(each) for each in admin.reservations.all(include_closed=True)]


def _reservation(found):
    *times, closed_at = map(seconds_of, (found.created_at, found.starts_at, found.ends_at, found.closed_at))
    state, has_moved = word_for(ReservationState, found.state), bool(found.moved_from)
    return Reservation(found.reservation_id, list(found.keys), *times, state, closed_at, found.lease_id, has_moved)


def _collect(stack, admin, history):
    host = stack.host
    history.arrivals, history.typed, history.switchings = stack.arrivals(), host.typed_lines(), host.switchings()
    history.console_lines = list(host.console_lines)
    history.resets = host.resets()  # Before the events, so that each one's cause is among those.
    history.events = [Event(*row[:4], json.loads(row[4]), *row[5:]) for row in query(stack.database_url, _EVENTS)]
    history.hardware = {key: stack.hardware_of(key) for event in history.events for key in event.tokens}
    history.runs = [run.run_id for run in admin.runs()]
    _await_deliveries(stack, admin, history)
    audit = admin.leases.audit()
    for name in (*audit.differing_keys, *audit.differing_lease_ids):
        history.breakages.append(f"The tables and the events differ about {name}.")
    for process in stack.every_process():
        lines = process.log_file.read_text().splitlines()
        history.breakages += [f"{process.name} logged {line[:3000]}" for line in lines if _is_alarming(line)]


def _await_deliveries(stack, admin, history):
    """Notices and files follow their causes."""
    deadline = time.monotonic() + _REST_WITHIN_S
    history.notices_stored = [each for (each,) in query(stack.database_url, _NOTICES)]
    while True:
        history.notices = [_notice(payload["data"]) for payload in list(stack.webhook.taken)]
        if not any(no_notice_is_lost(history)) or time.monotonic() > deadline:
            break
        time.sleep(0.5)
    bundles = {job.job_id for job in admin.jobs.all() if job.order.kind == JOB_KIND_RUN}
    for job in (job for job in history.jobs if job.succeeded and job.job_id in bundles):
        job.capture = _capture(admin, job.job_id, deadline)


def _notice(data):
    subject = data["job_id"] or data["reservation_id"] or data["lease_id"]
    return Notice(
        data["notice_id"], data["kind"], data["user"], subject, datetime.fromisoformat(data["at"]).timestamp()
    )


def _capture(admin, job_id, deadline):
    while True:
        try:
            return next((each.problem or each.sha256 for each in admin.jobs.files(job_id) if each.path == CAPTURE), "")
        except (Incomplete, NotFound) as error:
            if time.monotonic() > deadline:
                return error.message
        time.sleep(0.5)


def _is_alarming(line):
    return '"level":"error"' in line.replace(" ", "") or line.startswith("Traceback")
