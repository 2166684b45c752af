"""One user's client, and the steps that several tasks share. Each call goes into the history."""

import random
import time
import traceback
from contextlib import contextmanager, suppress
from itertools import count

from bedkeeper.errors import BedkeeperError, Refused, Unavailable
from tests.chaos.history import Call

# Conditions on the benches' label, and the benches that meet each, by their first names.
_CONDITIONS = {
    "size>=1": ["bench1", "bench2"],
    "size!=1": ["bench0", "bench2"],
    "size in (0,1),size<1": ["bench0"],
    "size": ["bench0", "bench1", "bench2"],
}


class User:
    def __init__(self, name, lab, instruments, stack, history):
        """`lab` and `instruments` are clients, unless the user has yet to sign in. The second is less patient."""
        self._instruments = instruments
        self.name, self.lab, self.stack, self.history = name, lab, stack, history
        self.chance, self.numbers = random.Random(f"{history.seed} {name}"), count()
        # Other users, with whom some tasks work.
        self.heir = self.colleague = None

    def keep_doing(self, task):
        while not self.stack.is_over.wait(self.chance.uniform(0.1, 0.6)):
            try:
                with suppress(BedkeeperError):
                    task(self)
            except Exception:  # noqa: BLE001 (it fails the run, whose other checks are still worth having)
                self.history.breakages.append(f"The task of {self.name} broke: {traceback.format_exc()}")

    def book(self, bed, duration, need="psu", **options):
        with self.call("book") as call:
            booking = self.lab.book(bed, duration=duration, **self.asking(call, bed, need, **options))
            self.granted(call, booking.lease, booking.run_id)
        return booking

    def asking(self, call, bed, need, **options):
        """The options of a request for beds. It notes in `call` what would meet them."""
        beds = options.get("beds", [bed] if bed else 1)
        if isinstance(beds, list):
            call.bed_count, call.beds_allowed = len(beds), [name.partition("-")[0] for name in beds]
        else:
            call.bed_count, options["need"] = beds, need
            if need == "psu" and self.happens(0.6):
                options["where"] = self.chance.choice([each for each, met in _CONDITIONS.items() if len(met) >= beds])
                call.beds_allowed = _CONDITIONS[options["where"]]
        return {"request_id": call.tag, "note": call.tag, "wait": self.patience()} | options

    def share(self, lease):
        with self.call("share", lease) as call:
            self.lab.leases.share(lease, self.colleague.name, request_id=call.tag)

    def unshare(self, lease):
        with self.call("unshare", lease) as call:
            self.lab.leases.unshare(lease, self.colleague.name, request_id=call.tag)

    def use(self, lease, instrument=None):
        if instrument:
            self.command(instrument, lease)
        time.sleep(self.chance.uniform(0, 0.4))
        with self.call("fence", lease) as call:
            call.keys = list(lease.keys)
            self.lab.leases.check_fence(lease)

    def command(self, device, lease=None):
        with self.call("command", lease) as call:
            commands = [f"TAG {call.tag}", "TAG?"]
            call.result = self._instruments.instrument(device, lease).sequence(commands, request_id=call.tag)[1]

    def release(self, lease):
        with self.call("release", lease):
            self.lab.release(lease)

    @contextmanager
    def maintaining(self, bench):
        with self.call("maintain") as call:
            held = self.lab.hold(bench, maintenance=True, note=call.tag, wait="5s")
            self.granted(call, held.lease, held.run_id)
        with self.released(held):
            yield held

    @contextmanager
    def released(self, held):
        try:
            yield
        finally:
            with self.call("release", held.lease):
                held.release()

    def granted(self, call, lease, run_id=""):
        call.lease_id, call.keys, call.run_id = lease.lease_id, list(lease.keys), run_id
        call.expires_at = seconds_of(lease.expires_at)

    def patience(self):
        return self.chance.choice((None, None, "2s", "10s"))

    def happens(self, likelihood):
        return self.chance.random() < likelihood

    @contextmanager
    def call(self, action, lease=None, tag=""):
        call = Call(self.name, action, time.time(), tag=tag or f"{self.name}-{next(self.numbers)}")
        call.lease_id = lease.lease_id if lease else ""
        try:
            yield call
        except BedkeeperError as error:
            call.error, call.message = error.reason, error.message
            call.is_refusal = isinstance(error, Refused | Unavailable)
            raise
        finally:
            call.ended = time.time()
            self.history.calls.append(call)


def supply_of(booking):
    return next((f"{booking.bed}/{device.name}" for device in booking.devices if device.type == "psu"), None)


def seconds_of(timestamp):
    return timestamp.ToMicroseconds() / 1e6
