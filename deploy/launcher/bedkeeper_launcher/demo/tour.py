"""`bedkeeperd demo`: the main job, step by step, with the real commands."""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from bedkeeper.contract.addresses import address_of
from bedkeeper_common.launch_error import LaunchError
from bedkeeper_common.ports import LOOPBACK
from bedkeeper_launcher.demo.agent import start_demo_agent
from bedkeeper_launcher.demo.instruments import demo_instruments
from bedkeeper_launcher.demo.lab import connect_demo_bed, demo_devices, publish_demo_beds
from bedkeeper_launcher.hub import Hub, running_hub
from bedkeeper_launcher.plan import Plan
from bedkeeper_launcher.up import stop_on_signals
from bedkeeper_simulation.lossy_link import LossyLink, lossy_link

_BUSY = 3
_LOSS = "Again, but the network loses the gateway's receipt. Bedkeeper asks what happened, and does not resend."
_RELEASE = "Give the bed and its addresses back. That cuts her session, before anyone else can get the bed."
# What is shown, who types it, the command, and the exit code that it must give.
_STEPS = (
    ("Which beds can run this build?", "alice", "search --need load-balancer --build Edge_10_6_2", 0),
    ("Book one for two hours, with four addresses.", "alice", "book --build Edge_10_6_2 --for 2h --addresses 4", 0),
    ("Where can a test send traffic?", "alice", "facts bed-a", 0),
    ("Nobody else gets that bed, and they are told until when.", "bob", "book bed-a", _BUSY),
    ("Asking by build finds another, through its base build.", "bob", "book --build Edge_10_6_2 --for 30m", 0),
    ("More time is one command.", "alice", "extend bed-a --for 1h", 0),
    ("Run tests there, through the bed's agent.", "alice", "job submit ./suite --run bed-a -- -qq", 0),
    (_LOSS, "alice", "job submit ./suite --run bed-a --rerun -- -qq", 0),
    ("Is the bed what the manifest says?", "alice", "observe bed-a", 0),
    ("Instruments go through that agent too, under the same lease.", "alice", "instrument query bed-a/psu0 '*IDN?'", 0),
    ("Everyone sees who has what.", "bob", "bed list", 0),
    (_RELEASE, "alice", "release bed-a", 0),
    ("Every change is on record.", "alice", "lease history bed-a --limit 4", 0),
)


def tour() -> None:
    stop_on_signals()
    print("Starting a throw-away lab: PostgreSQL, the services, and an agent with simulated devices ...", flush=True)
    # As root, the temporary folder must be one that PostgreSQL's user can reach, which root's own may not be.
    with tempfile.TemporaryDirectory(prefix="bedkeeper-demo-", dir="/tmp" if os.geteuid() == 0 else None) as folder:
        Path(folder).chmod(0o711)
        shutil.copytree(Path(__file__).with_name("suite"), Path(folder, "suite"))
        with (
            lossy_link() as link,
            running_hub(Plan(Path(folder), detours={"gateway-adapter": link.address})) as hub,
            demo_devices(hub) as bed,
            demo_instruments(hub) as resources,
        ):
            link.upstream = address_of(LOOPBACK, hub.ports["gateway-adapter"])
            publish_demo_beds(hub, bed, resources)
            start_demo_agent(hub, bed)
            if problems := connect_demo_bed(hub, bed):
                raise LaunchError(f"The demo stopped. {' '.join(problems)}")
            _show(hub, link)
    print("\nThat lab is gone. `make up`, or `bedkeeperd up --demo`, runs one that stays.")


def _show(hub: Hub, link: LossyLink) -> None:
    with hub.admin_client() as lab:
        tokens = {
            name: lab.users.add(name, features=["beds", "jobs", "instruments"]).token for name in ("alice", "bob")
        }

    def runners() -> int:
        return len(list(hub.state.demo_agent.glob("gateways/*/private/tasks/*/started")))

    for purpose, user, command, expected in _STEPS:
        settings, before = {**hub.admin_settings, "BEDKEEPER_TOKEN": tokens[user]}, runners()
        link.loses_next = "case_submit" if purpose == _LOSS else ""
        with _logged_in(settings) if purpose == _RELEASE else nullcontext():
            print(f"\n# {purpose}\n{user}$ bedkeeper {command}", flush=True)
            _run(command, hub.state.path, settings, expected)
        if purpose == _LOSS:
            print(f"# Runners that the gateway started for that job: {runners() - before}")


@contextmanager
def _logged_in(settings: dict[str, str]) -> Iterator[None]:
    """The block must end the lease."""
    print("\n# A booking comes with a login to each device, for any SSH client. Alice stays logged in to lb0.")
    print("alice$ bedkeeper access bed-a --json | python stay_logged_in.py &", flush=True)
    asking = [sys.executable, "-P", "-m", "bedkeeper", "access", "bed-a", "--json"]
    staying = [sys.executable, "-P", str(Path(__file__).with_name("stay_logged_in.py"))]
    with (
        subprocess.Popen(asking, env=os.environ | settings, stdout=subprocess.PIPE) as access,
        subprocess.Popen(staying, stdin=access.stdout, stdout=subprocess.PIPE, text=True) as session,
    ):
        assert session.stdout is not None
        try:
            for line in session.stdout:
                print(line, end="", flush=True)
                if line.startswith("Build:"):
                    break
            yield
            print(f"# Alice's session:\n{session.stdout.read().strip()}", flush=True)
            if code := session.wait():
                raise LaunchError(f"The demo stopped: that session exited with {code}.")
        finally:
            session.kill()


def _run(command: str, folder: Path, settings: dict[str, str], expected: int) -> None:
    program = [sys.executable, "-P", "-m", "bedkeeper", *shlex.split(command)]
    code = subprocess.run(program, cwd=folder, env=os.environ | settings, stderr=subprocess.STDOUT).returncode
    if code != expected:
        raise LaunchError(f"The demo stopped: that command exited with {code}, not {expected}.")
