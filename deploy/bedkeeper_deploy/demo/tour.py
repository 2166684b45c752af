"""`bedkeeperd demo`: the main job, step by step, with the real commands."""

import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from bedkeeper_deploy.demo import publish_demo_beds
from bedkeeper_deploy.errors import LaunchError
from bedkeeper_deploy.hub import running_hub
from bedkeeper_deploy.plan import Plan
from bedkeeper_deploy.up import stop_on_signals

_BUSY = 3
# What is shown, who types it, the command, and the exit code that it must give.
_STEPS = (
    ("Which beds can run this build?", "alice", "search --need load-balancer --build Edge_10_6_2", 0),
    ("Book one for two hours, with four addresses.", "alice", "book --build Edge_10_6_2 --for 2h --addresses 4", 0),
    ("Where can a test send traffic?", "alice", "facts bed-a", 0),
    ("Nobody else gets that bed, and they are told until when.", "bob", "book bed-a", _BUSY),
    ("Asking by build finds another, through its base build.", "bob", "book --build Edge_10_6_2 --for 30m", 0),
    ("More time is one command.", "alice", "extend bed-a --for 1h", 0),
    ("Everyone sees who has what.", "bob", "bed list", 0),
    ("Give the bed and its addresses back.", "alice", "release bed-a", 0),
    ("Every change is on record.", "alice", "lease history bed-a", 0),
)


def tour() -> None:
    stop_on_signals()
    print("Starting PostgreSQL and four services in a throw-away lab ...", flush=True)
    # As root, the temporary folder must be one that PostgreSQL's user can reach, which root's own may not be.
    with tempfile.TemporaryDirectory(prefix="bedkeeper-demo-", dir="/tmp" if os.geteuid() == 0 else None) as folder:
        Path(folder).chmod(0o711)
        with running_hub(Plan(Path(folder))) as hub:
            publish_demo_beds(hub)
            with hub.admin_client() as lab:
                tokens = {name: lab.users.add(name).token for name in ("alice", "bob")}
            for purpose, user, command, expected in _STEPS:
                print(f"\n# {purpose}\n{user}$ bedkeeper {command}", flush=True)
                _run(command, {**hub.admin_settings, "BEDKEEPER_TOKEN": tokens[user]}, expected)
    print("\nThat lab is gone. `make up`, or `bedkeeperd up --demo`, runs one that stays.")


def _run(command: str, settings: dict[str, str], expected: int) -> None:
    program = [sys.executable, "-P", "-m", "bedkeeper", *shlex.split(command)]
    code = subprocess.run(program, env=os.environ | settings, stderr=subprocess.STDOUT).returncode
    if code != expected:
        raise LaunchError(f"The demo stopped: that command exited with {code}, not {expected}.")
