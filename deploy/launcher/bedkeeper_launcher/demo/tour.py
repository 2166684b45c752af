"""`bedkeeperd demo`: the main job, step by step, with the real commands."""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from bedkeeper_common.launch_error import LaunchError
from bedkeeper_gateway.state_directory import StateDirectory
from bedkeeper_launcher.demo.instruments import demo_instruments
from bedkeeper_launcher.demo.lab import connect_demo_gateway, demo_gateway, publish_demo_beds
from bedkeeper_launcher.hub import Hub, running_hub
from bedkeeper_launcher.plan import Plan
from bedkeeper_launcher.up import stop_on_signals
from bedkeeper_simulation.proxy import Proxy, proxy_to

_BUSY = 3
_LOSS = "Again, but the network loses the gateway's receipt. Bedkeeper asks what happened, and does not resend."
# What is shown, who types it, the command, and the exit code that it must give.
_STEPS = (
    ("Which beds can run this build?", "alice", "search --need load-balancer --build Edge_10_6_2", 0),
    ("Book one for two hours, with four addresses.", "alice", "book --build Edge_10_6_2 --for 2h --addresses 4", 0),
    ("Where can a test send traffic?", "alice", "facts bed-a", 0),
    ("Nobody else gets that bed, and they are told until when.", "bob", "book bed-a", _BUSY),
    ("Asking by build finds another, through its base build.", "bob", "book --build Edge_10_6_2 --for 30m", 0),
    ("More time is one command.", "alice", "extend bed-a --for 1h", 0),
    ("Run tests there, through the bed's gateway.", "alice", "job submit ./suite --run bed-a -- -qq", 0),
    (_LOSS, "alice", "job submit ./suite --run bed-a --rerun -- -qq", 0),
    ("Is the bed what the manifest says?", "alice", "observe bed-a", 0),
    ("Instruments go through their broker, under the same lease.", "alice", "instrument query bed-a/psu0 '*IDN?'", 0),
    ("Everyone sees who has what.", "bob", "bed list", 0),
    ("Give the bed and its addresses back.", "alice", "release bed-a", 0),
    ("Every change is on record.", "alice", "lease history bed-a --limit 4", 0),
)


def tour() -> None:
    stop_on_signals()
    print("Starting a throw-away lab: PostgreSQL, the services, and a gateway with simulated devices ...", flush=True)
    # As root, the temporary folder must be one that PostgreSQL's user can reach, which root's own may not be.
    with tempfile.TemporaryDirectory(prefix="bedkeeper-demo-", dir="/tmp" if os.geteuid() == 0 else None) as folder:
        Path(folder).chmod(0o711)
        shutil.copytree(Path(__file__).with_name("suite"), Path(folder, "suite"))
        with (
            running_hub(Plan(Path(folder))) as hub,
            demo_gateway(hub) as url,
            proxy_to(url) as proxy,
            demo_instruments(hub) as resources,
        ):
            publish_demo_beds(hub, resources)
            connect_demo_gateway(hub, proxy.url)
            _show(hub, proxy)
    print("\nThat lab is gone. `make up`, or `bedkeeperd up --demo`, runs one that stays.")


def _show(hub: Hub, proxy: Proxy) -> None:
    with hub.admin_client() as lab:
        tokens = {
            name: lab.users.add(name, features=["beds", "jobs", "instruments"]).token for name in ("alice", "bob")
        }
    tasks = StateDirectory(hub.state.demo_bed / "state").tasks
    for purpose, user, command, expected in _STEPS:
        print(f"\n# {purpose}\n{user}$ bedkeeper {command}", flush=True)
        before = len(list(tasks.glob("*/started")))
        if purpose == _LOSS:
            proxy.lose_next_receipt("case_submit")
        _run(command, hub.state.path, {**hub.admin_settings, "BEDKEEPER_TOKEN": tokens[user]}, expected)
        if purpose == _LOSS:
            print(f"# Runners that the gateway started for that job: {len(list(tasks.glob('*/started'))) - before}")


def _run(command: str, folder: Path, settings: dict[str, str], expected: int) -> None:
    program = [sys.executable, "-P", "-m", "bedkeeper", *shlex.split(command)]
    code = subprocess.run(program, cwd=folder, env=os.environ | settings, stderr=subprocess.STDOUT).returncode
    if code != expected:
        raise LaunchError(f"The demo stopped: that command exited with {code}, not {expected}.")
