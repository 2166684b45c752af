"""A real broker process, with instruments on a socket, on pseudo-terminals and on python-can's virtual bus."""

import threading
from contextlib import ExitStack, contextmanager

import grpc

from bedkeeper import errors
from bedkeeper.transport.channels import Transport
from bedkeeper_common.ports import Ports
from bedkeeper_launcher import tokens
from bedkeeper_launcher.serving import EXIT_WITH_STDIN
from bedkeeper_simulation.instruments import Scpi, on_socket, on_terminal
from tests.support.booking import LAB, bed, device, manifest_of
from tests.support.forking import start_server
from tests.support.waiting import wait_until

# A virtual bus exists inside one process, so its other node runs there. It answers id N with id N + 8, and answers the
# data "AA" only when the other channel has asked too. The file "pause" stops the broker after its last fence check.
# The file "crash" kills it just before it pins.
_BROKER = """
import os, signal, threading, can
from bedkeeper_broker.journal import Journal
from bedkeeper_launcher.cli import main

def node(bus, held=[]):
    while frame := bus.recv():
        with open("frames", "a") as log:
            print(f"{frame.arbitration_id:X}#{frame.data.hex()}", file=log)
        held.append(frame)
        if frame.data != b"\\xaa" or len(held) == 2:
            while held:
                asked = held.pop()
                bus.send(can.Message(arbitration_id=asked.arbitration_id + 8, data=asked.data, is_extended_id=False))

async def begin(*arguments, real=Journal.begin, **more):
    if os.path.exists("pause"):
        os.remove("pause")
        os.kill(os.getpid(), signal.SIGSTOP)
    return await real(*arguments, **more)

async def add_pin(*arguments, real=Journal.add_pin):
    if os.path.exists("crash"):
        os.remove("crash")
        os.kill(os.getpid(), signal.SIGKILL)
    await real(*arguments)

Journal.begin, Journal.add_pin = begin, add_pin
threading.Thread(target=node, args=[can.Bus("bench", "virtual")], daemon=True).start()
main()
"""


class Held:
    """A device's `hear`, which does not obey one command until it is let go."""

    def __init__(self, command):
        self._command = command
        self.reached, self.let_go = threading.Event(), threading.Event()

    def __call__(self, command):
        if command == self._command:
            self.reached.set()
            self.let_go.wait()


class Bench:
    def __init__(self, lab, folder, ports):
        self.folder = folder
        values = {"MEAS:VOLT": "5.0", "MEAS:TEMP": "23.5"}
        self.devices = {name: Scpi(name, dict(values)) for name in ("psu", "scope", "dmm", "chamber")}
        self._ports = {name: ports.any() for name in ("scope", "dmm", "broker")}
        self._plugs, self._holds, self.resources = {}, [], {}
        self.address = f"127.0.0.1:{self._ports['broker']}"
        own = {"LISTEN": self.address, "SERVICE_TOKEN": tokens.for_broker(lab.database_url, "rack")}
        own |= {"BROKER_NAME": "rack", "BROKER_STATE": folder / "state", "BROKER_LOCKS": folder}
        self.env = lab.service("leases").environ() | {f"BEDKEEPER_{name}": str(value) for name, value in own.items()}
        del self.env[EXIT_WITH_STDIN], self.env["BEDKEEPER_DATABASE_URL"]
        self.process = None

    def manifest(self):
        def wired(name, kind, **fields):
            connection = {"broker": "rack", kind: self.resources[name], "reads": ["MEAS:TEMP?"]}
            return device(name, name, connection=connection, **fields)

        bus = {
            "broker": "rack",
            "can": "virtual",
            "channel": "bench",
            "ids": {"ch0": "0x100-0x1FF", "ch1": "0x200-0x2FF"},
        }
        shared = [wired("dmm", "visa", access="time-shared"), wired("chamber", "serial", access="shared-read")]
        own = [wired("psu", "serial", safe_state=["OUTP OFF"]), wired("scope", "visa")]
        return manifest_of(
            bed("one", *own, uses=["dmm", "chamber", "card/ch0"]),
            bed("two", uses=["dmm", "card/ch1"]),
            shared=[*shared, device("card", "can", channels=["ch0", "ch1"], connection=bus)],
        )

    def plug(self, name):
        scpi, self._plugs[name] = self.devices[name], ExitStack()
        wire = on_socket(scpi, self._ports[name]) if name in self._ports else on_terminal(scpi, self.folder / name)
        self.resources[name] = self._plugs[name].enter_context(wire)

    def unplug(self, name):
        self._plugs.pop(name).close()

    def hold(self, name, command):
        self.devices[name].hear = held = Held(command)
        self._holds.append(held)
        return held

    def received(self, name):
        """Without the broker's own question, which comes before each query."""
        return bytes(self.devices[name].received).replace(b"*IDN?\n", b"")

    def start(self):
        log = self.folder / "broker.log"
        self.process = start_server(["serve", "broker"], self.env, log, cwd=self.folder, script=_BROKER)
        with Transport().channel(self.address) as channel:
            grpc.channel_ready_future(channel).result(60)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def put_right(self):
        for held in self._holds:
            held.let_go.set()
        for name in self.devices.keys() - self._plugs.keys():
            self.plug(name)


@contextmanager
def running_bench(lab, folder):
    with Ports() as ports, lab.admin.client() as admin:
        bench = Bench(lab, folder, ports)
        bench.put_right()
        try:
            admin.documents.put("beds", bench.manifest())
            bench.start()
            wait_until(lambda: admin.locate("one/psu").address == bench.address, ignoring=errors.DeviceUnavailable)
            yield bench
        finally:
            bench.kill()
            for name in bench.devices:
                bench.unplug(name)
            admin.documents.put("beds", LAB)
