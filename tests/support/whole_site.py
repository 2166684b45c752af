"""A hub, a gateway and a broker, each from any release, in front of simulated hardware that outlasts them all."""

import json
import socket
import subprocess
import tomllib
from contextlib import ExitStack, contextmanager

from bedkeeper_common.ports import Ports
from bedkeeper_simulation.instruments import Scpi, on_terminal
from tests.support.booking import bed, device, manifest_of
from tests.support.lab import Lab, ended, read_until
from tests.support.postgres import reachable_folder
from tests.support.releases import TODAY
from tests.support.tools import ROOT
from tests.support.waiting import wait_until

_PROGRAMS = ROOT / "tests/releases/programs.py"
_PACE = {"BEDKEEPER_JOB_READ_EVERY": "0.4s", "BEDKEEPER_JOB_CLAIM_FOR": "2s"}


class Site:
    """bed-a has the gateway. bed-b and bed-e each have a supply, bed-c is plain, and bed-d's gateway is missing."""

    def __init__(self, folder, stack):
        self.folder = folder
        self.config = folder / "jump-host" / "gateway.toml"
        self.supplies = {name: Scpi(name, {"OUTP": "OFF", "VOLT": "0"}) for name in ("bed-b", "bed-e")}
        self._stack = stack
        self._broker_port = stack.enter_context(Ports()).any()
        self._plugs = {name: stack.enter_context(ExitStack()) for name in self.supplies}
        for name, supply in self.supplies.items():
            self._plugs[name].enter_context(on_terminal(supply, folder / f"{name}-port"))
        self.broker_token = ""

    def manifest(self):
        def with_supply(name):
            connection = {"broker": "rack", "serial": str(self.folder / f"{name}-port")}
            return bed(name, device("psu", "power-supply", connection=connection, safe_state=["OUTP OFF"]))

        def plain(name, subnet, **fields):
            balancer = device("lb0", build="R1", ipv4=[f"{subnet}.10/24"])
            return bed(name, balancer, device("client0", "client", ipv4=[f"{subnet}.20/24"]), **fields)

        return manifest_of(
            plain("bed-c", "198.51.100"),
            plain("bed-d", "203.0.113", executor="missing"),
            *map(with_supply, self.supplies),
        )

    def unplug(self, name):
        self._plugs[name].close()

    def start_hub(self, release, **settings):
        self.hub = Lab(self.folder / "hub", (), release.env | _PACE | settings, release.bin / "bedkeeperd")
        self._stack.callback(lambda hub=self.hub: hub.launcher and hub.stop())
        self.hub.start()
        self._hub_release = release

    def start_devices(self, release):
        """Has this release write the gateway's configuration and its key, which the hub is then given."""
        piped = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        simulating = release.start("bedkeeperd", "gateway", "simulate", self.config.parent, **piped)
        read_until(self._stack.enter_context(ended(simulating)), "Its URL is")
        (self.hub.state / "secrets" / "bed-a-gateway").write_text((self.config.parent / "run-key").read_text())
        written = tomllib.loads(self.config.read_text())
        self._gateway_port = int(written["listen"].rpartition(":")[2])
        self.gateway_url = f"http://127.0.0.1:{self._gateway_port}/mcp"
        wait_until(lambda: _listens(written["devices"][0]["ssh"]["port"]), "the devices")

    def start_gateway(self, release):
        self.gateway = self._serve(release, self._gateway_port, "gateway", "serve", "--config", self.config)

    def start_broker(self, release, token=""):
        """Its token is from the hub's release, unless one is given. Since 0.2.0 a token is for one name."""
        named = ("--name", "rack") if self._hub_release is TODAY else ()
        self.broker_token = token or self._hub_release.ok(
            "bedkeeperd", "service-token", "broker", *named, "--state", self.hub.state
        )
        ports = json.loads((self.hub.state / "ports.json").read_text())
        settings = {
            f"{name.upper()}_ADDRESS": f"127.0.0.1:{ports[name]}"
            for name in ("identity", "inventory", "leases", "orchestrator")
        }
        settings |= {"LISTEN": f"127.0.0.1:{self._broker_port}", "SERVICE_TOKEN": self.broker_token.strip()}
        settings |= {"BROKER_NAME": "rack", "BROKER_STATE": self.folder / "broker", "BROKER_LOCKS": self.folder}
        env = {f"BEDKEEPER_{name}": str(value) for name, value in settings.items()}
        self.broker = self._serve(release, self._broker_port, "serve", "broker", env=env)

    def call(self, release, shell, function, *arguments):
        """Runs a function of tests/releases/programs.py with this release's client, and gives its result."""
        return json.loads(release.ok("python", "-P", _PROGRAMS, function, json.dumps(arguments), env=shell.env))

    def _serve(self, release, port, *arguments, env=()):
        log = self.folder / f"{port}.log"
        with log.open("a") as output:
            process = release.start("bedkeeperd", *arguments, env=env, stdout=output, stderr=output)
        self._stack.enter_context(ended(process))
        wait_until(lambda: process.poll() is not None or _listens(port), f"port {port}")
        assert process.poll() is None, log.read_text()
        return process


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def empty_site():
    with reachable_folder() as folder, ExitStack() as stack:
        yield Site(folder, stack)
