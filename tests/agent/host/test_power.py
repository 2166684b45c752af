"""Only a device's holder switches it, each request is sent at most once, and only what was read is reported."""

import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest

from bedkeeper import errors
from bedkeeper.api.agent.v1.login_service_pb2 import SESSION_EVENT_KIND_POWER
from bedkeeper.api.inventory.v1.assignment_pb2 import PdudaemonPower
from bedkeeper_agent.power.pdudaemon import Pdudaemon
from bedkeeper_agent.secret_store import SecretStore
from bedkeeper_common.ports import LOOPBACK, Ports
from bedkeeper_simulation.instruments import Scpi, on_socket
from tests.support.agent import running_agent
from tests.support.booking import device
from tests.support.consoles_and_power import running_pdudaemon, running_redfish
from tests.support.lab import is_gone, read_until
from tests.support.logins import run_on, serve
from tests.support.real_bed import running_real_bed
from tests.support.waiting import wait_until

BED, LB = "power-bed", "power-bed/lb0"
PASSWORD = "bmc-pässword"
UNDER_EXEC = """
import os, pathlib
from bedkeeper.contexts import read_context
bed = read_context(pathlib.Path(os.environ["BEDKEEPER_CONTEXT"]))
print(bed.power("lb0", "status"), bed.power("lb0", "on"))
"""
# It logs each call, waits while the file "stuck" exists, and reports the file "state".
RELAY = """#!/bin/sh
if [ "$1" = status ]; then exec cat state; fi
echo "$@" >> calls
if [ -e stuck ]; then sh -c 'echo $$ > pid; while [ -e stuck ]; do sleep 0.05; done'; fi
[ ! -e broken ] && echo "$1" > state
"""


@contextmanager
def hook(answer):
    """A web server. `answer(path, body)` gives the status, or None to hang up."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if status := answer(self.path, self.rfile.read(int(self.headers.get("Content-Length", 0)))):
                self.send_response(status)
                self.send_header("Location", "/elsewhere")
                self.end_headers()

        do_PUT = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer((LOOPBACK, 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield f"http://{LOOPBACK}:{server.server_port}"
        finally:
            server.shutdown()


class Mains:
    """What a controller's relay does to a real device."""

    def __init__(self, lb):
        self.lb, self.switched = lb, []

    def turn(self, state):
        if state != (self.switched or ["on"])[-1]:
            self.lb.power_on(wait=False) if state == "on" else self.lb.power_off()
        self.switched.append(state)
        return 200


@pytest.fixture(scope="module")
def lb():
    with running_real_bed("lb0", console="lb0") as bed:
        yield bed["lb0"]


def publish(lab, lb, **power):
    entry = lb.entry(power=power | {"off_time": "1s"}, console=f"socket://{LOOPBACK}:{lb.console_port}")
    serve(lab, [{"name": BED, "devices": [entry]}], {"lab-key": lb.bed.key.read_text()})


def revive(lab, lb):
    """Alice cycles the hung device, twice over with one request id. Gives the state that she is told."""
    with lab.alice.client() as alice:
        booking = alice.book(BED)
        boots = lb.log.count("Booted")
        lb.hang()
        for other in (lab.bob, lab.admin):
            with other.client() as client, pytest.raises(errors.Refused):
                client.power(LB, "cycle", lease_id=booking.lease_id)
        first, again = (lab.alice.json("power", "cycle", LB, "--request-id", booking.lease_id) for _ in range(2))
        assert first == again
        wait_until(lambda: lb.log.count("Booted") == boots + 1, "the boot")
        assert run_on(booking.login("lb0"), "hostname") == "lb0\n"
        return first["state"]


