"""`bedkeeperd` with its private cluster."""

import os
import re
import socket
import stat
import tomllib
from urllib.request import Request

import pytest

from bedkeeper import Client, errors
from bedkeeper_launcher.log_rotation import ROTATE_AT_BYTES
from bedkeeper_launcher.plan import HUB_SERVICES, Plan
from tests.support.certificates import self_signed
from tests.support.gateway import opener_trusting
from tests.support.lab import Shell, command_of, is_gone, run, running_lab
from tests.support.postgres import reachable_folder
from tests.support.tools import ROOT
from tests.support.waiting import wait_until


@pytest.fixture
def lab(shared_private_lab):
    yield shared_private_lab
    shared_private_lab.release_everything()


def live_leases(shell):
    with shell.client() as client:
        return list(client.leases.live())


def test_secrets_are_in_private_files_and_on_no_command_line(lab):
    assert stat.S_IMODE((lab.state / "admin.env").stat().st_mode) == 0o600
    secrets = [lab.admin.env["BEDKEEPER_TOKEN"], (lab.state / "postgres-password").read_text()]
    seen = (
        str([command_of(process) for process in lab.processes()])
        + lab.output
        + lab.log("identity")
        + lab.log("postgres")
    )
    assert not [secret for secret in secrets if secret in seen]


def test_a_second_launcher_on_the_directory_is_refused_and_harms_nothing(lab):
    second = run("bedkeeperd", "up", "--state", lab.state, "--port", "0")
    assert (second.returncode, "Another bedkeeperd is using" in second.stderr) == (1, True)
    assert (lab.state / "admin.env").exists()
    assert lab.admin.json("whoami")["name"] == "admin"


def test_a_full_log_is_rotated_and_its_service_goes_on_writing(lab):
    log = lab.state / "logs" / "identity.log"
    with log.open("ab") as writer:
        writer.write(b"\n" * ROTATE_AT_BYTES)
    wait_until(log.with_name("identity.log.1").exists)
    lab.admin.ok("whoami")
    wait_until(lambda: b"WhoAmI" in log.read_bytes())
    assert log.read_bytes().startswith(b"{")


def test_every_process_is_restarted_after_kill_9_and_no_lease_is_lost(lab):
    lab.admin.ok("book", "bed-a", "--addresses", "2")
    before = live_leases(lab.admin)
    [postmaster] = [
        each for each in lab.processes() if each.name() == "postgres" and each.parent().name() != "postgres"
    ]
    postmaster.kill()
    for service in HUB_SERVICES:
        lab.kill(service)
    lab.await_recovery()
    assert live_leases(lab.admin) == before
    assert "PostgreSQL stopped, and is restarted" in lab.output


@pytest.mark.parametrize("how", ["kill", "terminate"])
def test_a_restart_of_everything_leaves_no_process_and_loses_no_lease(lab, how):
    lab.admin.ok("lease", "lock", how)
    before, processes, old_shell = live_leases(lab.admin), lab.processes(), lab.admin
    getattr(lab.launcher, how)()
    assert lab.launcher.wait() == (0 if how == "terminate" else -9)
    wait_until(lambda: all(map(is_gone, processes)), "every process to end")
    assert (lab.state / "admin.env").exists() == (how == "kill")
    recovered = run("bedkeeperd", "admin-token", "--state", lab.state, "--user", "dana").stdout
    lab.start()
    found = Shell(lab.admin.env | {"BEDKEEPER_TOKEN": recovered}).json("whoami")
    assert (found["name"], found["role"]) == ("dana", "admin"), "a token can be recovered while the lab is down"
    assert live_leases(Shell(lab.admin.env | {"BEDKEEPER_TOKEN": old_shell.env["BEDKEEPER_TOKEN"]})) == before
    assert lab.admin.json("lease", "audit") == {"differing_keys": [], "differing_lease_ids": []}


def test_an_admin_token_is_recovered_while_the_lab_is_up(lab):
    token = run("bedkeeperd", "admin-token", "--state", lab.state).stdout
    found = Shell(lab.admin.env | {"BEDKEEPER_TOKEN": token}).json("whoami")
    assert (found["name"], found["role"]) == ("admin", "admin")


def test_a_taken_port_is_named_and_nothing_is_created():
    with reachable_folder() as folder, socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        done = run("bedkeeperd", "up", "--state", folder / "state", "--port", port)
        assert (done.returncode, f"Port {port} on 127.0.0.1 is taken" in done.stderr) == (1, True)
        assert list(folder.iterdir()) == []


@pytest.mark.parametrize(
    ("arguments", "env", "words"),
    [
        (["--listen", "192.0.2.1"], {}, "in the clear"),
        (["--database-url", "nonsense://secret"], {}, "URL is malformed"),
        ([], {"BEDKEEPER_POSTGRES_BIN": os.devnull}, "apt-get install postgresql"),
        (
            [],
            {"BEDKEEPER_CONFIRM_WITHIN": "60"},
            "BEDKEEPER_CONFIRM_WITHIN: Value error, The duration '60' has no unit",
        ),
    ],
)
def test_what_stops_a_start_is_named_without_a_traceback(arguments, env, words):
    with reachable_folder() as folder:
        done = run("bedkeeperd", "up", "--state", folder / "state", "--port", "0", *arguments, env=env)
    assert (done.returncode, words in done.stderr) == (1, True), done.stderr
    assert "Traceback" not in done.stderr
    assert "secret" not in done.stderr


def test_the_demo_lab_under_tls_has_its_board_and_serves_only_those_who_trust_it(database_url, tmp_path):
    cert, key = self_signed(tmp_path / "lab")
    other, _ = self_signed(tmp_path / "other")
    with running_lab("--demo", "--board", "--database-url", database_url, "--tls-cert", cert, "--tls-key", key) as lab:
        assert lab.admin.json("book", "bed-a")["bed"] == "bed-a"
        address, token = lab.admin.env["BEDKEEPER_ADDRESS"], lab.admin.env["BEDKEEPER_TOKEN"]
        for ca in (other, ""):
            with Client(address, token, ca=ca, retry_for="0s") as client, pytest.raises(errors.Unavailable):
                client.beds()
        board, port = re.search(r"The lab board is at (https://127.0.0.1:(\d+)/)", lab.output).groups()
        assert lab.admin.env["BEDKEEPER_BOARD"] == board
        with opener_trusting(cert).open(Request(board, headers={"Cookie": f"bedkeeper-{port}={token}"})) as page:
            assert b"/bed?name=bed-a" in page.read()

        # A job cannot read the admin's token. This is tested here, as a second demo lab would be slow.
        secret = lab.state / "admin.env"
        assert secret.exists()
        (suite := tmp_path / "test_it.py").write_text(
            f"import pytest\ndef test_it():\n    with pytest.raises(OSError): open({str(secret)!r})"
        )
        lab.admin.ok("release", "bed-a")
        lab.admin.ok("job", "submit", suite, "bed-a")


@pytest.mark.parametrize("program", ["bedkeeper", "bedkeeperd"])
def test_each_command_tells_its_version(program):
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    done = run(program, "--version")
    assert (done.returncode, done.stdout) == (0, f"{program} {declared}\n")


def test_each_hub_service_gets_a_metrics_port_of_its_own(tmp_path):
    plan, ports = Plan(tmp_path, metrics_port=9400), dict.fromkeys((*HUB_SERVICES, "board"), 1)
    found = [plan.service_settings(name, ports)["BEDKEEPER_METRICS_LISTEN"] for name in ports]
    assert found == [*(f"127.0.0.1:{port}" for port in range(9400, 9406)), ""]
