"""Tasks that take beds and locks."""

import time
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from itertools import product

from bedkeeper.api.orchestrator.v1.wait_pb2 import WAIT_STATE_GRANTED, WAIT_STATE_WAITING, WaitState
from bedkeeper.contract.enums import word_for
from bedkeeper.errors import BedkeeperError, LeaseLost
from tests.chaos.stack import METER, SLOTS, SUBNET, TURNSTILE
from tests.chaos.work.user import seconds_of, supply_of


def book(user):
    is_left_to_expire = user.happens(0.15)
    booking = user.book(user.chance.choice((*user.stack.benches, None)), "2s" if is_left_to_expire else "1h")
    supply = supply_of(booking)
    with suppress(BedkeeperError):
        user.use(booking.lease, supply)
        if supply and user.happens(0.3):
            _lend(user, booking.lease, supply)
        if is_left_to_expire:
            time.sleep(2)
        elif user.happens(0.3):
            with user.call("extend", booking.lease) as call:
                call.expires_at = seconds_of(user.lab.extend(booking, "1s", request_id=call.tag).expires_at)
        user.use(booking.lease, supply)
    if not is_left_to_expire:
        user.release(booking.lease)
    if supply and user.happens(0.3):
        user.command(supply, booking.lease)


def _lend(user, lease, supply):
    """The colleague tries again when the share has ended."""
    user.share(lease)
    with suppress(BedkeeperError):
        user.colleague.command(supply, lease)
    user.unshare(lease)
    with suppress(BedkeeperError):
        user.colleague.command(supply, lease)


def gather(user):
    """Two benches in one lease, by name in either order or by need."""
    beds = user.chance.sample(user.stack.benches, 2) if user.happens(0.5) else 2
    booking = user.book(None, "1h", beds=beds, wait="10s")
    for bed in booking.beds:
        with suppress(BedkeeperError):
            user.use(booking.lease, supply_of(booking.on(bed)))
    user.release(booking.lease)
    time.sleep(user.chance.uniform(1, 4))


def queue(user):
    """The hub keeps its wait. Some are cancelled, perhaps just as they are granted."""
    bed, beds = user.chance.choice((*user.stack.benches, None, None)), {}
    if not bed and user.happens(0.3):
        beds = {"beds": 2}
    with user.call("queue") as call:
        options = user.asking(call, bed, "psu", wait=user.chance.choice(("2s", "10s", "20s")), **beds)
        wait = user.lab.waits.book(bed, duration="1h", **options)
        call.wait_id, call.result = wait.wait_id, word_for(WaitState, wait.state)
    if user.happens(0.35):
        time.sleep(user.chance.uniform(0, 1.5))
        with suppress(BedkeeperError), user.call("dequeue") as call:
            call.wait_id = wait.wait_id
            call.result = word_for(WaitState, user.lab.waits.cancel(wait).state)
    with user.call("collect") as call:
        call.wait_id = wait.wait_id
        booking = user.lab.waits.booking(wait)
        call.result = "granted"
        user.granted(call, booking.lease, booking.run_id)
    with suppress(BedkeeperError):
        user.use(booking.lease, supply_of(booking))
    user.release(booking.lease)


def line_up(user):
    """It and its colleague wait in turn behind a short booking. Each gives the bed up as soon as it comes."""
    user.heir.book(TURNSTILE, "2s")
    waiting = []
    for each in user.chance.sample((user, user.colleague), 2):
        with suppress(BedkeeperError), each.call("queue") as call:
            call.keys, options = [TURNSTILE], each.asking(call, TURNSTILE, "", wait="1m")
            call.wait_id = each.lab.waits.book(TURNSTILE, duration="1h", **options).wait_id
            waiting.append((each, call.wait_id))
    while waiting:
        time.sleep(0.7)
        each, wait_id = waiting.pop(0)
        if (wait := each.lab.waits.get(wait_id)).state == WAIT_STATE_WAITING:
            waiting.append((each, wait_id))
        elif wait.state == WAIT_STATE_GRANTED:
            with suppress(BedkeeperError):
                each.release(each.lab.leases.get(wait.lease_id))


