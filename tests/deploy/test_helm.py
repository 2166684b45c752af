"""The chart: checked against Kubernetes' schemas, and its pods run as plain processes, two of each."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import grpc
import pytest
import yaml
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from bedkeeper import errors
from bedkeeper.api.leases.v1.lease_pb2 import END_CAUSE_RELEASED
from bedkeeper_launcher.plan import HUB_SERVICES
from tests.support.booking import many_beds
from tests.support.compose import prepared
from tests.support.containers import Container, Deployment
from tests.support.gateway import opener_trusting
from tests.support.lab import BIN, Shell
from tests.support.tools import ROOT, output_of, tool
from tests.support.waiting import wait_until

CHART = ROOT / "deploy/helm/bedkeeper"
IMAGE = ("--set", "image.repository=registry.example/bedkeeper")
MESH = """
jobFiles: {storageClass: nfs}
tls: {insecure: true}
signInSecretName: company
ingress: {host: lab.example.org, className: nginx, tlsSecretName: public, annotations: {own: kept}}
env: {BEDKEEPER_HIDE_HOLDERS: true, BEDKEEPER_LEASE_TERMS: {"": {per_grant: 12h}}}
services:
  leases: {replicas: 3, serviceType: LoadBalancer, advertise: "leases.example.org:7400"}
  board: {enabled: false}