def test_a_hung_device_is_cycled_through_pdudaemon_and_its_console_has_the_boot(lab, lb, tmp_path):
    mains = Mains(lb)
    with Ports() as ports, hook(lambda path, _: mains.turn(path[1:])) as url:
        call = f"import sys, urllib.request as r; r.build_opener(r.ProxyHandler({{}})).open('{url}/' + sys.argv[1])"
        with running_pdudaemon(tmp_path, port := ports.any(), f'{sys.executable} -I -c "{call}"'):
            publish(lab, lb, pdudaemon=f"http://{LOOPBACK}:{port}", pdu="pdu-1", outlet=3)
            assert (revive(lab, lb), mains.switched) == ("unknown", ["off", "on"])
            assert lab.alice.ok("power", "status", LB) == "unknown\n"
        down = lab.alice("power", "off", LB)
        assert ("DEVICE_UNAVAILABLE" in down.stderr, "Nothing was switched" in down.stderr) == (True, True)

    with lab.alice.running("console", LB) as session:
        session.stdin.write("echo $((6 * 7))-began; sleep 1000\n")
        session.stdin.flush()
        assert "Booting lb0" in read_until(session, "42-began")
        wait_until(lambda: lb.run("pidof sleep || true").strip())
        session.stdin.write("\x03")
        session.stdin.flush()
        wait_until(lambda: not lb.run("pidof sleep || true").strip(), "Ctrl-C to stop it")
        session.stdin.write("touch /tmp/half-typed")
        session.stdin.close()
        assert session.wait(60) == 0
    lab.alice.ok("lease", "transfer", BED, "--to", "bob")
    shown = lab.bob.ok("console", LB, input="\necho $((7 * 8))-mine; touch /tmp/mine\n")
    wait_until(lambda: "mine" in lb.run("ls /tmp"))
    assert [word for word in ("Booting", "began", "half") if word in shown + lb.run("ls /tmp")] == []


def test_a_hung_device_is_cycled_through_redfish_whose_password_goes_nowhere_else(lab, lb, tmp_path):
    mains, secrets = Mains(lb), SecretStore(lab.agent.state)
    with (
        Ports() as ports,
        hook(lambda _, body: mains.turn(json.loads(body)["power_state"].lower())) as url,
        running_redfish(tmp_path, port := ports.any(), PASSWORD, url) as fingerprint,
    ):
        bmc = {"redfish": f"https://{LOOPBACK}:{port}", "user": "root", "secret": "bmc"}
        secrets.put("bmc", PASSWORD)
        publish(lab, lb, **bmc, certificate_sha256=fingerprint)
        assert revive(lab, lb) == "on"
        assert "off" in mains.switched
        assert lab.alice.ok("power", "on", LB) == "on\n"
        log = (tmp_path / "redfish.log").read_text
        assert log().count("POST /redfish") == 2

        requests = log().count("/redfish")
        for changed, why in [
            ({"certificate_sha256": "f" * 64}, fingerprint),
            ({}, "certificate_sha256"),
            ({"redfish": url}, "has moved"),
        ]:
            publish(lab, lb, **bmc | changed)
            assert why in lab.alice("power", "off", LB).stderr
        assert log().count("/redfish") == requests
        publish(lab, lb, **bmc, certificate_sha256=fingerprint)
        secrets.put("bmc", "wrong")
        status = lab.alice.json("power", "status", LB)
        assert (status["state"], "refused the manifest's user or secret" in status["detail"]) == ("unknown", True)
    assert PASSWORD not in lab.agent.output


@pytest.mark.parametrize(
    ("status", "error"), [(None, errors.CommandUnknown), (307, errors.CommandUnknown), (403, errors.DeviceUnavailable)]
)
async def test_a_lost_answer_or_a_redirect_is_unknown_and_is_not_followed_up(status, error):
    heard = []
    with hook(lambda path, _: heard.append(path) or status) as url:
        outlet = Pdudaemon(PdudaemonPower(url=url, pdu="a&port=1", outlet="3"))
        with pytest.raises(error):
            await outlet.turn(False, lambda: None)

        def lease_has_ended():
            raise errors.FencingStale("Released.")

        with pytest.raises(errors.FencingStale):
            await outlet.turn(True, lease_has_ended)
    assert heard == ["/power/control/off?hostname=a%26port%3D1&port=3"]


