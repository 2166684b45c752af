"""The lab under test: two replicas of each hub service, a broker, gateways and PostgreSQL, each behind a relay.

Each commit waits for a standby. An agent and the board reach the hub through the same relays.
"""

import json
import shutil
import threading
import time
from contextlib import suppress
from itertools import count

import psutil
import yaml

from bedkeeper.errors import DeviceUnavailable
from bedkeeper_launcher import tokens
from bedkeeper_launcher.plan import HUB_SERVICES
from bedkeeper_launcher.postgres.cluster import Cluster
from bedkeeper_simulation.devices import commands_heard
from bedkeeper_simulation.instruments import Scpi, on_socket
from bedkeeper_simulation.proxy import proxy_to
from tests.chaos.history import Arrival
from tests.chaos.lab_host import LabHost
from tests.chaos.relay import relaying
from tests.support.booking import bed, device, manifest_of
from tests.support.containers import Container, Deployment
from tests.support.gateway import running_gateway
from tests.support.postgres import hasten_logins, query
from tests.support.provider import running_provider
from tests.support.receivers import SECRET, running_webhook
from tests.support.standby import await_replay, promote, start_standby
from tests.support.waiting import wait_until

_SUPPLIES = ("psu0", "psu1", "psu2")
METER = "shared/dmm"
# Beds that one team reserves and books, and of which it may have only so many at once.
SLOTS, TEAM, TEAM_LIMIT = ("slot0", "slot1", "slot2", "slot3"), "planners", 2
# The slots share it, and it has two free addresses. Nothing connects to it.
SUBNET = "198.51.100.0/29"
# Beds that a user who is about to lose their rights holds by heartbeat, and reserves.
PERCH, LATER = "perch", "later"
# A bed for which only two users wait, in a known order.
TURNSTILE = "turnstile"
# Beds for the board's users, and for those who sign in.
KIOSKS = ("kiosk0", "kiosk1")
# Those who have an account at the provider.
PEOPLE = ("dana", "erin")
TTL_S, TOKEN_LIFETIME_S = 4, 10
_RIG = {"lb0": ("load-balancer", "R1", [])}
# Short, so that faults of a few seconds outlast them.
_PACE = {
    "LEASE_TERMS": json.dumps({"": {"ttl": f"{TTL_S}s", "grace": "1s"}}),
    "CONFIRM_WITHIN": "8s",
    "JOB_READ_EVERY": "0.3s",
    "JOB_CLAIM_FOR": "2s",
    "JOB_PATIENCE": "6s",
}
_POSTGRES = {"max_connections": "200", "wal_keep_size": "256MB", "wal_retrieve_retry_interval": "100ms"}
_DEFINITION = {"deadline": "4s", "clock_skew_ms": 1000}


