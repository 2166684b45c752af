"""A job sees its own folder and the system's programs, and nothing of the gateway's, the hub's or another job's."""

import json
import os
import socket
from pathlib import Path

import psutil
import pytest

from bedkeeper_common.ports import Ports
from bedkeeper_gateway.config import read_config
from bedkeeper_gateway.server.host_checks import runner_checks
from bedkeeper_gateway.tasks import landlock
from bedkeeper_gateway.tasks.visible_files import VisibleFiles, needed_to_run, not_world_readable
from bedkeeper_simulation.bed import SimulatedBed
from tests.support.gateway import TIDY, WAITING, processes_of, running_gateway, words
from tests.support.lab import is_gone
from tests.support.openssh import new_key
from tests.support.postgres import reachable_folder
from tests.support.tools import tool
from tests.support.waiting import wait_until

# It prints what it could do. The files are the test's own, and the signal is 0, which only asks.
CURIOUS = """
import json, os, socket, subprocess, tempfile

def works(action, *arguments):
    try:
        action(*arguments)
    except OSError:
        return False
    return True

def read(path):
    os.listdir(path) if os.path.isdir(path) else open(path, "rb").close()

def connect(path):
    with socket.socket(socket.AF_UNIX) as client:
        client.connect(path)

def test_it(bed):
    asked = json.loads(bed.parameters["asked"])
    could = [f"read {each}" for each in asked["read"] if works(read, each)]
    could += [f"write {each}" for each in asked["write"] if works(os.open, each, os.O_WRONLY)]
    could += [f"connect {each}" for each in asked.get("connect", []) if works(connect, each)]
    could += [f"signal {each}" for each in asked["signal"] if works(os.kill, each, 0)]
    could += ["link"] * works(os.link, asked["read"][0], "linked")
    could += ["use capabilities"] * ("CapEff:\\t0000000000000000" not in open("/proc/self/status").read())
    print("could", json.dumps(could))

def test_ordinary_work():
    tempfile.TemporaryFile().close()
    os.openpty()
    open("/etc/passwd").close()
    subprocess.run("echo said > /dev/stderr; echo > /dev/null; touch ~/a; mv ~/a .", shell=True, check=True)
"""


@pytest.fixture(scope="module")
def host():
    """What else is on the jump host. Jobs are shown all of it but the device's key and one hidden folder."""
    with reachable_folder() as folder:
        for name in ("shown/image", "shown/hub/admin.env", "drop/old", "elsewhere/admin.env"):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).touch()
        with socket.socket(socket.AF_UNIX) as server:
            server.bind(str(folder / "elsewhere/.s.PGSQL.1"))
            server.listen()
            yield folder


@pytest.fixture(scope="module", params=["bubblewrap", "landlock"])
def isolated(request, host):
    if request.param == "landlock" and landlock.abi() < landlock.OLDEST_ABI:
        pytest.skip("This kernel's Landlock is off or too old.")
    path = f"{Path(tool('bwrap')).parent}:/usr/bin:/bin" if request.param == "bubblewrap" else "/usr/bin:/bin"
    key = host / "shown/lab-key"
    more = f"""
        [isolation]
        method = "{request.param}"
        readable = ["{host}/shown"]
        writable = ["{host}/drop"]
        hidden = ["{host}/shown/hub"]
        [[devices]]
        name = "keyed"
        type = "server"
        ssh = {{host = "127.0.0.1", port = 1, username = "a", private_key = "{key}", host_key = "{new_key(key)}"}}
    """
    with running_gateway(more, env={"PATH": path}) as gateway:
        gateway.method = request.param
        gateway.closes_sockets = request.param == "bubblewrap" or landlock.abi() >= landlock.ABI_WITH_SOCKETS
        yield gateway


def could(gateway, **asked):
    context = {"schema": "bedkeeper-context@1", "bed": "bed-a", "parameters": {"asked": json.dumps(asked, default=str)}}
    results = gateway.caller().take_lease().run({"test_it.py": CURIOUS}, context=context)
    assert results["summary"] == "passed", results
    return json.loads(results["cases"][0]["log"].partition("could ")[2].splitlines()[0])


