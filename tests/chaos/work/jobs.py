"""Tasks that run jobs and fetch their files."""

import hashlib
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from bedkeeper.api.dispatch.v1 import job_pb2
from bedkeeper.errors import BedkeeperError
from tests.chaos.checks import NEVER_RAN
from tests.chaos.lab_host import HOSTED
from tests.chaos.request_checks import CAPTURE, CAPTURE_BYTES, image_of
from tests.support.gateway import zipped
from tests.support.jobs import outcome

_BUNDLE = """
import os, pathlib, random, time
def test_it(capfd):
    with open({ledger!r}, "a") as ledger:
        ledger.write(f"{tag} {rig} {{time.time()}}\\n")
    pathlib.Path(os.environ["BEDKEEPER_OUT"], {name!r}).write_bytes(random.Random({tag!r}).randbytes({size}))
    with capfd.disabled():
        print("\\nTAG {tag}")
    time.sleep({seconds})
"""
_LOGGING_IN = """
import asyncio, asyncssh, json
async def visit(login):
    pinned = ([asyncssh.import_public_key(login["host_key"])], [], [])
    own = dict(username=login["username"], password=login["password"], known_hosts=pinned)
    async with asyncssh.connect(login["host"], login["port"], client_keys=None, config=None, **own) as ssh:
        await ssh.run("echo {tag} $(date +%s.%N) >> visits; sleep 0.4", check=True)
def test_logging_in():
    asyncio.run(visit(json.loads(pathlib.Path(os.environ["BEDKEEPER_LOGINS"]).read_text())["lb0"]))
"""


def run_job(user):
    rig = HOSTED if user.happens(0.1) else user.chance.choice(list(user.stack.gateways))
    _run(user, rig, is_upgrade=user.happens(0.25))


def use_agent(user):
    for is_upgrade in (True, False):
        with suppress(BedkeeperError):
            _run(user, HOSTED, is_upgrade=is_upgrade)
        if user.stack.is_over.wait(user.chance.uniform(0, 2)):
            return


def submit(user, rig, place):
    """Gives the job and its tag."""
    with user.call("submit", place.get("run") and place["run"].lease) as call:
        fields = {"name": CAPTURE, "size": CAPTURE_BYTES, "seconds": user.chance.choice((0, 0, 1, 3))}
        text = _BUNDLE + _LOGGING_IN * (rig == HOSTED)
        text = text.format(ledger=str(user.stack.ledger), tag=call.tag, rig=rig, **fields)
        job = user.lab.jobs.submit(zipped({"test_it.py": text}), request_id=call.tag, **place)
        call.run_id, call.job_id = job.run_id, job.job_id
    return job, call.tag


def _upgrade(user, rig, place):
    with user.call("upgrade", place.get("run") and place["run"].lease) as call, tempfile.TemporaryDirectory() as folder:
        if image := Path(folder, "image.bin") if rig == HOSTED else None:
            image.write_bytes(image_of(call.tag))
        job = user.lab.jobs.upgrade(build=call.tag, image=image, request_id=call.tag, **place)
        call.run_id, call.job_id = job.run_id, job.job_id
    return job, call.tag


def _run(user, rig, *, is_upgrade):
    """Some jobs wait in the hub's queue, and some are a colleague's, whose share may end under them."""
    booking, owner = user.book(rig, "1h") if user.happens(0.35) else None, user
    try:
        if booking and user.happens(0.4):
            user.share(booking.lease)
            owner = user.colleague
        place = {"bed": None, "run": booking} if booking else {"bed": rig, "wait": owner.patience()}
        place |= {"detach": True, "wait": "10s"} if not booking and owner.happens(0.3) else {}
        job, tag = (_upgrade if is_upgrade else submit)(owner, rig, place)
        if user.happens(0.15 if owner is user else 0.4):
            time.sleep(user.chance.uniform(0, 1.5))
            if owner is user:
                with user.call("cancel", tag=tag):
                    user.lab.jobs.cancel(job)
            else:
                user.unshare(booking.lease)
        if outcome(job := _follow(owner, job, tag, rig)) in NEVER_RAN and user.happens(0.7):
            with owner.call("retry", tag=tag):
                owner.lab.jobs.retry(job)
            job = _follow(owner, job, tag, rig)
    finally:
        if booking:
            user.release(booking.lease)
    if job.succeeded and job.order.kind == job_pb2.JOB_KIND_RUN:
        _fetch(owner, job, tag)


def _fetch(user, job, tag):
    with suppress(BedkeeperError), user.call("download", tag=tag) as call, tempfile.TemporaryDirectory() as folder:
        user.lab.jobs.download(job, folder)
        file = Path(folder, CAPTURE)
        call.result = hashlib.sha256(file.read_bytes()).hexdigest() if file.exists() else "missing"
    with user.call("output", tag=tag) as call:
        lines = b"".join(user.lab.jobs.output(job)).decode().splitlines()
        call.result = " ".join(line.removeprefix("TAG ") for line in lines if line.startswith("TAG "))


def _follow(user, job, tag, rig):
    with user.call("follow", tag=tag) as call:
        call.keys, deadline = [rig], time.monotonic() + 30
        while (job := user.lab.jobs.get(job.next_job_id or job)).state != job_pb2.JOB_STATE_ENDED or job.next_job_id:
            if job.doubt.needs_admin or time.monotonic() > deadline:
                return job
            time.sleep(0.3)
        call.job_id, call.result = job.job_id, outcome(job)
        call.has_succeeded = job.succeeded
    return job
