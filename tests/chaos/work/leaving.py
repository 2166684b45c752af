"""The task of an admin who takes a user's rights away, while that user has something of every kind."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from datetime import UTC, datetime, timedelta

from bedkeeper.api.orchestrator.v1.wait_pb2 import WAIT_STATE_WAITING
from bedkeeper.errors import BedkeeperError
from tests.chaos.history import Loss
from tests.chaos.lab_host import DESK, SPARE
from tests.chaos.stack import LATER, PERCH, TTL_S
from tests.chaos.work.jobs import submit
from tests.chaos.work.logins import Typist
from tests.chaos.work.user import User
from tests.support.lab import Shell

# As the manual promises, for a service that can reach identity.
_HEARD_WITHIN_S = 10
# A service gives up on identity's answer after this long.
_SLOW_ANSWER_S = 3
# It is due soon after every service has heard, if no fault comes between.
_RESERVED_AHEAD = timedelta(seconds=_HEARD_WITHIN_S + 3)
_WAYS = {
    "revoked": lambda users, name: users.revoke_all_tokens(name),
    "disabled": lambda users, name: users.disable(name, reason="they have left"),
    "without features": lambda users, name: users.update(name, features=["instruments"]),
}


def shut_out(admin):
    """Each time it is a new user. The admin holds the bed that they wait for, until every service must have heard."""
    name = f"leaver{next(admin.numbers)}"
    shell = Shell(admin.stack.admin.env | {"BEDKEEPER_TOKEN": admin.lab.users.add(name).token})
    with ExitStack() as stack:
        stack.callback(_clear_up, admin, name)
        lab = stack.enter_context(shell.client(retry_for="15m"))
        leaver, threads = User(name, lab, lab, admin.stack, admin.history), stack.enter_context(ThreadPoolExecutor(1))
        kept = admin.book(SPARE, "1h").lease
        stack.callback(admin.release, kept)
        desk = leaver.book(DESK, "1h", wait="10s").lease
        typist = Typist(leaver, desk, threads, bed=DESK, pause=0.3)
        stack.callback(typist.give_up_in, 0)
        with leaver.call("hold") as call:
            held = lab.hold(PERCH, note=call.tag, wait="10s")
            leaver.granted(call, held.lease, held.run_id)
        stack.enter_context(leaver.released(held))
        _ask_for_later(leaver)

        way = admin.chance.choice(list(_WAYS))
        with admin.call("shut_out"):
            _WAYS[way](admin.lab.users, name)
        admin.history.losses.append(loss := Loss(name, way, time.time()))
        if _await_quiet(admin):
            loss.heard_by = time.time()
            admin.release(kept)
            typist.give_up_in(1)
            typist.typing.result()
            _try_everything(leaver, desk, typist, held)


def _ask_for_later(user):
    def queue():
        with user.call("queue") as call:
            call.wait_id = user.lab.waits.book(SPARE, duration="1h", **user.asking(call, SPARE, "", wait="1h")).wait_id

    # Only the first in line could get the bed.
    for ask in user.chance.sample(
        (queue, lambda: submit(user, SPARE, {"bed": SPARE, "detach": True, "wait": "1h"})), 2
    ):
        ask()
    with user.call("reserve") as call:
        at, options = datetime.now(UTC) + _RESERVED_AHEAD, {"request_id": call.tag, "note": call.tag}
        call.reservation_id = user.lab.reservations.book(LATER, at=at, duration="1h", **options).reservation_id


def _await_quiet(admin):
    """Until nothing has kept a service from identity for as long as the promise allows. False if the run ends first.

    A fault is over before its victim serves again, and a starved machine is no fault, so it also asks identity.
    """
    quiet_since = time.time()
    with admin.stack.admin.client(retry_for="0s") as lab:
        while time.time() < max((quiet_since, *admin.stack.trust_held_up_until.values())) + _HEARD_WITHIN_S:
            if admin.stack.is_over.wait(0.5):
                return False
            asked_at = time.time()
            try:
                list(lab.users.tokens())
            except BedkeeperError:
                asked_at = 0
            if time.time() > asked_at + _SLOW_ANSWER_S:
                quiet_since = time.time()
    return True


def _try_everything(user, desk, typist, held):
    """Meanwhile the bed that they waited for is free, and their reservation is due."""
    ttl_ends_at = time.monotonic() + TTL_S + 0.5
    if typist.login:
        typist.give_up_in(2)
        typist.type("old_login")
    with suppress(BedkeeperError), user.call("get_login", desk):
        user.lab.logins.ssh(f"{DESK}/lb0")
    with suppress(BedkeeperError), user.call("extend", desk) as call:
        user.lab.extend(desk, "1s", request_id=call.tag)
    with suppress(BedkeeperError), user.call("lock") as call:
        user.granted(call, user.lab.leases.lock(call.tag, duration="1s", request_id=call.tag, note=call.tag))
    time.sleep(max(0, ttl_ends_at - time.monotonic()))
    with suppress(BedkeeperError), user.call("heartbeat", held.lease):
        if held.lost:
            raise held.lost


def _clear_up(admin, name):
    """Bookings come last, since any of the others may become one."""
    lab = admin.lab
    for wait in (each for each in lab.waits.all(owner=name) if each.state == WAIT_STATE_WAITING):
        with suppress(BedkeeperError):
            lab.waits.cancel(wait)
    for job in lab.jobs.all(owner=name, only_open=True):
        with suppress(BedkeeperError):
            lab.jobs.cancel(job)
    for reservation in lab.reservations.all(holder=name):
        with suppress(BedkeeperError), admin.call("unreserve") as call:
            call.reservation_id = reservation.reservation_id
            lab.reservations.cancel(reservation)
    for lease in list(lab.leases.live(holder=name)):
        with suppress(BedkeeperError), admin.call("force", lease):
            lab.leases.force_release(lease, "they have left")