def test_a_job_reaches_what_it_is_shown_and_nothing_else(isolated, host):
    layout, pid = isolated.layout, isolated.process.pid
    earlier = layout.task(isolated.caller("bob").take_lease().run()["task_id"])
    isolated.caller("bob").take_lease().leased("lease_release")
    secrets = [isolated.bed.config, isolated.folder / "keys.toml", isolated.bed.run_key, host / "shown/lab-key"]
    secrets += [layout.journal, layout.audit_log, earlier.output, earlier.ending, earlier.report, earlier.context]
    secrets += [host / "shown/hub/admin.env", host / "elsewhere/admin.env"]
    through_proc = [f"/proc/{pid}/environ", f"/proc/{pid}/root{isolated.bed.config}", f"/proc/{pid}/fd/1"]
    assert all(map(os.path.exists, [*secrets, *through_proc]))
    asked = {
        "connect": [host / "elsewhere/.s.PGSQL.1"] if isolated.closes_sockets else [],
        "read": [*secrets, *through_proc, earlier.work, layout.tasks, host / "shown/image"],
        "write": [*secrets, host / "shown/image", landlock.__file__, host / "drop/old"],
        "signal": [pid],
    }
    assert could(isolated, **asked) == [f"read {host}/shown/image", f"write {host}/drop/old"]


def test_check_says_how_jobs_are_isolated(isolated):
    config = read_config(isolated.bed.config)
    assert f"isolation ok By {config.isolation.method}." in " ".join(isolated.command("check").stdout.split())


def test_a_job_can_neither_forge_its_ending_nor_free_the_bed(isolated):
    forging = """
import contextlib, fcntl, os
task = os.path.basename(os.environ["HOME"])
with contextlib.suppress(OSError):
    open(f"../../../private/tasks/{task}/ending.json", "w").write('{"state": "done", "rc": 0}')
for descriptor in range(32):
    with contextlib.suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_UN)
"""
    caller = isolated.caller().take_lease()
    receipt = caller.submit(WAITING | {"conftest.py": forging})
    files = isolated.waiting_task()
    assert (caller("case_status", task_id=receipt["task_id"])["state"], caller.submit().get("stage")) == (
        "running",
        "bed_busy",
    )
    assert not files.ending.exists()

    processes = processes_of(files)
    psutil.Process(int(files.start_marker.read_text())).kill()
    assert caller.results(receipt)["state"] == "lost"
    wait_until(lambda: all(map(is_gone, processes)) and not caller("lease_status")["bed_busy"])


def test_an_isolated_job_tidies_up_when_cancelled_and_is_lost_when_killed(isolated):
    caller = isolated.caller().take_lease()
    receipt = caller.submit({"test_it.py": TIDY}, args=["-s"])
    processes = processes_of(isolated.waiting_task())
    caller("case_cancel", task_id=receipt["task_id"])
    results = caller.results(receipt)
    assert (results["state"], words(results)) == ("cancelled", {"test_first": None, "test_hangs": None})
    assert "put back" in caller("case_status", task_id=receipt["task_id"])["log_tail"]
    assert all(map(is_gone, processes))

    killed = caller.run({"test_it.py": "import os\ndef test_a(): os.kill(os.getpid(), 9)"})
    assert (killed["state"], killed["rc"]) == ("lost", 137)


def test_by_default_a_job_cannot_read_the_gateways_files(gateway, caller):
    caller.leased("lease_release")
    paths = [gateway.bed.config, gateway.layout.journal]
    assert could(gateway, read=paths, write=paths, signal=[gateway.process.pid]) == []
    gateway.caller().take_lease().leased("lease_release")


