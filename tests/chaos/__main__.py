"""`make chaos`"""

import json
import logging
import random
import shutil
import tempfile
import time
from collections import Counter
from dataclasses import asdict
from itertools import count
from pathlib import Path
from typing import Annotated

import typer

from bedkeeper.transport.program_setup import turn_off_grpc_fork_handlers
from tests.chaos.checks import CHECKS, violations
from tests.chaos.faults import draw
from tests.chaos.history import History
from tests.chaos.lab_host import HOSTED
from tests.chaos.run import run
from tests.chaos.stack import Stack
from tests.support.postgres import reachable_folder

_RIGS = ("rig0", "rig1")
_SHOWN = 5


def main(
    seed: Annotated[int | None, typer.Option(help="It fixes the faults and the users' choices.")] = None,
    faults: Annotated[int, typer.Option(min=1)] = 300,
    keep: Annotated[bool, typer.Option(help="Keep the history and the logs of a run that passes, too.")] = False,
):
    """Inject faults into a whole lab under load, and check what happened."""
    turn_off_grpc_fork_handlers()
    logging.getLogger("bedkeeper.notices").setLevel(logging.ERROR)
    history, numbers = History(random.randrange(10**6) if seed is None else seed), count(1)
    print(f"Seed {history.seed}. Starting the lab ...", flush=True)

    def tell(fault):
        print(f"{next(numbers):4}  {fault.kind:16} {fault.victim} {fault.replica}, {fault.lasting:.1f} s", flush=True)

    with reachable_folder() as folder, Stack(folder, is_synchronous=history.seed % 2 == 0) as stack:
        found = None
        try:
            stack.launch(_RIGS)
            began = time.monotonic()
            run(stack, history, draw(history.seed, faults, _RIGS), tell)
            _report(history, found := violations(history), time.monotonic() - began)
        finally:
            if keep or found != {}:
                print(f"The history and the logs are in {_keep(history, stack)}")
    raise typer.Exit(bool(found))


def _report(history, found, seconds):
    print(f"\nSeed {history.seed}, {seconds:.0f} s, {len(history.events):,} lease events")
    hosted = {call.tag for call in history.calls if call.action == "follow" and call.keys == [HOSTED]}
    hosted_jobs = {call.job_id: call.action for call in history.calls if call.tag in hosted and call.run_id}
    heard_by = {loss.user: loss.heard_by for loss in history.losses if loss.heard_by}

    def answers(*actions):
        return (f"{call.action} {call.error.lower() or 'ok'}" for call in history.calls if call.action in actions)

    for title, names in {
        "faults": (fault.kind for _, fault in history.faults),
        "calls": (call.action for call in history.calls),
        "answers": (call.error.lower() or "ok" for call in history.calls),
        "publishes": (call.error.lower() or "ok" for call in history.calls if call.action == "publish"),
        "transfers": (call.error.lower() or "ok" for call in history.calls if call.action == "transfer"),
        "requests to reserve": (call.error.lower() or "ok" for call in history.calls if call.action == "reserve"),
        "reservations": ("moved" if each.has_moved else each.state for each in history.reservations),
        "requests for several beds": (call.error.lower() or "ok" for call in history.calls if call.bed_count > 1),
        "requests with no retry": (call.error.lower() or "ok" for call in history.calls if "hurry" in call.actor),
        "waits": (wait.state for wait in history.waits),
        "waits in a known order": (wait.state for wait in history.waits if wait.owner.startswith("lineup")),
        "changes of shares": (event.kind for event in history.events if event.kind in ("shared", "unshared")),
        "grants through the portal": (
            each.holder for each in history.events if each.kind == "granted" and each.acted_by
        ),
        "notices": (notice.kind for notice in history.notices),
        "downloads": (call.error.lower() or "ok" for call in history.calls if call.action == "download"),
        "lease endings": (event.cause for event in history.events if event.kind == "ended"),
        "jobs": (job.outcome for job in history.jobs),
        "lines typed through logins": (holder for _, holder, _ in history.typed),
        "lines typed on the console": (user for _, user, _ in history.console_lines),
        "lines that the console showed": (holding.rpartition(" ")[2] for holding, _ in history.screens),
        "jobs through the agent": (
            f"{hosted_jobs[job.job_id]} {'succeeded' if job.succeeded else job.outcome}"
            for job in history.jobs
            if job.job_id in hosted_jobs
        ),
        "images and jobs' commands that reached the agent's device": (
            each.way for each in history.arrivals if each.way
        ),
        "losses of rights": (loss.way for loss in history.losses if loss.heard_by),
        "tries after a loss": (
            call.action for call in history.calls if call.began > heard_by.get(call.actor, call.began)
        ),
        "pages": (call.error.lower() or call.keys[0] for call in history.calls if call.action == "view"),
        "leases that pages showed as the user's": (call.keys[0] for call in history.calls for _ in call.leases_shown),
        "forms": answers("post_book", "post_again", "post_release", "post_transfer"),
        "sign-ins": (call.error.lower() or call.keys[0] for call in history.calls if call.action == "sign_in"),
        "calls under sign-ins": answers("exec", "refresh", "sign_out"),
        "power cycles": (call.error.lower() or "ok" for call in history.calls if call.action == "cycle"),
        "steps of resets": (step for _, step, _ in history.resets),
        "changes of health": (event.kind for event in history.events if event.kind in ("unhealthy", "returned")),
        "arrivals at devices": (arrival.hardware for arrival in history.arrivals),
    }.items():
        tally = Counter(names)
        print(f"{tally.total():,} {title}: {', '.join(f'{name} {n:,}' for name, n in tally.most_common())}")
    print()
    for check in CHECKS:
        broken = found.get(check.__name__, [])
        print(f"{f'FAILED {len(broken)}' if broken else 'ok':10} {check.__name__.replace('_', ' ')}")
        for sentence in broken[:_SHOWN]:
            print(f"    {sentence}")


def _keep(history, stack):
    kept = Path(tempfile.mkdtemp(prefix="bedkeeper-chaos-"))
    (kept / "history.json").write_text(json.dumps(asdict(history)))
    for log in stack.folder.glob("*.log"):
        shutil.copy(log, kept)
    for rig, gateway in stack.gateways.items():
        (kept / f"{rig}.log").write_text(gateway.log)
        shutil.copy(gateway.layout.audit_log, kept / f"{rig}-audit.log")
    return kept


app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
app.command()(main)
app()
