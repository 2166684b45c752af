"""The Compose file's services as plain processes. Jaeger is a collector that keeps spans, and Grafana is not run."""

import json
import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlencode

import grpc
import yaml
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from bedkeeper.api.dispatch.v1.job_pb2 import JOB_STATE_STUCK
from bedkeeper_launcher.plan import HUB_SERVICES
from bedkeeper_launcher.postgres.account import choose_account
from bedkeeper_launcher.postgres.cluster import Cluster
from tests.support.booking import LAB
from tests.support.certificates import self_signed
from tests.support.containers import Container, Deployment
from tests.support.gateway import WAITING, opener_trusting, running_gateway, zipped
from tests.support.postgres import query, reachable_folder
from tests.support.tools import ROOT, output_of, tool
from tests.support.waiting import wait_until

HOST = "lab.example.org"


def prepared(folder):
    """A copy of the files, after `prepare`."""
    for name in ("compose", "observability"):
        shutil.copytree(ROOT / "deploy" / name, folder / name, ignore=shutil.ignore_patterns(".env", "secrets"))
    output_of(folder / "compose/prepare", HOST)
    return folder / "compose"


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans = []

    def Export(self, request, _):
        for batch in request.resource_spans:
            [service] = [each.value.string_value for each in batch.resource.attributes if each.key == "service.name"]
            self.spans += [(service, span) for scope in batch.scope_spans for span in scope.spans]
        return trace_service_pb2.ExportTraceServiceResponse()


class Compose(Deployment):
    def __init__(self, folder):
        super().__init__(folder)
        self.files = prepared(folder)
        self.ca = self.files / "secrets/ca.crt"
        self.config = json.loads(output_of(tool("docker-compose"), "config", "--format", "json", cwd=self.files))
        for name, service in self.config["services"].items():
            mounts = {each["target"]: self.config["secrets"][each["source"]]["file"] for each in service["secrets"]}
            mounts |= {each["target"]: self._mounted(each) for each in service.get("volumes", ())}
            if name == "tokens":
                mounts["/run/tokens"] = self._folder_of(mounts, "/run/tokens")
            self.containers[name] = Container(name, service["command"] or [], service.get("environment", {}), mounts)
            self.routes |= {(HOST, int(each["published"])): (name, each["target"]) for each in service.get("ports", ())}

    def up(self):
        self._start_postgres()
        self._start_collector()
        done = self.run(self.containers["tokens"])
        assert done.returncode == 0, done.stderr
        settings = {
            "OTEL_BSP_SCHEDULE_DELAY": "500",
            "no_grpc_proxy": "127.0.0.1",
            # So that both of a year's clock changes can be reserved, whatever the date.
            "BEDKEEPER_RESERVATION_HORIZON": "400d",
        }
        started = [process for name in (*HUB_SERVICES, "board") for process in self.start(name, **settings)]
        self.sign_in(self.run(self.containers["identity"], "admin-token").stdout, self.ca)
        for process in started:
            process.await_words()
        with self.admin.client() as admin:
            admin.documents.put("beds", LAB)

    def start_prometheus(self):
        """It scrapes and evaluates each second."""
        container = self.containers["prometheus"]
        container.program = tool("prometheus")
        for file in filter(Path.is_file, map(Path, container.mounts.values())):
            if file.suffix == ".yaml":
                file.write_text(re.sub(r"(_interval): 15s", r"\1: 1s", self.rewritten(file.read_text(), container)))
        self.start("prometheus")[0].await_words("ready to receive web requests")

    def ask_prometheus(self, path, **fields):
        url = f"https://{self.address('prometheus', 9090)}/api/v1/{path}?{urlencode(fields)}"
        with opener_trusting(self.ca).open(url) as response:
            return json.load(response)["data"]

    def _mounted(self, volume):
        if volume["type"] == "volume":
            (folder := self.folder / "volumes" / volume["source"]).mkdir(parents=True, exist_ok=True)
            return folder
        assert Path(volume["source"]).exists(), volume
        return Path(volume["source"])

    def _folder_of(self, mounts, parent):
        """A folder of the image, with volumes mounted inside it."""
        (folder := self.folder / "tokens").mkdir()
        for inside, here in mounts.items():
            if inside.startswith(parent):
                (folder / Path(inside).name).symlink_to(here)
        return folder

    def _start_postgres(self):
        """With the file's options. The image's own start script is stood in for by the private cluster's."""
        container = self.containers["postgres"]
        account = choose_account(self.folder / "postgres")
        container.mounts["/run/postgresql/postgres.key"] = container.mounts["/run/secrets/postgres.key"]
        for inside, file in container.mounts.items():
            if Path(file).is_file():
                container.mounts[inside] = copy = Path(shutil.copy(file, self.folder / Path(inside).name))
                os.chown(copy, account.pw_uid, account.pw_gid)
                copy.chmod(0o600)
        options = dict(self.rewritten(word, container)[2:].split("=") for word in container.arguments[1:])
        cluster, port = (
            Cluster(self.folder, self.folder / "postgres.log", options | {"fsync": "off"}),
            self.port("postgres", 5432),
        )
        self.callback(cluster.stop)
        cluster.start(port)
        self.database_url = self.rewritten(
            self.containers["tokens"].env["BEDKEEPER_DATABASE_URL"], self.containers["tokens"]
        )
        query(
            cluster.url(port).replace("disable", "require"),
            f"ALTER ROLE bedkeeper PASSWORD '{container.env['POSTGRES_PASSWORD']}'",
        )

    def _start_collector(self):
        container = self.containers["jaeger"]
        settings = yaml.safe_load(self.rewritten((self.files / "jaeger.yaml").read_text(), container))
        receiver = settings["receivers"]["otlp"]["protocols"]["grpc"]
        pair = [Path(receiver["tls"][name]).read_bytes() for name in ("key_file", "cert_file")]
        server, self.collector = grpc.server(self.enter_context(ThreadPoolExecutor(2))), Collector()
        trace_service_pb2_grpc.add_TraceServiceServicer_to_server(self.collector, server)
        server.add_secure_port(receiver["endpoint"], grpc.ssl_server_credentials([pair]))
        server.start()
        self.callback(lambda: server.stop(None).wait())


@contextmanager
def running_compose():
    """With the sample beds, and a gateway under TLS for bed-a."""
    with reachable_folder() as folder, Compose(folder) as lab:
        certificate, key = self_signed(folder / "gateway")
        lab.up()
        lab.gateway = lab.enter_context(running_gateway(tls=(certificate, key)))
        (lab.files / "secrets/gateways/bed-a-gateway").write_text(lab.gateway.key)
        lab.admin.ok("gateway", "connect", "bed-a", lab.gateway.url, "--ca", certificate, "--approve", "install-build")
        lab.alice, lab.bob = lab.user("alice"), lab.user("bob")
        lab.mia = lab.user("mia", features=["beds", "maintenance"])
        yield lab


def unknown_job(lab):
    """Alice's, whose booking was forced out in mid-run. It has frozen bed-a."""
    with lab.alice.client() as alice, lab.admin.client() as admin:
        job = alice.jobs.submit(zipped(WAITING), run=(booking := alice.book("bed-a")))
        lab.gateway.waiting_task()
        admin.leases.force_release(booking, "smoke")
        alice.jobs.wait(job)
        lab.gateway.let_go()
        wait_until(lambda: alice.jobs.get(job).state == JOB_STATE_STUCK, interval=0.1)
    return job
