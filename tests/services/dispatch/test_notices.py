"""Notices in a whole lab: of jobs, across a crash, through the command, and in open sessions."""

import asyncio
import shlex
from uuid import UUID

from tests.support.lab import Shell, read_until
from tests.support.receivers import SECRET, running_mailbox, running_webhook
from tests.support.waiting import wait_until


async def test_no_notice_is_lost_when_the_hub_is_killed(rig, tmp_path):
    async with running_mailbox() as box:
        await asyncio.to_thread(kill_the_hub_during_a_delivery, rig, tmp_path, box)


def kill_the_hub_during_a_delivery(rig, tmp_path, box):
    lab, secret_file = rig.lab, tmp_path / "secret"
    secret_file.write_text(f"{SECRET}\n")

    def kinds_of(payloads, job):
        return {each["data"]["kind"]: each["data"] for each in payloads if each["data"]["job_id"] == job.job_id}

    with running_webhook() as hook:
        kinds = ("--kind", "job_ended", "--kind", "job-unknown")
        lab.admin.ok("destination", "put", "ci", "-", *kinds, "--secret-file", secret_file, input=hook.url)
        lab.admin.ok("destination", "put", "mail", "-", *kinds, input=box.url)
        try:
            assert lab.admin.json("destination", "test", "ci")["delivered"]
            hook.answering.clear()
            job = rig.run({"test_it.py": "import os\ndef test_it(): os.kill(os.getpid(), 9)"})
            wait_until(lambda: len(hook.tried) > 1, "a try to be on its way")
            rig.admin.jobs.dispose(job, "It was only a test.")
            rig.ended(job)
            lab.kill("orchestrator")
            hook.answering.set()
            lab.await_recovery()
            rig.sql("UPDATE orchestrator.deliveries SET next_try_at = now()")  # The dead process's claim runs out.
            wait_until(lambda: len(kinds_of(hook.taken, job)) == 2, "both notices")
            assert hook.tried[1] in hook.taken
            taken = kinds_of(hook.taken, job)
            assert (taken["job_unknown"]["user"], taken["job_ended"]["user"]) == ("", "alice")
            assert "has ended: unknown." in taken["job_ended"]["message"]
            assert taken["job_ended"] in lab.alice.json("notice", "list")["notices"]
            for kind, user in (("job_unknown", "admin"), ("job_ended", "alice")):
                mail = [f"{user}@lab.test"], taken[kind]["notice_id"]
                wait_until(lambda mail=mail: mail in [(m.to, m.parts["plain"].split()[-1]) for m in box.mails], kind)
            assert "job_ended, job_unknown" in lab.admin.ok("destination", "list")
        finally:
            lab.admin.ok("destination", "remove", "ci")
            lab.admin.ok("destination", "remove", "mail")
    assert "hook-path" not in lab.log("orchestrator")


def test_exec_shows_the_warning_of_the_booking_that_it_runs_under(rig, tmp_path):
    alice = rig.lab.alice
    assert alice.json("notice", "mute", "booking_ending")["muted"] == ["booking_ending"]
    assert alice.json("notice", "unmute", "booking_ending")["muted"] == []
    alice = Shell(alice.env | {"XDG_STATE_HOME": str(tmp_path)})
    exports = shlex.split(alice.ok("book", "rig", "--for", "10m", "--shell"))
    [lease] = rig.alice.leases.live(mine=True)
    move = "UPDATE leases.leases SET granted_at = granted_at + make_interval(hours => $2) WHERE lease_id = $1"
    rig.sql(move, UUID(lease.lease_id), -1)
    wait_until(lambda: any(each.lease_id == lease.lease_id for each in rig.alice.notices.all()), "the warning")
    rig.sql(move, UUID(lease.lease_id), 1)  # Other tests audit this lab.
    inside = Shell(alice.env | dict(word.rstrip(";").split("=", 1) for word in exports if "=" in word))
    with inside.running("exec", "rig", "--", "sleep", "60") as process:
        read_until(process, "bedkeeper: alice's booking of rig ends at")
