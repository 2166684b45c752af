"""The programs that `scripts/install-tools` installs."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
UNPACKED = ROOT / ".tools/debian/usr"
PATH = os.pathsep.join(
    [
        f"{ROOT}/.tools/programs/bin",
        f"{ROOT}/.tools/node/bin",
        f"{ROOT}/.tools/jq/bin",
        f"{UNPACKED}/bin",
        f"{UNPACKED}/sbin",
        os.environ["PATH"],
        "/usr/sbin",
    ]
)


def tool(*names):
    """The first of these that is installed."""
    if found := next(filter(None, (shutil.which(name, path=PATH) for name in names)), None):
        return found
    return lacking(names[0])


def lacking(name):
    give_up = pytest.fail if os.getenv("BEDKEEPER_TEST_NEEDS_TOOLS") else pytest.skip
    return give_up(f"{name} is not installed; see scripts/install-tools")


def output_of(*command, **options):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
