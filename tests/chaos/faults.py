"""Draws faults from a seed, and injects them."""

import random
import signal
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from math import inf

from bedkeeper_launcher.plan import HUB_SERVICES
from tests.chaos.lab_host import APPLIANCES, HOSTED
from tests.support.jobs import tool_of

_SUBMITS = ("case_submit", "change_apply")
# Those that hold the most promises are drawn the most.
_SERVICES = (*HUB_SERVICES, "orchestrator", "leases", "leases", "dispatch", "broker", "board")
_OF_SERVICES = ("kill", "pause")
_OF_LINKS = ("drop_replies", "delay_replies", "deliver_late")
_OF_GATEWAYS = ("restart_gateway", "skew_clock", "drop_receipt", "submit_late", "cut_download")
_VICTIMS = {
    **dict.fromkeys(_OF_SERVICES, (*_SERVICES, "agent", "agent", "agent")),
    **dict.fromkeys(_OF_LINKS, (*_SERVICES, "postgres")),
    **dict.fromkeys(("crash_postgres", "fail_over"), ("postgres",)),
    **dict.fromkeys(("device_off", "device_hangs"), (*APPLIANCES, HOSTED)),
    "fail_reset": APPLIANCES,
    "kill_in_reset": ("agent", "agent", "leases", "orchestrator"),
    "kill_in_job": ("agent", "dispatch", "gateway-adapter"),
    "console_off": ("console",),
    "provider_fails": ("provider",),
    "webhook_fails": ("webhook",),
}
# A round has two of some.
KINDS = (*_VICTIMS, "kill", "deliver_late", *_OF_GATEWAYS)


@dataclass(frozen=True)
class Fault:
    kind: str
    victim: str
    replica: int
    # Since the one before it began.
    gap: float
    lasting: float
    # It waits a little for a job to be on its way to a gateway.
    at_a_submit: bool
    skew: float

    @property
    def holds_up_trust(self):
        """Whether some service may not hear from identity meanwhile. The agent hears through the orchestrator."""
        is_on_the_way = self.kind in _OF_LINKS and self.victim in ("identity", "orchestrator")
        return is_on_the_way or self.kind == "pause" or self.victim in ("postgres", "agent")


def draw(seed, count, rigs, *, longest=13, kinds=KINDS):
    """In rounds, each of which has every kind."""
    chance, faults = random.Random(seed), []
    while len(faults) < count:
        for kind in chance.sample(kinds, len(kinds)):
            victim = chance.choice(rigs if kind in _OF_GATEWAYS else _VICTIMS[kind])
            lasting = chance.uniform(longest / 2, longest) if chance.random() < 0.2 else chance.uniform(0.2, 2)
            faults.append(
                Fault(
                    kind,
                    victim,
                    replica=chance.randrange(2) if victim in HUB_SERVICES else 0,
                    gap=chance.uniform(0.2, longest / 3),
                    lasting=lasting,
                    at_a_submit=victim in (*rigs, "dispatch", "gateway-adapter", "postgres") and chance.random() < 0.5,
                    skew=chance.choice((-1, 1)) * chance.choice((2, 10, 600)),
                )
            )
    return faults[:count]


