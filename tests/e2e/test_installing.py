"""Bedkeeper installed as its users install it, into clean environments outside the checkout."""

import re
import shlex
import shutil
import subprocess
import sys
import zipfile
from importlib import metadata
from importlib.util import cache_from_source
from pathlib import Path

import pytest
import yaml
from packaging.requirements import Requirement

from bedkeeper_common.ports import Ports
from tests.support.gateway import Caller
from tests.support.lab import BIN, CLEAN_ENV, ended, read_until, running_lab
from tests.support.openssh import running_sshd
from tests.support.tools import PATH, tool

ROOT = Path(__file__).parents[2]
pytestmark = [pytest.mark.long, pytest.mark.timeout(400)]


def call(*command, cwd):
    return subprocess.run([*map(str, command)], cwd=cwd, env=CLEAN_ENV | _postgres(), capture_output=True, text=True)


def _postgres():
    # Where `make` installed PostgreSQL for this checkout alone, another environment needs to be told.
    return {"BEDKEEPER_POSTGRES_BIN": str((BIN / "initdb").resolve().parent)} if (BIN / "initdb").exists() else {}


def succeed(*command, cwd):
    done = call(*command, cwd=cwd)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install(folder, wheel, *extras):
    succeed(sys.executable, "-m", "venv", "--without-pip", "env", cwd=folder)
    [built] = metadata.distributions(path=[str(wheel)])
    lend_dependencies(folder, built, set(extras), set())
    requirement = f"{wheel}[{','.join(extras)}]" if extras else wheel
    succeed(BIN / "uv", "pip", "install", "--python", "env", "--no-index", "--no-cache", requirement, cwd=folder)
    return folder / "env/bin"


def lend_dependencies(folder, distribution, extras, seen):
    """Links what a distribution declares from this environment, which spares fetching and compiling it all again."""
    [site] = folder.glob("env/lib/*/site-packages")
    for needed in map(Requirement, distribution.requires or ()):
        applies = not needed.marker or any(needed.marker.evaluate({"extra": extra}) for extra in {"", *extras})
        if not applies or (key := (needed.name, frozenset(needed.extras))) in seen:
            continue
        seen.add(key)
        lent = metadata.distribution(needed.name)
        lend_dependencies(folder, lent, needed.extras, seen)
        if not any(metadata.distributions(name=needed.name, path=[str(site)])):
            files = {Path(each) for each in lent.files if ".." not in each.parts}
            for file in files | {Path(cache_from_source(each)) for each in files if each.suffix == ".py"}:
                if (source := Path(lent.locate_file(file))).exists() and not (site / file).exists():
                    (site / file).parent.mkdir(parents=True, exist_ok=True)
                    try:  # Not a symbolic link, which would lead out of what a job may read.
                        (site / file).hardlink_to(source)
                    except OSError:
                        shutil.copy2(source, site / file)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as one commit."""
    folder = tmp_path_factory.mktemp("repository")
    shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(".*", "__pycache__"), dirs_exist_ok=True)
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false")
    for step in (["init"], ["add", "."], [*identity, "commit", "--message", "Everything"]):
        succeed("git", *step, cwd=folder)
    return folder


def files_in(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {info.filename: info.CRC for info in archive.infolist()}


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    return wheel_of(repository, tmp_path_factory.mktemp("wheel"))


def wheel_of(source, folder):
    succeed(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, source, cwd=folder)
    [wheel] = folder.glob("*.whl")
    return wheel


def import_all(programs, *packages):
    """Every module, so that one which is imported only on a rare path is found too."""
    script = """
import importlib, pkgutil, sys
for name in sys.argv[1:]:
    for module in pkgutil.walk_packages(importlib.import_module(name).__path__, name + "."):
        if not module.name.endswith("__main__"):
            importlib.import_module(module.name)