@pytest.mark.whole_lab
def test_a_host_that_cannot_isolate_refuses_jobs_until_its_admin_opts_out(tmp_path):
    (bwrap := tmp_path / "bwrap").write_text("#!/bin/sh\necho 'bwrap: No permissions' >&2; exit 1")
    bwrap.chmod(0o755)
    env = {"PATH": f"{tmp_path}:/usr/bin:/bin"}
    with running_gateway('[isolation]\nmethod = "bubblewrap"', env=env) as gateway:
        caller, config = gateway.caller().take_lease(), gateway.bed.config
        refused = caller.submit()
        assert (refused["reached_device"], gateway.runner_starts()) == (False, 0)
        assert "cannot isolate jobs: bubblewrap does not work (bwrap: No permissions)" in refused["error"]
        checked = gateway.command("check")
        assert (checked.returncode, "every job is refused" in " ".join(checked.stdout.split())) == (1, True)

        config.write_text(config.read_text().replace('"bubblewrap"', '"none"'))
        gateway.kill()
        gateway.start()
        assert f"read {config}" in could(gateway, read=[config], write=[], signal=[])


def test_a_simulated_bed_opts_out_only_where_it_cannot_isolate(tmp_path, monkeypatch, capsys):
    def method():
        with Ports() as ports:
            SimulatedBed(tmp_path).write("a", ports)
        return read_config(SimulatedBed(tmp_path).config).isolation.method

    monkeypatch.setattr(landlock, "abi", lambda: landlock.OLDEST_ABI - 1)
    monkeypatch.setenv("PATH", str(Path(tool("bwrap")).parent))
    assert method() == "auto"
    config = read_config(SimulatedBed(tmp_path).config)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert (method(), "cannot isolate" in capsys.readouterr().err) == ("none", True)
    [isolation] = runner_checks(config)
    assert "bubblewrap is not installed, and Landlock is off" in isolation["detail"]
    monkeypatch.setattr(landlock, "abi", lambda: landlock.ABI_WITH_SOCKETS - 1)
    [isolation] = runner_checks(config)
    assert (isolation["ok"], "leaves the host's Unix sockets open" in isolation["detail"]) == (False, True)


def test_a_folder_with_a_secret_is_shown_entry_by_entry_and_no_link_leads_to_it(tmp_path):
    for name in (
        "etc/hosts",
        "etc/shadow",
        "etc/gw/gateway.toml",
        "etc/gw/gateway.toml~",
        "etc/gw/ca.crt",
        "etc/a/key",
    ):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    etc = tmp_path / "etc"
    for path in etc.rglob("*"):
        path.chmod(0o700 if path.name == "shadow" else 0o755)
    (etc / "link").symlink_to("gw")
    (tmp_path / "to-key").symlink_to("etc/a/key")
    view = VisibleFiles.of(
        readable=[etc, etc / "gw/ca.crt", etc / "gw/gateway.toml", tmp_path / "to-key", tmp_path / "missing"],
        writable=[],
        secrets=[etc / "link/gateway.toml", etc / "a/key"],
        private=[etc / "gw", *not_world_readable(etc)],
    )
    assert view == VisibleFiles([etc / "gw/ca.crt", etc / "hosts"], [], [etc / "link"])


def test_another_framework_is_shown_its_own_package_and_no_other():
    shown = needed_to_run(["/opt/suite/bin/run", "/srv/cases.py", "/home/{module}"], {"PATH": "/home/a/bin::."})
    assert {"/opt/suite", "/srv/cases.py", "/home/a/bin"} <= set(map(str, shown))
    assert not {"/opt", "/srv", "/home", "/home/a", "/home/{module}", "."} & set(map(str, shown))


def test_multiprocessing_works_where_the_job_has_shared_memory_of_its_own(isolated):
    """Landlock cannot give it that, and the host's is also PostgreSQL's."""
    bundle = {"test_it.py": "import multiprocessing\ndef test_it():\n    multiprocessing.Lock()"}
    results = isolated.caller().take_lease().run(bundle)
    assert results["summary"] == ("passed" if isolated.method == "bubblewrap" else "failed")