class Injector:
    def __init__(self, stack, history):
        self._stack, self._history = stack, history
        self._turns = defaultdict(threading.Lock)
        self._submitted = threading.Condition()
        # By rig, what befalls its next submit.
        self._ambushes = defaultdict(list)
        # The rigs whose next download of a job's files is cut.
        self._cuts = set()
        for rig, proxy in stack.proxies.items():
            proxy.meddle = lambda request, forward, rig=rig: self._meddle(rig, request, forward)
            proxy.meddle_download = lambda asked, chunks, rig=rig: self._meddle_download(rig, asked, chunks)

    def inject(self, faults, tell):
        """Returns when all are over, and all that they stopped is running again."""
        with self._supervising(), ThreadPoolExecutor(len(faults) or 1) as threads:
            begun = []
            for fault in faults:
                time.sleep(fault.gap)
                tell(fault)
                begun.append(threads.submit(self._befall, fault))
            for each in begun:
                each.result()
        self._ambushes.clear()
        self._cuts.clear()

    def _befall(self, fault):
        if fault.at_a_submit:
            with self._submitted:
                self._submitted.wait(3)
        with self._turns[fault.victim, fault.replica]:
            self._history.faults.append((time.time(), fault))
            self._note_trust_held_up(fault, inf)
            if fault.kind in _OF_LINKS:
                getattr(self._stack.relays[fault.victim, fault.replica], fault.kind)(fault.lasting)
            else:
                getattr(self, f"_{fault.kind}")(fault)
            self._note_trust_held_up(fault, time.time())

    def _note_trust_held_up(self, fault, until):
        if fault.holds_up_trust:
            self._stack.trust_held_up_until[fault] = until

    def _kill(self, fault):
        process = self._stack.processes[fault.victim][fault.replica]
        process.kill()
        time.sleep(fault.lasting)
        process.start()

    def _kill_in_reset(self, fault):
        self._kill_at_next(self._stack.host.resets, fault)

    def _kill_in_job(self, fault):
        self._kill_at_next(self._stack.host.arrivals, fault)

    def _kill_at_next(self, notes, fault):
        known, give_up_at = len(notes()), time.monotonic() + 5
        while len(notes()) == known and time.monotonic() < give_up_at:
            time.sleep(0.02)
        self._kill(fault)

    # These two outlast the second try of a check.
    def _device_off(self, fault):
        self._stack.relays[fault.victim, 0].switch_off(4 + fault.lasting)

    def _device_hangs(self, fault):
        self._stack.relays[fault.victim, 0].hang(8 + fault.lasting)

    def _fail_reset(self, fault):
        (self._stack.host.devices[fault.victim].home / "fail").touch()

    def _console_off(self, fault):
        self._stack.relays["console", 0].switch_off(fault.lasting)

    def _provider_fails(self, fault):
        self._stack.provider.control(fault="hang" if fault.skew > 0 else "drop")
        time.sleep(fault.lasting)
        self._stack.provider.control(fault=None)

    def _pause(self, fault):
        process = self._stack.processes[fault.victim][fault.replica].popen
        process.send_signal(signal.SIGSTOP)
        time.sleep(fault.lasting)
        process.send_signal(signal.SIGCONT)

    def _crash_postgres(self, fault):
        self._stack.crash_postgres()
        time.sleep(fault.lasting)
        self._stack.start_postgres()

    def _fail_over(self, fault):
        self._stack.await_standby()
        self._stack.crash_postgres()
        time.sleep(fault.lasting)
        self._history.failovers.append(time.time())
        self._stack.promote_standby()

    def _restart_gateway(self, fault):
        gateway = self._stack.gateways[fault.victim]
        gateway.kill()
        time.sleep(fault.lasting)
        gateway.start()

    def _skew_clock(self, fault):
        gateway = self._stack.gateways[fault.victim]
        gateway.steer("clock", fault.skew)
        time.sleep(3 + fault.lasting)
        gateway.steer("clock", 0)

    def _drop_receipt(self, fault):
        self._ambushes[fault.victim].append(lambda request, forward: forward(request) and None)

    def _submit_late(self, fault):
        def deliver(request, forward):
            with suppress(OSError):
                forward(request)

        # On either side of the request's deadline.
        self._ambushes[fault.victim].append(lambda *call: threading.Timer(3 * fault.lasting, deliver, call).start())

    def _cut_download(self, fault):
        self._cuts.add(fault.victim)

    def _webhook_fails(self, fault):
        self._stack.webhook.status = 503
        time.sleep(fault.lasting)
        self._stack.webhook.status = 204

    def _meddle_download(self, rig, asked, chunks):
        for chunk in chunks:
            yield chunk
            if asked.get("part") == "contents" and rig in self._cuts:
                self._cuts.discard(rig)
                raise ConnectionResetError

    def _meddle(self, rig, request, forward):
        if tool_of(request) not in _SUBMITS:
            return forward(request)
        with self._submitted:
            self._submitted.notify_all()
        return self._ambushes[rig].pop()(request, forward) if self._ambushes[rig] else forward(request)

    @contextmanager
    def _supervising(self):
        """Starts again what exits by itself, as Kubernetes would. Only a start without the database may do so."""
        is_over = threading.Event()

        def supervise():
            while not is_over.wait(0.3) or not self._are_all_serving():
                self._restart_exited()
                time.sleep(0.1)

        with ThreadPoolExecutor(1) as thread:
            supervising = thread.submit(supervise)
            try:
                yield
            finally:
                is_over.set()
            supervising.result()

    def _are_all_serving(self):
        return all(each.popen.poll() is None and '"serving"' in each.log for each in self._stack.every_process())

    def _restart_exited(self):
        for name, replicas in self._stack.processes.items():
            for n, process in enumerate(replicas):
                if process.popen.poll() is not None and self._turns[name, n].acquire(blocking=False):
                    if process.popen.poll() is not None:
                        if '"serving"' in process.log or "cannot start" not in process.log:
                            self._history.breakages.append(f"{name} exited by itself: {process.log[-1000:]}")
                        process.start()
                    self._turns[name, n].release()