def hurry(user):
    """For a client that never retries, and so hears what the one address says when a service is out of reach."""
    if user.happens(0.3):
        user.command(METER)
    elif user.happens(0.2):
        user.book(None, "1s", wait=None)
    else:
        with user.call("lock") as call:
            user.granted(call, user.lab.leases.lock(call.tag, duration="1s", request_id=call.tag, note=call.tag))


def trespass(user):
    """For a service that names a person for whom it may not act."""
    time.sleep(user.chance.uniform(1, 3))
    user.book(None, "1s")


def transfer(user):
    """To `user.heir`, while the old holder goes on trying."""
    booking = user.book(None, "1h")
    lease, supply = booking.lease, supply_of(booking)
    with suppress(BedkeeperError):
        user.use(lease, supply if user.happens(0.5) else None)
        with user.call("transfer", lease) as call:
            user.lab.leases.transfer(lease, user.heir.name, request_id=call.tag)
    for each, instrument in product((user.heir, user), (supply, None)):
        with suppress(BedkeeperError):
            each.use(lease, instrument)
    for each in (user, user.heir):
        with suppress(BedkeeperError):
            each.release(lease)


def reserve(user):
    """It is not there at the start. Some reservations are cancelled, perhaps just as they start."""
    bed, ahead = user.chance.choice((*SLOTS[:2], None)), user.chance.uniform(2, 6)
    with user.call("reserve") as call:
        at, options = datetime.now(UTC) + timedelta(seconds=ahead), {"request_id": call.tag, "note": call.tag}
        made = user.lab.reservations.book(bed, at=at, duration="6s", need=None if bed else "jig", **options)
        call.reservation_id = made.reservation_id
    if user.happens(0.25):
        time.sleep(user.chance.choice((0, ahead)))
        with user.call("unreserve") as call:
            call.reservation_id = made.reservation_id
            user.lab.reservations.cancel(made)
    time.sleep(user.chance.uniform(2, 8))


def crowd(user):
    """Presses on its team's limit and on the gaps between reservations, by booking and by transfer."""
    taker = user.heir if user.happens(0.4) else user
    bed = user.chance.choice((*SLOTS, None, None))
    options = {"beds": 2} if not bed and user.happens(0.5) else {}
    lease = taker.book(bed, "2s", need="jig", addresses={SUBNET: 1} if user.happens(0.5) else None, **options).lease
    if taker is not user:
        with user.call("transfer", lease) as call:
            taker.lab.leases.transfer(lease, user.name, request_id=call.tag)
    if user.happens(0.5):
        with user.call("extend", lease) as call:
            call.expires_at = seconds_of(user.lab.extend(lease, "1s", request_id=call.tag).expires_at)
    time.sleep(user.chance.uniform(1, 4))


def hold(user):
    with user.call("hold") as call:
        held = user.lab.hold(need="psu", note=call.tag, wait=user.patience(), preempt=user.happens(0.7))
        user.granted(call, held.lease, held.run_id)
    with user.released(held):
        for _ in range(user.chance.randint(1, 4)):
            with suppress(LeaseLost):
                user.use(held.lease, supply_of(held))
            with user.call("checkpoint", held.lease):
                held.checkpoint(wait="20s")


def maintain(user):
    with user.maintaining(user.chance.choice(user.stack.benches)) as held:
        user.use(held.lease, supply_of(held))
    time.sleep(user.chance.uniform(0, 2))


def lock(user):
    names = user.chance.sample(("a", "b", "c"), user.chance.randint(1, 2))
    with user.call("lock") as call:
        lease = user.lab.leases.lock(*names, request_id=call.tag, note=call.tag, wait=user.patience())
        user.granted(call, lease)
    with suppress(BedkeeperError):
        user.use(lease)
    user.release(lease)


def measure(user):
    user.command(METER)