"""
    succeed(programs / "python", "-c", script, *packages, cwd=programs)


def serving(*command):
    piped = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return ended(subprocess.Popen(command, env=CLEAN_ENV | {"PATH": PATH}, **piped))


def test_a_git_url_gives_the_same_files_as_a_clone(repository, wheel, tmp_path):
    assert files_in(wheel_of(f"git+file://localhost{repository}", tmp_path)) == files_in(wheel)
    assert {"bedkeeper_web/static/board.js", "bedkeeper_web/templates/base.html"} <= files_in(wheel).keys()


def test_with_no_extra_the_client_works_and_each_server_names_its_extra(wheel, tmp_path):
    programs = install(tmp_path, wheel)
    succeed(programs / "python", "-c", "from bedkeeper import Client, aio", cwd=tmp_path)
    import_all(programs, "bedkeeper.cli")
    where = "import bedkeeper_protos; print(*bedkeeper_protos.__path__)"
    protos = Path(succeed(programs / "python", "-c", where, cwd=tmp_path).strip())
    assert (protos / "bedkeeper/api/leases/v1/lease_service.proto").read_text().count("rpc Heartbeat") == 1
    assert "Set BEDKEEPER_TOKEN" in call(programs / "bedkeeper", "whoami", cwd=tmp_path).stderr
    for extra, command in {
        "server": ("demo",),
        "gateway": ("gateway", "check", "--config", "x"),
        "agent": ("agent", "run", "--state", "x"),
    }.items():
        assert f"[{extra}]" in call(programs / "bedkeeperd", *command, cwd=tmp_path).stderr


def test_the_gateway_extra_alone_runs_a_job_and_check_notices_a_missing_package(wheel, tmp_path):
    programs, config = install(tmp_path, wheel, "gateway"), tmp_path / "bed/gateway.toml"
    import_all(programs, "bedkeeper_gateway")
    gateway = (programs / "bedkeeperd", "gateway")
    with serving(*gateway, "simulate", config.parent) as devices:
        url = re.search(r"http://\S+/mcp", read_until(devices, "Its URL"))[0]
        with serving(*gateway, "serve", "--config", config) as server:
            read_until(server, "serving")
            assert Caller(url, (config.parent / "run-key").read_text()).take_lease().run()["summary"] == "passed"
        succeed(*gateway, "check", "--config", config, cwd=tmp_path)
        # A dependency of a dependency, and one of the extra's own.
        for package in ("dotenv", "pydantic_settings"):
            shutil.rmtree(next(tmp_path.glob(f"env/lib/*/site-packages/{package}")))
            checked = call(*gateway, "check", "--config", config, cwd=tmp_path)
            assert (checked.returncode, "'.[gateway]'" in checked.stdout + checked.stderr) == (1, True)


def test_the_agent_extra_alone_joins_a_lab_with_no_database_driver(wheel, shared_lab, tmp_path):
    programs = install(tmp_path, wheel, "agent")
    assert call(programs / "python", "-c", "import asyncpg", cwd=tmp_path).returncode == 1
    import_all(programs, "bedkeeper_agent")
    assert "[server]" in call(programs / "bedkeeperd", "demo", cwd=tmp_path).stderr
    code, state = shared_lab.admin.json("agent", "add", "installed")["join_code"], ("--state", tmp_path / "state")
    with serving(programs / "bedkeeperd", "agent", "run", "--join", code, "--port", "0", *state) as agent:
        read_until(agent, '"serving"')
        assert shared_lab.admin.json("agent", "remove", "installed")["state"] == "present"
        read_until(agent, "admin removed the agent")
    unit = succeed(programs / "bedkeeperd", "agent", "systemd-unit", *state, cwd=tmp_path)
    assert f"ExecStart={programs}/bedkeeperd agent run --state {tmp_path}/state\n" in unit


def test_the_server_extra_alone_runs_the_whole_demo(wheel, tmp_path):
    programs = install(tmp_path, wheel, "server")
    services = ("common", "definitions", "dispatch", "gateway_adapter", "identity", "inventory", "leases")
    others = ("orchestrator", "web", "broker", "launcher", "simulation")
    import_all(programs, *(f"bedkeeper_{each}" for each in (*services, *others)))
    tour = succeed(programs / "bedkeeperd", "demo", cwd=tmp_path)
    for words in (
        "Booked bed-a",
        "It ran: 2 pass.",
        "Reconciled",
        "started for that job: 1",
        "Simulated supply",
        "Build: Edge_10_6_2",
        "The same login is now refused.",
        "not held   chamber, dmm",
    ):
        assert words in tour


ON_THE_DEVICE = """
import json, os, subprocess

def ask(command):
    login = json.load(open(os.environ["BEDKEEPER_LOGINS"]))["lb0"]
    with open("known_hosts", "w") as file:
        print("lb0", login["host_key"], file=file)
    options = ["-F", "none", "-oBatchMode=yes", "-oHostKeyAlias=lb0", "-oUserKnownHostsFile=known_hosts"]
    target = ["-i", login["private_key"], "-p", str(login["port"]), "-l", login["username"], login["host"]]
    return subprocess.check_output(["ssh", *options, *target, command], text=True).strip()

def test_it_has_its_build(bed):
    print(open(json.load(open(os.environ["BEDKEEPER_LOGINS"]))["lb0"]["private_key"]).read())
    assert ask("touch was-tested; cat release") == "R1"

def test_it_is_healthy():
    assert ask("cat health") == "good"
