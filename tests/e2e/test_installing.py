"""Bedkeeper installed as its users install it, into clean environments outside the checkout."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.support.lab import BIN, CLEAN_ENV

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.timeout(400)


def call(*command, cwd):
    return subprocess.run([*map(str, command)], cwd=cwd, env=CLEAN_ENV | _postgres(), capture_output=True, text=True)


def _postgres():
    # Where `make` installed PostgreSQL for this checkout alone, another environment needs to be told.
    return {"BEDKEEPER_POSTGRES_BIN": str((BIN / "initdb").resolve().parent)} if (BIN / "initdb").exists() else {}


def succeed(*command, cwd):
    done = call(*command, cwd=cwd)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install(folder, requirement):
    succeed(sys.executable, "-m", "venv", "--without-pip", "env", cwd=folder)
    pip = (sys.executable, "-m", "pip", "--python", folder / "env/bin/python")
    succeed(*pip, "install", "--no-compile", "--constraint", ROOT / "requirements-dev.txt", requirement, cwd=folder)
    return folder / "env/bin"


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


def test_a_wheel_or_a_git_url_gives_the_client_alone_and_with_its_extra_the_demo(repository, tmp_path):
    for source, folder in ((repository, "local"), (f"git+file://localhost{repository}", "git")):
        succeed(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, source, cwd=tmp_path)
    [wheel], [from_git] = (tmp_path.glob(f"{folder}/*.whl") for folder in ("local", "git"))
    assert files_in(from_git) == files_in(wheel)

    programs = install(tmp_path, wheel)
    succeed(programs / "python", "-c", "from bedkeeper import Client, aio", cwd=tmp_path)
    assert "Set BEDKEEPER_TOKEN" in call(programs / "bedkeeper", "whoami", cwd=tmp_path).stderr
    assert "[server]" in call(programs / "bedkeeperd", "demo", cwd=tmp_path).stderr
    assert "[gateway]" in call(programs / "bedkeeperd", "gateway", "check", "--config", "x", cwd=tmp_path).stderr
    install(tmp_path, f"{wheel}[server]")
    assert "Booked bed-a" in succeed(programs / "bedkeeperd", "demo", cwd=tmp_path)
