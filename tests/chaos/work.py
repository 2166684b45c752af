"""What the lab's users do while the faults go on. Each call goes into the history."""

import asyncio
import json
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from datetime import UTC, datetime, timedelta
from itertools import count, product
from math import inf

import asyncssh

from bedkeeper.api.dispatch.v1 import job_pb2
from bedkeeper.api.leases.v1.lease_pb2 import EventKind
from bedkeeper.contract.enums import word_for
from bedkeeper.contract.keys import bed_of
from bedkeeper.errors import BedkeeperError, LeaseLost, Refused, Unavailable
from tests.chaos.checks import NEVER_RAN
from tests.chaos.history import Call
from tests.chaos.rewiring import benches_of, rewire
from tests.chaos.stack import APPLIANCES, METER, SHELL, SLOTS
from tests.support.gateway import zipped
from tests.support.jobs import outcome
from tests.support.logins import connect

_NOTE_LINES = 'while read line; do echo "$line $(date +%s.%N)" >> typed; echo noted; done'
_BUNDLE = """
import time
def test_it():
    with open({ledger!r}, "a") as ledger:
        ledger.write(f"{tag} {rig} {{time.time()}}\\n")
    time.sleep({seconds})
"""


class User:
    def __init__(self, name, lab, stack, history):
        self.name, self.lab, self._stack, self._history = name, lab, stack, history
        self._chance, self._numbers = random.Random(f"{history.seed} {name}"), count()

    def keep_doing(self, task, stop):
        while not stop.wait(self._chance.uniform(0.1, 0.6)):
            with suppress(BedkeeperError):
                task(self)

    def book(self):
        is_left_to_expire = self._happens(0.15)
        booking = self._book(self._chance.choice((*self._stack.benches, None)), "2s" if is_left_to_expire else "1h")
        supply = _supply(booking)
        with suppress(BedkeeperError):
            self._use(booking.lease, supply)
            if is_left_to_expire:
                time.sleep(2)
            elif self._happens(0.3):
                with self._call("extend", booking.lease) as call:
                    call.expires_at = _seconds(self.lab.extend(booking, "1s", request_id=call.tag).expires_at)
            self._use(booking.lease, supply)
        if not is_left_to_expire:
            self._release(booking.lease)
        if supply and self._happens(0.3):
            self._command(supply, booking.lease)

    def transfer(self):
        """To `self.heir`, while the old holder goes on trying."""
        booking = self._book(None, "1h")
        lease, supply = booking.lease, _supply(booking)
        with suppress(BedkeeperError):
            self._use(lease, supply if self._happens(0.5) else None)
            with self._call("transfer", lease) as call:
                self.lab.leases.transfer(lease, self.heir.name, request_id=call.tag)
        for user, instrument in product((self.heir, self), (supply, None)):
            with suppress(BedkeeperError):
                user._use(lease, instrument)
        for user in (self, self.heir):
            with suppress(BedkeeperError):
                user._release(lease)

    def log_in(self):
        """It goes on typing whatever becomes of its lease, until the session is cut."""
        ending = self._chance.choice(("release", "release", "transfer", "expire"))
        booking = self._book(SHELL, "2s" if ending == "expire" else "1h")
        lease, has_typed, has_ended = booking.lease, threading.Event(), threading.Event()
        with ThreadPoolExecutor(1) as thread:
            typing = thread.submit(self._type, booking, has_typed, has_ended)
            typing.add_done_callback(lambda _: has_typed.set())
            # On a busy machine, every lease would otherwise end before its login had been given.
            has_typed.wait(15 if self._happens(0.7) else 0)
            time.sleep(self._chance.uniform(0.5, 2.5))
            try:
                if ending == "transfer":
                    with suppress(BedkeeperError), self._call("transfer", lease) as call:
                        self.lab.leases.transfer(lease, self.heir.name, request_id=call.tag)
                for user in (self, self.heir) if ending != "expire" else ():
                    with suppress(BedkeeperError):
                        user._release(lease)
            finally:
                has_ended.set()
            typing.result()

    def _type(self, booking, has_typed, has_ended):
        async def type_lines(login):
            async with connect(login) as ssh, ssh.create_process(_NOTE_LINES) as process:
                give_up_at = inf
                while time.monotonic() < give_up_at:
                    process.stdin.write(f"{booking.lease_id} {self.name}\n")
                    if not await process.stdout.readline():
                        return
                    call.result = "typed"
                    has_typed.set()
                    give_up_at = min(give_up_at, time.monotonic() + 5) if has_ended.is_set() else inf
                    await asyncio.sleep(0.03)

        with suppress(OSError, asyncssh.Error), self._call("session", booking.lease) as call:
            asyncio.run(asyncio.wait_for(type_lines(self.lab.logins.ssh(f"{SHELL}/lb0")), 60))

    def soil(self):
        """Looks for what an earlier holder has left, and leaves something."""

        async def look(login):
            async with connect(login) as ssh:
                return await ssh.run(f"cat dirt 2> /dev/null; echo {booking.lease_id} > dirt", check=True)

        is_left_to_expire, bed = self._happens(0.2), self._chance.choice((*APPLIANCES, None))
        booking = self._book(bed, "2s" if is_left_to_expire else "1h", need="appliance")
        with suppress(BedkeeperError, OSError, asyncssh.Error), self._call("look", booking.lease) as call:
            answer = asyncio.run(asyncio.wait_for(look(booking.login("lb0")), 30))
            call.keys, call.result = list(booking.lease.keys) * (answer.exit_status == 0), answer.stdout.strip()
        if self._happens(0.05):
            with suppress(BedkeeperError), self._call("report", booking.lease):
                self.lab.report(booking.bed, "it rattles")
        if not is_left_to_expire:
            self._release(booking.lease)

    def reserve(self):
        """It is not there at the start. Some reservations are cancelled, perhaps just as they start."""
        bed, ahead = self._chance.choice((*SLOTS[:2], None)), self._chance.uniform(2, 6)
        with self._call("reserve") as call:
            at, options = datetime.now(UTC) + timedelta(seconds=ahead), {"request_id": call.tag, "note": call.tag}
            made = self.lab.reservations.book(bed, at=at, duration="6s", need=None if bed else "jig", **options)
            call.reservation_id = made.reservation_id
        if self._happens(0.25):
            time.sleep(self._chance.choice((0, ahead)))
            with self._call("unreserve") as call:
                call.reservation_id = made.reservation_id
                self.lab.reservations.cancel(made)
        time.sleep(self._chance.uniform(2, 8))

    def crowd(self):
        """Presses on its team's limit and on the gaps between reservations, by booking and by transfer."""
        taker = self.heir if self._happens(0.4) else self
        lease = taker._book(self._chance.choice((*SLOTS, None)), "2s", need="jig").lease
        if taker is not self:
            with self._call("transfer", lease) as call:
                taker.lab.leases.transfer(lease, self.name, request_id=call.tag)
        if self._happens(0.5):
            with self._call("extend", lease) as call:
                call.expires_at = _seconds(self.lab.extend(lease, "1s", request_id=call.tag).expires_at)
        time.sleep(self._chance.uniform(1, 4))

    def publish(self):
        """For an admin. Some edits are made to a bench that is frozen, and some under maintenance."""
        manifest = json.loads(self.lab.documents.get("beds").content)
        self._stack.benches = [bench["name"] for bench in benches_of(manifest)]
        bench = self._chance.choice(benches_of(manifest))
        with ExitStack() as stack:
            if self._happens(0.6):
                with suppress(Refused):
                    stack.enter_context(self._maintaining(bench["name"]))
            if self._happens(0.2) and bench["devices"]:
                with self._call("freeze"):
                    self.lab.freeze(bench["name"], "it smells")
            rewire(manifest, bench, self._stack.supplies, self._chance, next(self._numbers))
            with self._call("publish") as call:
                self.lab.documents.put("beds", json.dumps(manifest).encode(), request_id=call.tag)
        self._stack.benches = [bench["name"] for bench in benches_of(manifest)]
        time.sleep(self._chance.uniform(0, 2))

    def hold(self):
        with self._call("hold") as call:
            held = self.lab.hold(need="psu", note=call.tag, wait=self._patience(), preempt=self._happens(0.7))
            self._granted(call, held.lease, held.run_id)
        with self._released(held):
            for _ in range(self._chance.randint(1, 4)):
                with suppress(LeaseLost):
                    self._use(held.lease, _supply(held))
                with self._call("checkpoint", held.lease):
                    held.checkpoint(wait="20s")

    def maintain(self):
        with self._maintaining(self._chance.choice(self._stack.benches)) as held:
            self._use(held.lease, _supply(held))
        time.sleep(self._chance.uniform(0, 2))

    def lock(self):
        names = self._chance.sample(("a", "b", "c"), self._chance.randint(1, 2))
        with self._call("lock") as call:
            lease = self.lab.leases.lock(*names, request_id=call.tag, note=call.tag, wait=self._patience())
            self._granted(call, lease)
        with suppress(BedkeeperError):
            self._use(lease)
        self._release(lease)

    def measure(self):
        self._command(METER)

    def run_job(self):
        rig = self._chance.choice(list(self._stack.gateways))
        booking = self._book(rig, "1h") if self._happens(0.3) else None
        try:
            job, tag = self._start_job(rig, booking)
            if self._happens(0.15):
                time.sleep(self._chance.uniform(0, 1.5))
                with self._call("cancel", tag=tag):
                    self.lab.jobs.cancel(job)
            if outcome(job := self._follow(job, tag, rig)) in NEVER_RAN and self._happens(0.7):
                with self._call("retry", tag=tag):
                    self.lab.jobs.retry(job)
                self._follow(job, tag, rig)
        finally:
            if booking:
                self._release(booking.lease)

    def administer(self):
        for job in self.lab.jobs.all(only_open=True):
            if job.doubt.needs_admin:
                with suppress(Refused), self._call("dispose") as call:
                    call.job_id = job.job_id
                    self.lab.jobs.dispose(job, "looked at the bed")
            elif job.HasField("doubt"):
                self.lab.jobs.resume(job)
        states = list(self.lab.leases.key_states("bed/bench", "bed/appliance", f"bed/{SHELL}/", METER))
        for state in (each for each in states if each.condition.needs_maintainer and not each.condition.is_check_due):
            with self._call("check") as call:
                call.keys = [state.key]
                self.lab.check(bed_of(state.key), wait="1s", request_id=call.tag)
        frozen = [state.key for state in states if state.freezes]
        for name in {key if key == METER else bed_of(key) for key in frozen}:
            with suppress(Refused), self._call("thaw"):
                self.lab.thaw(name, "looked at the bench")
        if self.lab.leases.closure():
            with self._call("reopen"):
                self.lab.reopen(reason="the standby had every commit")
        if self._happens(0.08) and (leases := list(self.lab.leases.live())):
            with self._call("force", lease := self._chance.choice(leases)):
                self.lab.leases.force_release(lease, "somebody needs it")
        time.sleep(1)

    def watch(self):
        """Until its client is closed."""
        with suppress(BedkeeperError, ValueError), closing(self.lab.leases.watch(after=0)) as events:
            for event in events:
                self._history.watched.append((event.sequence, word_for(EventKind, event.kind), event.lease.lease_id))
                if event.lease.note == "the end":
                    return

    def _book(self, bed, duration, need="psu"):
        with self._call("book") as call:
            options = {"request_id": call.tag, "note": call.tag, "wait": self._patience()}
            booking = self.lab.book(bed, duration=duration, need=None if bed else need, **options)
            self._granted(call, booking.lease, booking.run_id)
        return booking

    def _start_job(self, rig, booking):
        with self._call("upgrade" if self._happens(0.25) else "submit", booking and booking.lease) as call:
            place = {"bed": None, "run": booking} if booking else {"bed": rig, "wait": self._patience()}
            if call.action == "upgrade":
                job = self.lab.jobs.upgrade(build=call.tag, request_id=call.tag, **place)
            else:
                seconds = self._chance.choice((0, 0, 1, 3))
                text = _BUNDLE.format(ledger=str(self._stack.ledger), tag=call.tag, rig=rig, seconds=seconds)
                job = self.lab.jobs.submit(zipped({"test_it.py": text}), request_id=call.tag, **place)
            call.run_id, call.job_id = job.run_id, job.job_id
        return job, call.tag

    def _follow(self, job, tag, rig):
        with self._call("follow", tag=tag) as call:
            call.keys, deadline = [rig], time.monotonic() + 30
            while (
                job := self.lab.jobs.get(job.next_job_id or job)
            ).state != job_pb2.JOB_STATE_ENDED or job.next_job_id:
                if job.doubt.needs_admin or time.monotonic() > deadline:
                    return job
                time.sleep(0.3)
            call.job_id, call.result = job.job_id, outcome(job)
        return job

    def _use(self, lease, instrument=None):
        if instrument:
            self._command(instrument, lease)
        time.sleep(self._chance.uniform(0, 0.4))
        with self._call("fence", lease) as call:
            call.keys = list(lease.keys)
            self.lab.leases.check_fence(lease)

    def _command(self, device, lease=None):
        with self._call("command", lease) as call:
            commands = [f"TAG {call.tag}", "TAG?"]
            call.result = self.lab.instrument(device, lease).sequence(commands, request_id=call.tag)[1]

    def _release(self, lease):
        with self._call("release", lease):
            self.lab.release(lease)

    @contextmanager
    def _maintaining(self, bench):
        with self._call("maintain") as call:
            held = self.lab.hold(bench, maintenance=True, note=call.tag, wait="5s")
            self._granted(call, held.lease, held.run_id)
        with self._released(held):
            yield held

    @contextmanager
    def _released(self, held):
        try:
            yield
        finally:
            with self._call("release", held.lease):
                held.release()

    def _granted(self, call, lease, run_id=""):
        call.lease_id, call.keys, call.run_id = lease.lease_id, list(lease.keys), run_id
        call.expires_at = _seconds(lease.expires_at)

    def _patience(self):
        return self._chance.choice((None, None, "2s", "10s"))

    def _happens(self, likelihood):
        return self._chance.random() < likelihood

    @contextmanager
    def _call(self, action, lease=None, tag=""):
        call = Call(self.name, action, time.time(), tag=tag or f"{self.name}-{next(self._numbers)}")
        call.lease_id = lease.lease_id if lease else ""
        try:
            yield call
        except BedkeeperError as error:
            call.error, call.message = error.reason, error.message
            call.is_refusal = isinstance(error, Refused | Unavailable)
            raise
        finally:
            call.ended = time.time()
            self._history.calls.append(call)


def _supply(booking):
    return next((f"{booking.bed}/{device.name}" for device in booking.devices if device.type == "psu"), None)


def _seconds(timestamp):
    return timestamp.ToMicroseconds() / 1e6


TEAM_TASKS = (User.reserve, User.reserve, User.crowd, User.crowd)
TASKS = (
    *(User.book, User.book, User.hold, User.hold, User.maintain, User.transfer, User.log_in, User.log_in),
    *(User.lock, User.lock, User.lock, User.measure, User.measure, User.run_job, User.run_job, User.run_job),
    *(User.soil, User.soil, *TEAM_TASKS),
)