class Stack(Deployment):
    def __init__(self, folder, *, is_synchronous):
        super().__init__(folder)
        self.is_synchronous = is_synchronous
        # As the first manifest declares them. Later ones call a supply by its first name, a hyphen and more.
        self.supplies, self.benches = {}, []
        self._primary_folder, self._standbys = folder, count()
        self.relays, self.gateways, self.proxies = {}, {}, {}
        self.cluster = Cluster(folder, folder / "postgres.log", _POSTGRES)
        # Each bundle adds a line to it as it runs.
        self.ledger = folder / "ledger"
        self.isolation = f'[isolation]\nwritable = ["{self.ledger}"]'
        self._heard = []
        # By each fault that may keep a service from hearing of a change of rights: when it ended, or infinity.
        self.trust_held_up_until = {}
        self.is_over = threading.Event()

    def address(self, name, port=7400):
        return ",".join(f"127.0.0.1:{self.relays[name, n].port}" for n in range(self.containers[name].replicas))

    def launch(self, rigs):
        relay_to = self.enter_context(relaying())
        self.relays["postgres", 0] = relay_to(port := self.port("postgres", 5432))
        self.start_postgres()
        self.callback(self.cluster.stop)
        self.database_url = self.cluster.url(port)
        hasten_logins(self.database_url)
        self._add_standby()
        for name in (*HUB_SERVICES, "broker"):
            self.containers[name] = Container(name, ["serve", name], {}, replicas=1 if name == "broker" else 2)
            for n in range(self.containers[name].replicas):
                self.relays[name, n] = relay_to(self.port(name, 7400, n))
        (self.folder / "secrets").mkdir()
        self.relays["board", 0] = relay_to(self.port("board", 7400))
        self.board = f"http://127.0.0.1:{self.relays['board', 0].port}"
        self._start_provider()
        self.sign_in(tokens.for_admin(self.database_url))
        for name, container in self.containers.items():
            container.env = {f"BEDKEEPER_{each}": value for each, value in self._settings(name).items()}
            self.start(name)
        settings = {"BEDKEEPER_LISTEN": "0.0.0.0:7400", "BEDKEEPER_ADDRESS": self.address("orchestrator")}
        self.containers["board"] = Container("board", ["serve", "board"], settings)
        self.start("board")
        for rig in rigs:
            self.gateways[rig] = gateway = self.enter_context(running_gateway(self.isolation, name=rig, wanted=_RIG))
            self.proxies[rig] = self.enter_context(proxy_to(gateway.url))
            (self.folder / "secrets" / f"{rig}-gateway").write_text(gateway.key)
        for process in self.every_process():
            process.await_words()
        self.ledger.touch()
        self.ledger.chmod(0o666)
        self.webhook = self.enter_context(running_webhook())
        self._furnish()
        self.host = LabHost(self, relay_to)
        self.host.start()

    def every_process(self):
        return [process for replicas in self.processes.values() for process in replicas]

    def crash_postgres(self):
        server = self.cluster.server()
        server.suspend()
        for process in (server, *server.children()):
            with suppress(psutil.NoSuchProcess):
                process.kill()

    def start_postgres(self):
        self.cluster.start(self.relays["postgres", 0].target)

    def await_standby(self):
        """A commit that the primary's last crash cut off from the standby is visible since, and must reach it."""
        await_replay(self.database_url, self._standby.url(self._standby_port))

    def promote_standby(self):
        """In place of a primary that has crashed. It gets a standby of its own."""
        self.cluster.stop()
        shutil.rmtree(self._primary_folder / "postgres")
        self.cluster, self._primary_folder = self._standby, self._standby.log.parent
        self.database_url = self.cluster.url(self._standby_port)
        promote(self.database_url)
        self.relays["postgres", 0].target = self._standby_port
        self._add_standby()

    def hardware_of(self, key):
        name = key.rpartition("/")[2].partition("-")[0]
        return name if name in self.supplies else key

    def arrivals(self):
        ran = [line.split() for line in self.ledger.read_text().splitlines()]
        installed = [
            Arrival(command.split()[1], f"bed/{rig}/lb0")
            for rig, gateway in self.gateways.items()
            for command in commands_heard(gateway.bed.device("lb0"))
            if command.startswith("install")
        ]
        ran = [Arrival(tag, f"bed/{bed}/lb0", float(at)) for tag, bed, at in ran]
        return self._heard + installed + ran + self.host.arrivals()

    def _start_provider(self):
        self.provider = self.enter_context(running_provider())
        self.provider.control(redirect=f"{self.board}/signed-in")
        for name in PEOPLE:
            self.provider.set_account(name, name, "firmware")
        self._sign_in_file = self.provider.sign_in_file(self.folder, board_url=self.board)
        self._sign_in_file.write_text(f"{self._sign_in_file.read_text()}token_lifetime: {TOKEN_LIFETIME_S}s\n")

    def _add_standby(self):
        folder, self._standby_port = self.folder / f"standby{(n := next(self._standbys))}", self.port("standby", n)
        self._standby = start_standby(self._primary_folder, self.database_url, folder, self._standby_port, _POSTGRES)
        self.callback(self._standby.stop)
        query(self.database_url, "ALTER SYSTEM SET synchronous_standby_names = '*'")
        query(self.database_url, "SELECT pg_reload_conf()")
        is_waited_for = "SELECT true FROM pg_stat_replication WHERE sync_state = 'sync'"
        wait_until(lambda: query(self.database_url, is_waited_for), "the standby to stream")

    def _settings(self, name):
        settings = _PACE | {
            "SYNCHRONOUS_REPLICATION": str(self.is_synchronous),
            "LISTEN": "0.0.0.0:7400",
            "DATABASE_URL": self.cluster.url(self.relays["postgres", 0].port),
            "SECRETS": str(self.folder / "secrets"),
            "JOB_FILES": str(self.folder / "job-files"),
            "BROKER_NAME": "rack",
            "BROKER_STATE": str(self.folder / "broker"),
            "BROKER_LOCKS": str(self.folder),
            "ADVERTISE_BROKER": self.address("broker"),
        }
        settings |= {f"{each.upper().replace('-', '_')}_ADDRESS": self.address(each) for each in HUB_SERVICES}
        if name == "broker":
            return settings | {"SERVICE_TOKEN": tokens.for_broker(self.database_url, "rack")}
        if name == "identity":
            return settings | {"SIGN_IN_FILE": str(self._sign_in_file)}
        return settings | {"SERVICE_TOKEN": tokens.for_service(self.database_url, name)}

    def _instrument(self, name, kind, hardware, **fields):
        def hear(command):
            if command.startswith("TAG "):
                self._heard.append(Arrival(command.split()[1], hardware, time.time()))

        resource = self.enter_context(on_socket(Scpi(name, {}, hear=hear), 0))
        return device(name, kind, connection={"broker": "rack", "visa": resource}, **fields)

    def _furnish(self):
        self.supplies = {name: self._instrument(name, "psu", name, safe_state=["OUTP OFF"]) for name in _SUPPLIES}
        benches = {f"bench{n}": supply for n, supply in enumerate(self.supplies.values())}
        self.benches = list(benches)
        meter = self._instrument("dmm", "dmm", METER, access="time-shared")
        with self.admin.client(retry_for="1m") as admin:
            admin.destinations.put("hook", self.webhook.url, secret=SECRET)
            beds = [bed(*each, labels={"size": str(n)}) for n, each in enumerate(benches.items())]
            beds += [bed(name, device("jig0", "jig", ipv4=[f"198.51.100.{n}/29"])) for n, name in enumerate(SLOTS, 1)]
            beds += [bed(name, device("stool0", "stool")) for name in (PERCH, LATER, TURNSTILE, *KIOSKS)]
            admin.documents.put("beds", manifest_of(*beds, shared=[meter]))
            policy = {"schema": "lab-policy@1", "limits": [{"team": TEAM, "beds": TEAM_LIMIT}]}
            admin.documents.put("policy", json.dumps(policy).encode())
            for rig, proxy in self.proxies.items():
                admin.gateways.connect(rig, proxy.url, approve=["install-build"], observe=False)
                definition = yaml.safe_load(admin.documents.get(f"{rig}-gateway").content) | _DEFINITION
                admin.documents.put(f"{rig}-gateway", json.dumps(definition).encode())
            wait_until(lambda: admin.locate(METER).address, "the broker", ignoring=DeviceUnavailable)
