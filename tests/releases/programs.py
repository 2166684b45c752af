"""Users' programs, written by release 0.1.0's docs. An earlier release's client runs them: `programs.py NAME ARGS`.

Each takes a client and its arguments, and its result is printed. Arguments and results are JSON.
"""

import json
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from google.protobuf.json_format import MessageToDict

from bedkeeper import Client, errors


def set_up(admin, manifest, gateway_url):
    """An admin's first day. Gives the users' tokens."""
    admin.documents.put("beds", manifest.encode())
    admin.gateways.connect("bed-a", gateway_url, approve=["install-build"])
    features = ["beds", "jobs", "instruments", "maintenance"]
    tokens = {name: admin.users.add(name, features=features).token for name in ("alice", "bob", "gone")}
    admin.users.revoke_all_tokens("gone")
    admin.users.update("bob", priority_ceiling=3)
    return tokens


def repeatable_requests(lab):
    """Each has a request id, so a second call changes nothing and gives the same."""
    booking = lab.book("bed-b", duration="3h", note="soak test", request_id="the booking")
    return {
        "lease": booking.lease_id,
        "expiry": lab.extend(booking, "1h", request_id="the extension").expires_at.ToJsonString(),
        "lock": lab.leases.lock("licence", request_id="the lock").lease_id,
    }


def repeatable_commands(lab):
    supply = lab.instrument("bed-b/psu", "bed-b")
    _until(lambda: lab.locate("bed-b/psu").address)
    supply.write("OUTP ON", request_id="switch on")
    return supply.query("OUTP?", request_id="the reading")


def read_operations(admin):
    return _until(lambda: [MessageToDict(each) for each in admin.instrument("bed-b/psu").operations()])


def leave_work_open(alice, tokens, passing, waiting):
    """A finished job, a running one, a job in the queue, a supply that is switched on, and a frozen bed."""
    alice.release(alice.book(note="any of several equal beds"))
    booking = alice.book("bed-a", duration="3h")
    finished = alice.jobs.wait(alice.jobs.submit(passing, run=booking))
    assert finished.succeeded, finished
    running = alice.jobs.submit(waiting, run=booking)

    # bed-d's gateway is missing, so the job is not sent, and its retry has to wait for the bed.
    queued = alice.jobs.wait(alice.jobs.submit(passing, "bed-d", wait="1h"))
    with Client(token=tokens["bob"]) as bob, Client(token=tokens["admin"]) as admin:
        bob.book("bed-d", addresses=2, wait="1m")
        alice.jobs.retry(queued)
        _until(lambda: list(alice.leases.queue()))
        bob.instrument("bed-e/psu", bob.book("bed-e")).write("OUTP ON")
        admin.freeze("bed-c", "a fan has failed")
    return {"finished": finished.job_id, "running": running.job_id, "queued": queued.job_id}


def read_everything(admin):
    """What is stored and settled, each under a name of its own."""
    found = {f"event {each.sequence}": each for each in admin.leases.history()}
    found |= {f"lease {each.lease_id}": each for each in admin.leases.live()}
    found |= {f"run {each.run_id}": admin.run(each.run_id).run for each in admin.runs()}
    for user in admin.users.all():
        found[f"user {user.name}"] = user
        found |= {f"token {each.token_id}": each for each in admin.users.tokens(user.name)}
    for document in admin.documents.current():
        for version in admin.documents.history(document.name):
            found[f"document {version.digest}"] = admin.documents.get(f"doc:{version.name}@{version.digest}")
    for device in admin.bed("bed-a").facts.devices:
        found[f"observed build of {device.name}"] = device.observed_build
        found[f"observed addresses of {device.name}"] = device.observed_addresses
    found |= {f"state of {each.key}": each for each in admin.bed("bed-c").facts.key_states}
    texts = {}
    for job in [admin.jobs.get(each) for each in admin.jobs.all() if each.HasField("ended_at")]:
        found[f"job {job.job_id}"], found[f"logs of {job.job_id}"] = job, admin.jobs.logs(job)
        digests = [step.evidence for step in job.steps if step.evidence]
        texts |= {f"evidence {digest}": admin.jobs.evidence(job, digest).decode() for digest in digests}
    return texts | {name: MessageToDict(message) for name, message in found.items()}


def book_wait_and_hold(alice, bobs_token):
    with Client(token=bobs_token) as bob, ThreadPoolExecutor() as threads:
        booking = alice.book("bed-c", need={"load-balancer": 1}, build="R1", addresses=2)
        try:
            bob.book("bed-c")
        except errors.LeaseUnavailable as busy:
            refused_for = busy.metadata["holder"]
        queued = threading.Event()
        waiting = threads.submit(bob.hold, "bed-c", wait="5m", ttl="1m", on_wait=lambda _: queued.set())
        queued.wait()
        alice.release(booking)
        with waiting.result() as held:
            held.fence()
            # Maintenance asks, the holder yields at a checkpoint, and it gets the bed back.
            maintenance = threads.submit(lambda: alice.release(alice.book("bed-c", maintenance=True, wait="5m")))
            _until(lambda: held.lease.HasField("hand_over"))
            held.checkpoint()
            maintenance.result()
            held.fence()
        moved = alice.leases.transfer(alice.book("bed-d"), "bob")
        bob.release(moved)
    return {
        "addresses": list(booking.addresses),
        "refused_for": refused_for,
        "held": held.bed,
        "moved_to": moved.holder,
    }


def _until(check):
    deadline = time.monotonic() + 60
    while True:
        try:
            if found := check():
                return found
        except errors.DeviceUnavailable:  # Its broker has yet to announce itself.
            pass
        assert time.monotonic() < deadline
        time.sleep(0.1)


if __name__ == "__main__":
    with Client(retry_for="1m") as client:
        print(json.dumps(globals()[sys.argv[1]](client, *json.loads(sys.argv[2]))))
