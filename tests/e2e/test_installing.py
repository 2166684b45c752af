"""Bedkeeper installed as its users install it, into clean environments outside the checkout."""

import shutil
import subprocess
import sys
import zipfile
from importlib import metadata
from importlib.util import cache_from_source
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.support.lab import BIN, CLEAN_ENV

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
    lend_dependencies(folder, "bedkeeper", set(extras), set())
    requirement = f"{wheel}[{','.join(extras)}]" if extras else wheel
    succeed(BIN / "uv", "pip", "install", "--python", "env", "--no-index", "--no-cache", requirement, cwd=folder)
    return folder / "env/bin"


def lend_dependencies(folder, name, extras, seen):
    """Links what a distribution declares from this environment, which spares fetching and compiling it all again."""
    [site] = folder.glob("env/lib/*/site-packages")
    for needed in map(Requirement, metadata.requires(name) or ()):
        applies = not needed.marker or any(needed.marker.evaluate({"extra": extra}) for extra in {"", *extras})
        if not applies or (key := (needed.name, frozenset(needed.extras))) in seen:
            continue
        seen.add(key)
        lend_dependencies(folder, needed.name, needed.extras, seen)
        if not any(metadata.distributions(name=needed.name, path=[str(site)])):
            lent = metadata.distribution(needed.name)
            files = {Path(each) for each in lent.files if ".." not in each.parts}
            for file in files | {Path(cache_from_source(each)) for each in files if each.suffix == ".py"}:
                if (source := Path(lent.locate_file(file))).exists() and not (site / file).exists():
                    (site / file).parent.mkdir(parents=True, exist_ok=True)
                    (site / file).symlink_to(source)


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
    assert {"bedkeeper_web/static/board.js", "bedkeeper_web/templates/board.html"} <= files_in(wheel).keys()

    programs = install(tmp_path, wheel)
    succeed(programs / "python", "-c", "from bedkeeper import Client, aio", cwd=tmp_path)
    assert "Set BEDKEEPER_TOKEN" in call(programs / "bedkeeper", "whoami", cwd=tmp_path).stderr
    assert "[server]" in call(programs / "bedkeeperd", "demo", cwd=tmp_path).stderr
    assert "[gateway]" in call(programs / "bedkeeperd", "gateway", "check", "--config", "x", cwd=tmp_path).stderr
    install(tmp_path, wheel, "server", "instruments")
    tour = succeed(programs / "bedkeeperd", "demo", cwd=tmp_path)
    for words in (
        "Booked bed-a",
        "It ran: 2 pass.",
        "Reconciled",
        "started for that job: 1",
        "Simulated supply",
        "not held   chamber, dmm",
    ):
        assert words in tour
