"""Jobs on the beds of an agent, whose devices are real OpenSSH."""

import asyncio
import json
import socket
import ssl
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import asyncpg
import asyncssh
import httpx2
import pytest

from bedkeeper import Login
from bedkeeper.api.dispatch.v1 import job_pb2 as api
from bedkeeper.api.identity.v1.agent_service_pb2 import IssueTicketRequest, IssueTicketResponse
from bedkeeper.contract.logins_file import FIELDS
from bedkeeper.errors import LeaseUnavailable
from bedkeeper.resources.gateways import harmless_bundle
from bedkeeper_agent.host_keys import HostKeyPins
from bedkeeper_common.ports import Ports
from bedkeeper_definitions.files import read_definition, template
from bedkeeper_dispatch.rules.outcomes import after_query
from bedkeeper_dispatch.rules.replies import Reply
from bedkeeper_gateway.devices.login import key_lines
from tests.support.agent import Agent, running_agent
from tests.support.lab import BIN, Shell
from tests.support.logins import run_on
from tests.support.openssh import running_sshd
from tests.support.packages import wheel
from tests.support.postgres import reachable_folder
from tests.support.real_bed import running_real_bed
from tests.support.waiting import wait_until

# The one suite: it knows nothing of how it is run.
SUITE = """
import asyncio, json, os, pathlib
import asyncssh, pytest

def run(login, command):
    async def session():
        pinned = ([asyncssh.import_public_key(login.host_key)], [], [])
        async with asyncssh.connect(
            login.host, login.port, username=login.username, password=login.password, known_hosts=pinned,
            client_keys=None, config=None, agent_path=None,
        ) as connection:
            return (await connection.run(command, check=True)).stdout
    return asyncio.run(session())

@pytest.mark.bed(build="2.6.12")
def test_the_build(bed):
    assert run(bed.login("lb0"), "cat build") == "version 2.6.12\\n"
    assert json.loads(pathlib.Path(os.environ["BEDKEEPER_LOGINS"]).read_text())["lb0"]["username"]
"""
PRYING = """
def test_prying(bed):
    given = pathlib.Path(os.environ["BEDKEEPER_LOGINS"]).read_text()
    print(given, run(bed.login("lb0"), "cat leaked"))
    run(bed.login("lb0"), f"echo '{given}' > given")
    assert list(json.loads(given)) == bed.parameters["devices"].split()
    for path in bed.parameters["private"].split():
        try:
            pathlib.Path(path).read_bytes()
        except OSError:
            continue
        raise AssertionError(path)
"""
# It ends when the test connects to it, and needs nothing of the agent meanwhile.
WAITING = """
import socket

def test_waiting(bed):
    with socket.create_connection(("127.0.0.1", int(bed.parameters["port"]))) as held:
        held.recv(1)
"""
PRIVATE = ("lab-key", "token", "tls.pem", "journal.sqlite", "audit.log", "output.log", "context.json")
PROBES = {"build": {"command": "cat build", "pattern": r"version (\S+)"}}
INSTALL = {"devices": ["lb0"], "commands": ["echo version $build > build"], "parameters": {"build": r"[\w.]+"}}
RUNNER = {"env": {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_PLUGINS": "bedkeeper.pytest_plugin"}}


def device(sshd, name="lb0", kind="load-balancer", *, secret="lab-key", **more):
    ssh = {"host": "127.0.0.1", "port": sshd.port, "user": "admin", "secret": secret}
    return {"name": name, "type": kind, "platform": "linux", "ssh": ssh, "probes": PROBES, **more}


def bed(name, *devices, agent="rack-6", **more):
    return {"name": name, "agent": agent, "devices": list(devices), "runner": RUNNER, **more}


def manifest(*beds):
    return json.dumps({"schema": "test-bed-manifest@1", "beds": beds})


def publish(lab, *beds):
    with lab.admin.client() as admin:
        admin.documents.put("beds", manifest(*beds).encode())


def suite(folder, text):
    folder.mkdir()
    (folder / "test_bed.py").write_text(text)
    return folder


def verdicts(job):
    return [api.Verdict.Name(case.verdict) for case in job.cases] or job.reason


@pytest.fixture(scope="module")
def devices():
    with ExitStack() as stack:
        servers = [stack.enter_context(running_sshd()) for _ in range(4)]
        for server, build in zip(servers, ("2.6.12", "9.1", "2.6.12", "2.6.12"), strict=True):
            (server.home.parent / "authorized").write_text((servers[0].home.parent / "authorized").read_text())
            (server.home / "build").write_text(f"version {build}\n")
            (server.home / "build").chmod(0o666)
        yield servers


@pytest.fixture(scope="module")
def first_bed(devices):
    return bed("first", device(devices[0]), device(devices[1], "rtr0", "router"), changes={"install-build": INSTALL})


@pytest.fixture(scope="module")
def agent(shared_agent_lab, devices, first_bed):
    """The first five of the six commands."""
    admin = shared_agent_lab.admin
    with reachable_folder() as folder:
        (folder / "lab.yaml").write_text(manifest(first_bed, bed("second", device(devices[2]))))
        admin.ok("doc", "put", "beds", folder / "lab.yaml")
        agent = Agent(shared_agent_lab, "rack-6", folder / "agent")
        agent.join()
        try:
            assert agent.command("secret", "lab-key", input=devices[0].key.read_text()).returncode == 0
            agent.never_connected = admin("job", "submit", suite(folder / "early", SUITE), "first")
            agent.first_connect = admin.ok("bed", "connect", "first")
            yield agent
        finally:
            agent.stop()


@pytest.fixture
def client(lab, agent):
    with lab.admin.client() as admin:
        yield admin


def test_six_commands_give_a_verdict_and_one_suite_runs_everywhere(lab, agent, devices, first_bed, tmp_path):
    publish(lab, first_bed, bed("second", device(devices[2])))
    assert "`bedkeeper bed connect first`" in agent.never_connected.stdout + agent.never_connected.stderr
    assert agent.first_connect.count("SHA256:") == 2
    assert "first/rtr0: build 9.1\nfirst is connected." in agent.first_connect

    # The router carries another version, which is not the bed's build.
    tests = suite(tmp_path / "tests", SUITE)
    job = lab.admin.json("job", "submit", tests, "--build", "2.6.12")
    assert (job["bed"], [case["verdict"] for case in job["cases"]]) == ("first", ["pass"])

    alice = Shell(lab.alice.env | RUNNER["env"] | {"XDG_STATE_HOME": str(tmp_path / "state")})
    pytest_command = (BIN / "pytest", "-q", "-p", "no:cacheprovider", "--rootdir", tests, tests)
    assert "1 passed" in alice.ok("exec", "first", "--", *pytest_command, cwd=tests)
    with alice.running(*pytest_command[1:], program="pytest", cwd=tests) as fixture_run:
        assert "1 passed" in (said := fixture_run.stdout.read()), said

    started = agent.popen.pid
    publish(lab, first_bed, bed("second", device(devices[2])), bed("Third 台", device(devices[3])))
    refused = lab.admin("job", "submit", tests, "second")
    assert "`bedkeeper bed connect second`" in refused.stdout + refused.stderr
    done = lab.admin("bed", "connect", "--all", "--json")
    connected = json.loads(done.stdout)["beds"]
    assert (done.returncode, "second: logging in to its devices" in done.stderr) == (0, True)
    assert "ran before certification" in lab.admin.ok("job", "list", "first", "--limit", "500")
    assert [(each["bed"], each["host_keys"][0]["is_new"]) for each in connected] == [
        ("first", False),
        ("second", True),
        ("Third 台", True),
    ]
    assert connected[2]["host_keys"][0]["key"] == devices[3].host_key
    assert lab.admin.json("job", "submit", tests, "Third 台")["succeeded"]
    assert (agent.popen.pid, agent.popen.poll()) == (started, None)


def test_a_bed_that_is_renamed_under_maintenance_is_used_and_released_by_its_new_name(lab, agent, first_bed, tmp_path):
    publish(lab, first_bed)
    admin = Shell(lab.admin.env | {"XDG_STATE_HOME": str(tmp_path / "state")})
    admin.ok("book", "first", "--maintenance")
    publish(lab, first_bed | {"name": "Renamed"})
    assert admin.ok("ssh", "renamed/lb0", "--", "cat", "build") == "version 2.6.12\n"
    job = admin.json("job", "submit", suite(tmp_path / "tests", SUITE), "--run", "renamed")
    assert (job["bed"], job["succeeded"]) == ("Renamed", True)
    assert "The lease on Renamed has ended" in admin.ok("release", "renamed")


def test_a_job_gets_logins_that_end_with_it_and_nothing_holds_a_secret(
    lab, agent, client, devices, first_bed, tmp_path
):
    publish(lab, first_bed)
    key = devices[0].key.read_text()
    (devices[0].home / "leaked").write_text(key)
    private = [path for path in agent.state.rglob("*") if path.is_file() and path.suffix != ".lock"]
    assert {"lab-key", "token", "journal.sqlite", "output.log"} <= {path.name for path in private}
    booking = client.book("first", need=["load-balancer"])
    parameters = {"devices": "lb0", "private": " ".join(map(str, [lab.state / "admin.env", *sample_of(private)]))}

    job = client.jobs.wait(
        client.jobs.submit(suite(tmp_path / "t", SUITE + PRYING), run=booking, parameters=parameters, arguments=["-rP"])
    )

    assert verdicts(job) == ["VERDICT_PASS"] * 2, client.jobs.logs(job)
    assert {each.device for each in job.readings} == {"lb0"}
    login = json.loads((devices[0].home / "given").read_text())["lb0"]
    assert login["port"] == agent.record.endpoint.ssh_port
    with pytest.raises(asyncssh.PermissionDenied):
        run_on(Login(**{name: login[name] for name in FIELDS}), "true")
    output = b"".join(client.jobs.output(job)).decode()
    assert "OPENSSH PRIVATE KEY" in output
    assert "report.xml" in [each.path for each in client.jobs.download(job, tmp_path / "files")]
    logs = str(client.jobs.logs(job)) + output
    assert "OPENSSH PRIVATE KEY" in logs
    assert login["password"] not in logs
    kept = [logs, agent.output, tables_of(lab.database_url), *map(Path.read_text, (lab.state / "logs").iterdir())]
    given = [path.read_text(errors="replace") for path in agent.state.glob("gateways/*/work/**/*") if path.is_file()]
    for line in key_lines(key):
        assert not any(line in text or line.encode().hex() in text for text in kept)
    assert not any(login["password"] in text for text in given if "test_prying" not in text)

    ticket = client._connection.call(IssueTicketRequest(agent="rack-6"), IssueTicketResponse).ticket
    endpoint = agent.record.endpoint
    pinned = ssl.create_default_context(cadata=endpoint.certificate)
    pinned.check_hostname = False
    with httpx2.Client(base_url=f"https://127.0.0.1:{endpoint.https_port}", verify=pinned, trust_env=False) as http:
        for bearer, status in ((ticket, 403), (lab.admin.env["BEDKEEPER_TOKEN"], 401), ("none", 401)):
            assert http.post("/beds/first/mcp", headers={"Authorization": f"Bearer {bearer}"}).status_code == status


def test_the_manifest_chooses_robot_framework_for_a_bed(lab, client, first_bed, tmp_path):
    command = ["{python}", "-m", "robot", "--outputdir", "{out}", "--xunit", "{report}", "{args}", "."]
    publish(lab, first_bed | {"runner": {"command": command}})
    (tmp_path / "bed.robot").write_text("*** Test Cases ***\nUp\n    No Operation\nLeft Out\n    Fail\n")
    job = client.jobs.wait(client.jobs.submit(tmp_path, "first", arguments=["--test", "Up"]))
    assert ([case.case_id for case in job.cases], job.succeeded) == (["Bundle.Bed::Up"], True), job.log_tail
    # It is the first job of `bed connect`.
    assert client.jobs.wait(client.jobs.submit(harmless_bundle(), "first")).succeeded


def sample_of(paths):
    return {path.name: path for path in paths if path.name in PRIVATE}.values()


def tables_of(database_url):
    async def read():
        connection = await asyncpg.connect(database_url)
        try:
            names = await connection.fetch("SELECT relid::regclass::text FROM pg_stat_user_tables")
            return "".join(
                [row[0] for (name,) in names for row in await connection.fetch(f"SELECT t::text FROM {name} t")]
            )
        finally:
            await connection.close()

    return asyncio.run(read())


def test_changes_follow_the_manifest_and_keep_to_the_lease(lab, client, devices, first_bed):
    publish(lab, first_bed | {"changes": {}})
    assert "is not approved" in client.jobs.wait(client.jobs.upgrade("first", build="2.8.1")).reason

    both = INSTALL | {"devices": ["lb0", "rtr0"]}
    publish(lab, first_bed | {"changes": {"install-build": INSTALL, "install-both": both}})
    booking = client.book("first", need=["load-balancer"])
    refused = client.jobs.wait(client.jobs.upgrade(None, run=booking, change="install-both", build="2.8.1"))
    assert "does not cover rtr0" in refused.reason
    client.release(booking)
    try:
        job = client.jobs.wait(client.jobs.upgrade("first", build="2.8.1"))
        assert job.succeeded, job.reason
        found = {each.name: each for each in client.facts("first").facts.devices}
        assert [(each.upgraded_to, each.build_doubt) for each in found.values()] == [("2.8.1", ""), ("", "")]
    finally:
        assert client.jobs.wait(client.jobs.upgrade("first", build="2.6.12")).succeeded


@pytest.mark.parametrize("fate", ["moved to another agent", "dropped"])
def test_a_running_job_outlives_a_restart_and_its_beds_place_in_the_manifest(
    lab, agent, client, first_bed, tmp_path, fate
):
    other = {"name": "other", "devices": [{"name": "lb0", "type": "load-balancer"}]}
    publish(lab, other, first_bed)
    with socket.create_server(("127.0.0.1", 0)) as gate:
        gate.settimeout(60)
        parameters = {"port": str(gate.getsockname()[1])}
        job = client.jobs.submit(suite(tmp_path / "t", WAITING + SUITE), "first", parameters=parameters)
        with gate.accept()[0]:
            renamed = [each | {"name": f"new-{each['name']}"} for each in first_bed["devices"]]
            with pytest.raises(LeaseUnavailable, match="lb0 is pinned by"):
                publish(lab, other, first_bed | {"devices": renamed, "changes": {}})
            publish(lab, other, *([] if fate == "dropped" else [first_bed | {"agent": "rack-1"}]))
            agent.kill()
            agent.start()
    job = client.jobs.wait(job)
    assert verdicts(job) == ["VERDICT_PASS", "VERDICT_NO_VERDICT"]
    assert "changed or removed the login of lb0, rtr0 during the job" in job.reason
    wait_until(lambda: not list(agent.state.glob("gateways/*/private/open-logins/*")), "its logins to end")


FAILING = "def test_failing(): assert False"
WITH_A_NEW_LOGIN = {
    "another bed's": ({}, ["VERDICT_PASS", "VERDICT_FAIL"], "It ran: 1 pass, 1 fail."),
    "another secret": ({"secret": "lost"}, ["VERDICT_PASS", "VERDICT_NO_VERDICT"], "the login of lb0 during the job."),
    "another address": ({"host": "127.0.0.2"}, ["VERDICT_NO_VERDICT"] * 2, "gave lb0 another address during the job."),
}


@pytest.mark.parametrize(("change", "expected", "words"), WITH_A_NEW_LOGIN.values(), ids=WITH_A_NEW_LOGIN)
def test_a_login_that_changes_under_a_job_costs_the_verdicts_that_it_may_have_changed_even_if_it_is_undone(
    lab, client, devices, first_bed, tmp_path, change, expected, words
):
    lb0, router = first_bed["devices"]
    publish(lab, first_bed, bed("second", device(devices[2])))
    with socket.create_server(("127.0.0.1", 0)) as gate:
        gate.settimeout(60)
        parameters = {"port": str(gate.getsockname()[1])}
        job = client.jobs.submit(suite(tmp_path / "t", WAITING + FAILING), "first", parameters=parameters)
        with gate.accept()[0]:
            publish(lab, first_bed | {"devices": [lb0 | {"ssh": lb0["ssh"] | change}, router]})
            publish(lab, first_bed)
    job = client.jobs.wait(job)
    assert (verdicts(job), job.reason.endswith(words), job.succeeded) == (expected, True, False), job.reason


def test_connect_lists_every_problem_in_one_run_and_leaves_a_held_bed_alone(lab, agent, client, devices, first_bed):
    assert agent.command("secret", "wrong", input="not the password").returncode == 0
    with Ports() as ports, running_sshd("KexAlgorithms diffie-hellman-group1-sha1") as old:
        nowhere = SimpleNamespace(port=ports.any())
        troubled = bed(
            "troubled",
            device(devices[0], probes={"build": {"command": "echo nothing", "pattern": "version (.+)"}}),
            device(devices[1], "no-secret", secret="lost"),
            device(devices[2], "refusing", secret="wrong"),
            device(nowhere, "off"),
            device(old, "old"),
            device(devices[3], "fine"),
        )
        publish(
            lab, troubled, {"name": "orphan", "agent": "rack-9", "devices": [device(SimpleNamespace(port=ports.any()))]}
        )
        done = lab.admin("bed", "connect", "--all", "--json")
    orphan, found = json.loads(done.stdout)["beds"]
    problems = {each["device"]: each["message"] for each in found["problems"]}
    assert (done.returncode, problems.keys()) == (1, {"lb0", "no-secret", "refusing", "off", "old"})
    assert "`probes` in the manifest" in problems["lb0"]
    assert "bedkeeperd agent secret lost" in problems["no-secret"]
    assert "old_algorithms" in problems["old"]
    assert [each["device"] for each in found["readings"]] == ["fine"]
    assert "bedkeeper agent add rack-9" in orphan["problems"][0]["message"]

    publish(lab, first_bed)
    pins = HostKeyPins(agent.state)
    pins.put(pins.get("127.0.0.1", devices[0].port).model_copy(update={"key": devices[1].host_key}))
    assert "--accept-host-key lb0" in client.connect_bed("first").problems[0].message
    assert "pinned now" in lab.admin.ok("bed", "connect", "first", "--accept-host-key", "LB0")

    lab.alice.ok("book", "first")
    held = client.connect_bed("first")
    assert (len(held.host_keys), list(held.readings), held.connected) == (2, [], False)
    assert "alice" in held.problems[0].message
    assert lab.alice("bed", "connect", "first").returncode == 1


def test_a_job_whose_packages_are_missing_ran_nothing_and_can_be_retried(lab, agent, client, first_bed, tmp_path):
    publish(lab, first_bed)
    tests = suite(tmp_path / "t", "def test_it():\n    import leaf\n")
    (tests / "requirements.txt").write_text("leaf\n")
    (wheels := agent.state / "wheels").mkdir()
    try:
        (agent.state / "agent.toml").write_text('packages.wheels = ["wheels"]')
        job = client.jobs.wait(client.jobs.submit(tests, "first"))
        assert (job.outcome, job.frozen, len(job.cases)) == (api.OUTCOME_TARGET_REJECTED, False, 0), job.reason
        assert "could not be installed, so no test ran" in job.reason
        assert "leaf was not found" in job.reason
        name, content = wheel("leaf")
        (wheels / name).write_bytes(content)
        assert client.jobs.files(job) == []
        assert verdicts(client.jobs.wait(client.jobs.retry(job))) == ["VERDICT_PASS"]
        assert "report.xml" in [each.path for each in client.jobs.files(job)]
    finally:
        (agent.state / "agent.toml").unlink()


def test_only_the_lab_hosts_admin_can_turn_isolation_off(lab, agent, client, first_bed, tmp_path):
    publish(lab, first_bed)
    reading = suite(tmp_path / "t", f"def test_reading():\n    open({str(agent.state / 'agent.toml')!r}).close()\n")
    try:
        (agent.state / "agent.toml").write_text('isolation.method = "off"')
        refused = client.jobs.wait(client.jobs.submit(reading, "first"))
        assert (refused.outcome, "agent.toml" in refused.reason) == (api.OUTCOME_NOT_SENT, True), refused.reason
        (agent.state / "agent.toml").write_text('isolation.method = "none"')
        assert verdicts(client.jobs.wait(client.jobs.submit(reading, "first"))) == ["VERDICT_PASS"]
    finally:
        (agent.state / "agent.toml").unlink()


def test_real_haproxy_and_frr_are_connected_with_the_platforms_probes(lab, agent, client, tmp_path):
    with running_real_bed("lb0", "rtr0") as real:
        assert agent.command("secret", "real-key", input=real.key.read_text()).returncode == 0
        haproxy = {"build": {"command": "/usr/sbin/haproxy -v", "pattern": r"HAProxy version (\S+)"}}
        publish(lab, bed("real", real["lb0"].entry("real-key", probes=haproxy), real["rtr0"].entry("real-key")))
        found = client.connect_bed("real")
        assert found.connected, found.problems
        read = {(each.device, each.probe): list(each.values) for each in found.readings}
        assert (read["lb0", "addresses"], read["rtr0", "addresses"]) == ([real["lb0"].address], [real["rtr0"].address])
        assert client.jobs.wait(client.jobs.precheck(build=read["lb0", "build"][0])).succeeded


def test_a_new_host_under_the_name_has_its_own_pins_and_a_journal_that_proves_nothing_of_the_old(
    lab, agent, client, devices, first_bed, tmp_path
):
    publish(lab, first_bed)
    tests = suite(tmp_path / "t", "def test_nothing(): pass")
    [old] = client.jobs.wait(client.jobs.submit(tests, "first")).attempts
    agent.stop()
    try:
        with running_agent(lab, "rack-6") as new:
            assert "`bedkeeper bed connect first`" in client.jobs.wait(client.jobs.submit(tests, "first")).reason
            new.command("secret", "lab-key", input=devices[0].key.read_text())
            assert client.connect_bed("first").connected
            job = client.jobs.wait(client.jobs.submit(tests, "first"))
    finally:
        agent.join()
    assert verdicts(job) == ["VERDICT_PASS"]

    not_found = {"found": False, "gateway_time": 4e9, "gc_before": 0, "subject": old.subject}
    definition, certified = read_definition(template("bedkeeper")), api.Premise.values()
    outcomes = [
        after_query(Reply(not_found | {"journal_id": each.journal_id}, is_ok=True), old, definition, certified).outcome
        for each in (old, *job.attempts)
    ]
    assert outcomes == [api.OUTCOME_PROVEN_NOT_EXECUTED, api.OUTCOME_UNKNOWN]