"""


def install_as_the_manual_says(repository, folder, edit):
    """Runs the manual's own lines under `folder`, but for those that change the system. Gives the run key."""
    manual = (ROOT / "docs/run/gateways.md").read_text().partition("## On the jump host")[2]
    script = re.search(r"(?s)```sh\n(.*?)```", manual)[1]
    script = re.sub(r"(?m)^(apt|useradd|systemctl) .*| -[og] bedkeeper-gateway|runuser .*? -- ", "", script)
    script = re.sub(r"/(opt|etc|var)/", rf"{folder}/\1/", script)
    script = script.replace("# Then edit it", f"; cp {edit} $BEDKEEPER_GATEWAY_CONFIG")
    # Debian's Python may lack ensurepip, so the pip of this environment installs into the new one.
    python = shlex.quote(sys.executable)
    script = script.replace("python3 -m venv", f"{python} -m venv --without-pip")
    script = re.sub(r"(\S+)/bin/pip ", rf"{python} -m pip --python \1 ", script)
    (folder / "etc/systemd/system").mkdir(parents=True)
    pinned = {"PIP_CONSTRAINT": str(ROOT / "requirements-dev.txt"), "PIP_NO_COMPILE": "0", "PATH": PATH}
    done = subprocess.run(["sh", "-ec", script], cwd=repository, env=CLEAN_ENV | pinned, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return re.search(r"(?m)^[\w-]{43}$", done.stdout)[0]


@pytest.mark.timeout(900)
def test_a_gateway_installed_as_the_manual_says_gives_true_verdicts_on_openssh(repository, database_url, tmp_path):
    ssh = tool("ssh")
    with running_sshd() as device, Ports() as ports:
        (device.home / "release").write_text("R1\n")
        (device.home / "health").write_text("bad\n")
        port = ports.any()
        (tmp_path / "edited.toml").write_text(f"""
            bed = "real"
            state = "{tmp_path}/var/lib/bedkeeper-gateway"
            listen = "127.0.0.1:{port}"
            probes.allowed = ["cat release"]
            runner.share_keys = true
            runner.env.PATH = "{Path(ssh).parent}:/usr/bin"
            [[devices]]
            name = "lb0"
            type = "load-balancer"
            {device.login}
        """)
        run_key = install_as_the_manual_says(repository, tmp_path, tmp_path / "edited.toml")
        unit = (tmp_path / "etc/systemd/system/bedkeeper-gateway.service").read_text()
        start = re.sub(r"/(opt|etc)/", rf"{tmp_path}/\1/", re.search(r"ExecStart=(.*)", unit)[1])
        with serving(*start.split()) as server, running_lab("--database-url", database_url) as lab:
            read_until(server, "serving")
            (lab.state / "secrets/real-gateway").write_text(run_key)
            with lab.admin.client() as admin:
                connect(lab, admin, f"http://127.0.0.1:{port}/mcp")
            run_jobs(lab.user("carol", features=["beds", "jobs"]), device, tmp_path)


def connect(lab, admin, url):
    """The template's probes do not fit a real device, so the admin writes one and connects again."""
    assert lab.admin("gateway", "connect", "real", url).returncode != 0
    definition = yaml.safe_load(admin.documents.get("real-gateway").content)
    definition["probes"] = {"build": {"command": "cat release", "pattern": r"(\S+)", "expect": "${job.build}"}}
    definition["seats"] = [{"index": 0, "device": "lb0"}]
    admin.documents.put("real-gateway", yaml.safe_dump(definition).encode())
    lab.admin.ok("gateway", "connect", "real", url)


def run_jobs(carol, device, folder):
    (suite := folder / "test_device.py").write_text(ON_THE_DEVICE)

    def submit():
        done = carol("job", "submit", suite, "real", "--build", "R1")
        said = done.stdout + done.stderr
        return done.returncode, re.findall(r"(?m)^(\w+) +test_device.py::", done.stdout), said

    code, verdicts, said = submit()
    assert (code, verdicts) == (7, ["pass", "fail"]), said
    logs = carol.ok("job", "logs", re.search(r"[0-9a-f]{8}(-[0-9a-f]+){4}", said)[0])
    assert ("'bad' == 'good'" in logs, "PRIVATE KEY-----\n***\n" in logs) == (True, True), logs
    assert not any(line in logs for line in device.key.read_text().splitlines()[1:-2])

    (device.home / "health").write_text("good\n")
    code, verdicts, said = submit()
    assert (code, verdicts) == (0, ["pass", "pass"]), said

    (device.home / "release").write_text("R2\n")
    (device.home / "was-tested").unlink()
    code, verdicts, said = submit()
    assert (code, verdicts, "carries R2, not R1" in said) == (1, [], True), said
    assert not (device.home / "was-tested").exists()
