"""The client, installed in other Pythons than the one that runs the tests."""

import os
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass, field

from tests.support.lab import BIN, CLEAN_ENV, ended
from tests.support.tools import ROOT, lacking, output_of, tool

# Python as on macOS, with no /proc to name a process by and no way to adopt orphans. The libraries still see Linux.
_AS_ON_MACOS = """
import sys, time
import ctypes, psutil, uuid, urllib.request, sysconfig
sysconfig.get_config_vars()
sys.platform = "darwin"
del time.CLOCK_BOOTTIME
"""


@dataclass
class Python:
    # What starts it from here, and what one of its own processes would run.
    command: list
    program: str
    env: dict = field(default_factory=dict)

    def running(self, shell, *arguments, cwd):
        piped = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        env = CLEAN_ENV | shell.env | self.env | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONUNBUFFERED": "1"}
        return ended(subprocess.Popen([*self.command, *map(str, arguments)], env=env, cwd=cwd, **piped))

    def run(self, shell, *arguments, cwd):
        with self.running(shell, *arguments, cwd=cwd) as process:
            output = process.communicate()[0]
        return process.returncode, output


def _installed(path):
    return path if (path := ROOT / ".tools" / path).exists() else lacking(path.name)


def _environment(base, folder, *requirements):
    output_of(BIN / "uv", "venv", "--python", base, folder)
    output_of(BIN / "uv", "pip", "install", "--python", folder, *requirements)
    return Python([folder / "bin/python"], str(folder / "bin/python"))


@contextmanager
def oldest(folder):
    """With the lowest version that pyproject.toml allows of each dependency."""
    floors = ("--resolution", "lowest-direct", "-r", ROOT / "pyproject.toml", "pytest==6.2.5")
    python = _environment(_installed("python-oldest/bin/python"), folder, *floors)
    output_of(BIN / "uv", "pip", "install", "--python", folder, f"{ROOT}[server]")
    yield python


@contextmanager
def newest(folder):
    yield _environment(_installed("python-newest/bin/python"), folder, ROOT, "pytest")


@contextmanager
def beside_snappi(folder):
    yield _environment(sys.executable, folder, ROOT, "pytest", "snappi>=1.62")


@contextmanager
def beside_robotframework_browser(folder):
    yield _environment(sys.executable, folder, ROOT, "pytest", "robotframework-browser>=20.6")


@contextmanager
def as_on_macos(folder):
    (folder / "sitecustomize.py").write_text(_AS_ON_MACOS)
    yield Python([sys.executable], sys.executable, {"PYTHONPATH": str(folder)})


@contextmanager
def windows(folder):
    """In a virtual environment, whose python.exe only starts the real one."""
    base, wine = _installed("python-windows/python.exe"), tool("wine")
    env = {
        "WINEPREFIX": str(folder / "wine"),
        "WINEDEBUG": "-all",
        "WINEPATH": f"{base.parent};{base.parent}/Library/bin",
    }
    try:
        # Not to a pipe, which Wine's services would keep open.
        with (folder / "wine.log").open("w") as log:
            quiet = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log, "env": os.environ | env, "check": True}
            (folder / "wine").mkdir()
            subprocess.run([tool("wineserver"), "--persistent"], **quiet)
            subprocess.run([wine, "wineboot"], **quiet)
        output_of(wine, base, "-m", "venv", "--without-pip", folder / "env", env=os.environ | env, input="")
        target = (
            "--python-platform",
            "windows",
            "--python-version",
            "3.9",
            "--target",
            folder / "env/Lib/site-packages",
        )
        output_of(BIN / "uv", "pip", "install", "--python", sys.executable, *target, ROOT, "pytest")
        program = folder / "env/Scripts/python.exe"
        yield Python([wine, program], f"Z:{program}", env)
    finally:
        subprocess.run([tool("wineserver"), "--kill"], env=os.environ | env, check=False)
