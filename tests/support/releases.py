"""Earlier releases, taken from the repository's history and installed beside today's code."""

import json
import os
import site
import subprocess
import tomllib
import venv
from dataclasses import dataclass
from pathlib import Path

import pytest

from bedkeeper_launcher.postgres.programs import SETTING, find_programs
from tests.support.lab import BIN, CLEAN_ENV, run
from tests.support.tools import ROOT, output_of, tool

# Add each release here, with its commit.
RELEASES = {"0.1.0": "fbb4886dbaabc3ef41e3a7e4617767d98b72c448"}

_SCRIPT = """#!{python}
import sys
from {module} import {function}
sys.exit({function}())
"""
_ORIGINS = """
import importlib.util, json, sys
print(json.dumps([importlib.util.find_spec(name).origin for name in sys.argv[1:]]))
"""


@dataclass(frozen=True)
class Release:
    bin: Path
    # What its programs need in their environment.
    env: dict

    def run(self, program, *arguments, env=(), **options):
        return run(self.bin / program, *arguments, env=self.env | dict(env), **options)

    def ok(self, program, *arguments, **options):
        done = self.run(program, *arguments, **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def start(self, program, *arguments, env=(), **options):
        command = [self.bin / program, *map(str, arguments)]
        return subprocess.Popen(command, env=CLEAN_ENV | self.env | dict(env), text=True, **options)


TODAY = Release(BIN, {})


def install(version, folder):
    """Into an environment of its own, which has this interpreter and its libraries, but none of today's packages.

    PYTHONPATH would not do: a gateway starts its runner with no variables, and that would then be today's.
    """
    tree, home = folder / "tree", folder / "venv"
    _unpack(RELEASES[version], tree)
    settings = tomllib.loads((tree / "pyproject.toml").read_text())
    project = settings["project"]
    packages = [tree / each for each in settings["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]]
    assert project["version"] == version

    venv.create(home, symlinks=True)
    [libraries] = home.glob("lib/*/site-packages")
    # A folder that a .pth file names is not searched for more of them, and it is one that leads to today's code.
    folders = [*(package.parent for package in packages), *site.getsitepackages()]
    (libraries / "release.pth").write_text("".join(f"{each}\n" for each in folders))
    _write_metadata(project, libraries / f"bedkeeper-{version}.dist-info")
    for name, target in project["scripts"].items():
        module, function = target.split(":")
        (home / "bin" / name).write_text(_SCRIPT.format(python=home / "bin/python", module=module, function=function))
        (home / "bin" / name).chmod(0o755)

    origins = output_of(home / "bin/python", "-P", "-c", _ORIGINS, *(each.name for each in packages), env={})
    assert json.loads(origins) == [str(each / "__init__.py") for each in packages]
    return Release(home / "bin", {"PYTHONPATH": "", "PYTHONDONTWRITEBYTECODE": "", SETTING: str(find_programs())})


def _unpack(commit, tree):
    archive = subprocess.run([tool("git"), "-C", ROOT, "archive", commit], capture_output=True)
    if archive.returncode:
        give_up = pytest.fail if os.getenv("BEDKEEPER_TEST_NEEDS_TOOLS") else pytest.skip
        give_up(f"Commit {commit} is not in this copy's history: {archive.stderr.decode().strip()}")
    tree.mkdir()
    subprocess.run(["tar", "-x", "-C", tree], input=archive.stdout, check=True)


def _write_metadata(project, folder):
    """So that pytest loads this release's plugin, and the release finds its own version."""
    folder.mkdir()
    (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: bedkeeper\nVersion: {project['version']}\n")
    (folder / "entry_points.txt").write_text(
        "".join(
            f"[{group}]\n" + "".join(f"{name} = {target}\n" for name, target in entries.items())
            for group, entries in project["entry-points"].items()
        )
    )