"""


def rendered(values=""):
    return output_of(tool("helm"), "template", "lab", CHART, "--namespace", "labs", *IMAGE, "-f", "-", input=values)


def by_kind(text, kind):
    found = (each for each in yaml.safe_load_all(text) if each and each["kind"] == kind)
    return {each["metadata"]["name"].removeprefix("lab-"): each["spec"] for each in found}


def test_the_chart_is_valid_and_takes_its_values(tmp_path):
    output_of(tool("helm"), "lint", "--strict", CHART, *IMAGE)
    (tmp_path / "all.yaml").write_text((usual := rendered()) + (meshed := rendered(MESH)))
    output_of(BIN / "kubernetes-validate", "--strict", tmp_path / "all.yaml")
    assert by_kind(usual, "PodDisruptionBudget").keys() == set(HUB_SERVICES)
    assert by_kind(meshed, "PersistentVolumeClaim")["job-files"]["accessModes"] == ["ReadWriteMany"]
    pod = by_kind(meshed, "Deployment")["dispatch"]["template"]["spec"]
    assert {"name": "job-files", "persistentVolumeClaim": {"claimName": "lab-job-files"}} in pod["volumes"]
    folder = next(each["value"] for each in pod["containers"][0]["env"] if each["name"] == "BEDKEEPER_JOB_FILES")
    assert {"name": "job-files", "mountPath": folder} in pod["containers"][0]["volumeMounts"]
    [pod] = (each["template"]["spec"] for each in by_kind(meshed, "Deployment").values() if "sign-in" in str(each))
    assert {"name": "sign-in", "secret": {"secretName": "company"}} in pod["volumes"]
    assert {"name": "BEDKEEPER_SIGN_IN_FILE", "value": "/run/sign-in/sign-in.yaml"} in pod["containers"][0]["env"]
    assert {"name": "sign-in", "mountPath": "/run/sign-in", "readOnly": True} in pod["containers"][0]["volumeMounts"]

    assert not by_kind(usual, "Ingress")
    [ingress] = (each for each in yaml.safe_load_all(meshed) if each and each["kind"] == "Ingress")
    [rule], annotations = ingress["spec"]["rules"], ingress["metadata"]["annotations"]
    assert rule["http"]["paths"][0]["backend"]["service"] == {"name": "lab-orchestrator", "port": {"name": "api"}}
    assert ingress["spec"]["tls"] == [{"hosts": [rule["host"]], "secretName": "public"}]
    assert (annotations["nginx.ingress.kubernetes.io/backend-protocol"], annotations["own"]) == ("GRPC", "kept")
    assert '"GRPCS"' in rendered("ingress: {host: lab.example.org, tlsSecretName: public}")

    deployments = by_kind(meshed, "Deployment")
    env = {
        each["name"]: each.get("value")
        for each in deployments["orchestrator"]["template"]["spec"]["containers"][0]["env"]
    }
    assert (env["BEDKEEPER_ADVERTISE_LEASES"], env["BEDKEEPER_HIDE_HOLDERS"]) == ("leases.example.org:7400", "true")
    assert (env["BEDKEEPER_LEASE_TERMS"], env["BEDKEEPER_INSECURE"]) == ('{"":{"per_grant":"12h"}}', "true")
    assert (deployments["leases"]["replicas"], "bedkeeper-tls" in meshed, "lab-board" in meshed) == (3, False, False)


class Cluster(Deployment):
    def __init__(self, folder, database_url):
        super().__init__(folder)
        self._database_url, self._made = database_url, prepared(folder) / "secrets"
        self.ca, self.pods, self._first_steps = self._made / "ca.crt", {}, {}
        text = rendered()
        for name, spec in by_kind(text, "Deployment").items():
            pod, labels = spec["template"]["spec"], spec["template"]["metadata"]["labels"]
            volumes = {each["name"]: self._volume(name, each) for each in pod["volumes"]}
            [self.pods[name]] = pod["containers"]
            self.containers[name] = self._container(name, self.pods[name], volumes, spec["replicas"])
            self._first_steps[name] = [self._container(name, each, volumes) for each in pod.get("initContainers", ())]
            for service, route in by_kind(text, "Service").items():
                if route["selector"].items() <= labels.items():
                    [port], named = route["ports"], {p["name"]: p["containerPort"] for p in self.pods[name]["ports"]}
                    self.routes[f"lab-{service}.labs.svc", port["port"]] = (name, named[port["targetPort"]])

    def start_replica(self, number):
        """Of every hub service, as in a new pod. It returns when their probes pass."""
        for name in HUB_SERVICES:
            for step in self._first_steps[name]:
                assert (done := self.run(step)).returncode == 0, done.stderr
        started = [self.process(self.containers[name], number).start() for name in HUB_SERVICES]
        for process in started:
            process.await_words()
            port = self.port(process.name, self.pods[process.name]["readinessProbe"]["grpc"]["port"], number)
            with grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as probe:
                assert HealthStub(probe).Check(HealthCheckRequest()).status == HealthCheckResponse.SERVING
        return started

    def _volume(self, pod, volume):
        (folder := self.folder / pod / volume["name"]).mkdir(parents=True)
        if volume.get("secret", {}).get("secretName") == "bedkeeper-tls":
            for name, made in {"tls.crt": "hub.crt", "tls.key": "hub.key", "ca.crt": "ca.crt"}.items():
                (folder / name).symlink_to(self._made / made)
        return folder

    def _container(self, name, spec, volumes, replicas=1):
        secrets = {("bedkeeper-database", "url"): self._database_url}
        env = {
            each["name"]: each.get("value") or secrets[tuple(each["valueFrom"]["secretKeyRef"].values())]
            for each in spec["env"]
        }
        mounts = {each["mountPath"]: volumes[each["name"]] for each in spec["volumeMounts"]}
        return Container(name, spec["args"], env, mounts, replicas)


class Load:
    """Each worker has one client, and calls every service in each turn."""

    def __init__(self, shell, threads):
        self.stop, self._turns, self.leases = threading.Event(), Counter(), []
        self._workers = [threads.submit(self._work, shell, number) for number in range(4)]

    def await_turns(self):
        before = self._turns.copy()

        def all_have_turned():
            for worker in self._workers:
                assert not worker.done(), worker.exception()
            return all(self._turns[number] >= before[number] + 2 for number in range(len(self._workers)))

        wait_until(all_have_turned, "the load to go on", timeout=120)

    def finish(self):
        self.stop.set()
        return [worker.result() for worker in self._workers]

    def _work(self, shell, number):
        with shell.client(retry_for="2m") as lab:
            while not self.stop.wait(0.3):
                booking = lab.book(build="R1", duration="1h", addresses=1)
                assert (
                    lab.extend(booking, "1h").expires_at.ToDatetime() - booking.lease.granted_at.ToDatetime()
                ).seconds == 7200
                lab.leases.check_fence(booking)
                assert (lab.users.me().user.name, list(lab.jobs.all())) == ("alice", [])
                assert lab.release(booking).ending.cause == END_CAUSE_RELEASED
                self.leases.append(booking.lease_id)
                self._turns[number] += 1


@pytest.mark.long
@pytest.mark.timeout(400)
def test_stopping_one_replica_killing_the_other_and_rotating_the_key_fail_no_call(database_url, tmp_path):
    with Cluster(tmp_path, database_url) as lab, ThreadPoolExecutor() as threads, ExitStack() as stack:

        def command(*arguments):
            return lab.run(lab.containers["identity"], *arguments)

        first = lab.start_replica(0)
        [board] = lab.start("board")
        lab.sign_in(command("admin-token").stdout, lab.ca)
        admin = stack.enter_context(lab.admin.client(retry_for="2m"))
        admin.documents.put("beds", many_beds(8))
        alice = lab.user("alice")
        client = stack.enter_context(alice.client(retry_for="2m"))
        held, booked = client.hold("bed-00006", ttl="45s"), client.book("bed-00007")
        waiting = threads.submit(client.book, "bed-00007", wait="10m")
        stack.callback(threads.shutdown, wait=False)
        load = Load(alice, threads)
        stack.callback(load.stop.set)
        board.await_words()
        with opener_trusting(lab.ca).open(f"https://{lab.address('board')}/healthz") as probe:
            assert probe.status == 200
        board.kill()

        # Every connection is to the first replica, which has tokens from the old key. The second gets new ones.
        assert command("signing-key", "rotate").returncode == 0
        second = lab.start_replica(1)
        load.await_turns()
        for process in first:
            process.popen.terminate()
        assert [process.popen.wait() for process in first] == [0] * len(first)
        load.await_turns()
        for process in first:
            process.start()
        for process in first:
            process.await_words()
        for process in second:
            process.kill()
        load.await_turns()
        load.finish()

        held.fence()
        assert client.leases.get(booked) == booked.lease
        client.release(booked)
        assert waiting.result().bed == "bed-00007"
        granted = {event.lease.lease_id for event in admin.leases.history() if event.lease.label < "bed-00006"}
        released = {each for each in granted if admin.leases.get(each).ending.cause == END_CAUSE_RELEASED}
        assert (released, len(list(admin.leases.live())), admin.leases.audit().ByteSize()) == (set(load.leases), 2, 0)
        held.release()

        old_key = command("signing-key", "list").stdout.splitlines()[2].split()[0]
        assert "would lock out admin, alice." in command("signing-key", "retire", old_key).stderr
        renewed = [Shell(alice.env | {"BEDKEEPER_TOKEN": admin.users.issue_token(n).token}) for n in ("admin", "alice")]
        assert command("signing-key", "retire", old_key).returncode == 0
        wait_until(lambda: alice("lease", "list").stderr.startswith(errors.Unauthenticated.reason), interval=0.5)
        assert [shell.json("book", "--build", "R1")["holder"] for shell in renewed] == ["admin", "alice"]