def test_a_program_keeps_the_next_holder_waiting_dies_with_the_agent_and_is_never_run_again(lab):
    (folder := lab.agent.state / "power-programs").mkdir(exist_ok=True)
    power = {"program": "relay", "outlet": "7", "off_time": "5m"}
    serve(lab, [{"name": BED, "devices": [{"name": "lb0", "type": "server", "power": power}]}], {})

    def calls():
        return (folder / "calls").read_text().splitlines()

    def program():
        return psutil.Process(wait_until(lambda: int((folder / "pid").read_text()), ignoring=(OSError, ValueError)))

    with (
        lab.admin.client() as admin,
        lab.alice.client(retry_for="2m") as alice,
        lab.bob.client() as bob,
        ThreadPoolExecutor() as threads,
    ):
        booking = alice.book(BED)
        with pytest.raises(errors.DeviceUnavailable, match="no program relay"):
            booking.power("lb0", "on")
        (folder / "relay").write_text(RELAY)
        (folder / "relay").chmod(0o755)
        assert [booking.power("LB0", each, request_id=each) for each in ("status", "on")] == ["unknown", "on"]
        with pytest.raises(errors.RequestIdReused):
            booking.power("lb0", "off", request_id="on")

        (folder / "stuck").touch()
        lost = threads.submit(booking.power, "lb0", "off")
        child = program()
        lab.agent.kill()
        wait_until(lambda: is_gone(child), "the program's child to end")
        (folder / "pid").unlink()
        lab.agent.start()
        assert isinstance(lost.exception(), errors.CommandUnknown)
        assert calls() == ["on 7", "off 7"]

        cycle = threads.submit(booking.power, "lb0", "cycle")
        program()
        with pytest.raises(errors.DeviceUnavailable, match="not over"):
            booking.power("lb0", "on")
        admin.leases.force_release(booking, "smoke")
        with pytest.raises(errors.Busy):
            bob.book(BED)
        (folder / "stuck").unlink()
        assert cycle.exception().metadata["cut_short"] == "true"
        assert "switched off, and not on again. The lease was forced out" in cycle.exception().message
        with pytest.raises(errors.LeaseLost):
            booking.power("lb0", "on")

        assert lab.bob.ok("exec", BED, "--wait", "1m", "--", sys.executable, "-c", UNDER_EXEC).endswith("off on\n")
        (folder / "broken").touch()
        with bob.hold(BED, wait="1m") as bed, pytest.raises(errors.CommandUnknown, match="code 1"):
            bed.power("lb0", "off")
        assert calls() == ["on 7", "off 7", "off 7", "on 7", "off 7"]
        record = [(e.user, e.detail[:30]) for e in admin.logins.events(LB) if e.kind == SESSION_EVENT_KIND_POWER]
        assert record[1:6] == [
            ("bob", "off"),
            ("bob", "on"),
            ("bob", "status"),
            ("alice", "cycle: The cycle was cut short"),
            ("alice", "cycle"),
        ]


def test_a_supply_is_switched_by_a_holder_who_has_only_the_beds_feature(lab, tmp_path):
    supply = Scpi("supply", {"OUTP": "maybe"})
    env = {"BEDKEEPER_RUN_BROKER": "true", "BEDKEEPER_BROKER_LOCKS": str(tmp_path)}
    with on_socket(supply, 0) as visa, running_agent(lab, "supplies", env=env), lab.alice.client() as alice:
        psu = device("psu", "supply", connection={"broker": "supplies", "visa": visa})
        board = {"name": "lb0", "type": "server", "power": {"supply": "psu", "off_time": "1s"}}
        serve(lab, [{"name": BED, "agent": "supplies", "devices": [board, psu]}], {})
        with alice.hold(BED) as bed:
            wait_until(lambda: "maybe" in alice.power(LB, "status").detail)
            assert bed.power("lb0", "cycle") == "on"
        assert [each for each in supply.received.splitlines() if b" " in each] == [b"OUTP OFF", b"OUTP ON"]
        with alice.hold(need={"server": 1}, wait="1m") as bed, pytest.raises(errors.Refused, match="lease on"):
            bed.power("lb0", "off")
        serve(lab, [{"name": BED, "devices": [device("lb0", "server")]}], {})
