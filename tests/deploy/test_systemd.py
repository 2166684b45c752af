"""The units that `bedkeeperd` prints."""

import subprocess

import pytest
from typer.testing import CliRunner

from bedkeeper_common.launch_error import LaunchError
from bedkeeper_launcher.cli import app
from tests.support.lab import BIN
from tests.support.tools import tool


def unit(*arguments, url=None):
    unset = dict.fromkeys(("BEDKEEPER_POSTGRES_BIN", "BEDKEEPER_JOB_FILES", "BEDKEEPER_SECRETS"))
    done = CliRunner().invoke(app, arguments, catch_exceptions=False, env=unset | {"BEDKEEPER_DATABASE_URL": url})
    assert done.exit_code == 0, done.output
    return done.stdout


def test_the_hubs_unit_has_the_options_of_up_with_whole_paths_and_no_password(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tls.pem").touch()
    options = f"--port 0 --tls-cert {tmp_path}/tls.pem --tls-key {tmp_path}/tls.pem --no-board --state {tmp_path}/lab"
    lines = unit("systemd-unit", *options.replace(f"{tmp_path}/", "").split(), "--user", "lab").splitlines()
    assert {f"ExecStart={BIN}/bedkeeperd up {options}", "User=lab", "KillMode=mixed"} <= set(lines)
    assert "EnvironmentFile=-/etc/bedkeeper/hub.env" in lines
    own = unit("systemd-unit", url="postgresql://lab:secret@127.0.0.1:1/lab")
    assert ("secret" in own, "EnvironmentFile=/etc/bedkeeper/hub.env" in own) == (False, True)
    for bad in ("--database-url=postgresql://", "--listen=0.0.0.0", "--user=lab\nUser=root", "--state=a\nUser=root"):
        with pytest.raises(LaunchError):
            unit("systemd-unit", bad)
    assert CliRunner().invoke(app, ["systemd-unit", "--prot", "1"]).exit_code == 2


@pytest.mark.parametrize("command", [["systemd-unit"], ["agent", "systemd-unit"]])
def test_systemd_accepts_the_unit_and_a_path_stays_one_word(command, tmp_path):
    (file := tmp_path / "bedkeeper.service").write_text(unit(*command, "--state", '/srv/100% "$HOME"\\'))
    assert r' --state "/srv/100%% \"$$HOME\"\\"' + "\n" in file.read_text()
    checked = subprocess.run([tool("systemd-analyze"), "verify", file], capture_output=True, text=True)
    assert (checked.returncode, file.name in checked.stderr) == (0, False), checked.stderr
