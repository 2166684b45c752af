"""`user revoke` says what the user still has, and how to end it."""

import re
import shlex
from datetime import UTC, datetime, timedelta

from tests.support.gateway import WAITING, zipped
from tests.support.jobs import outcome
from tests.support.lab import read_until
from tests.support.waiting import wait_until


def test_revoking_a_user_lists_their_leases_waits_and_jobs_with_commands_that_end_them(rig):
    admin, rita = rig.lab.admin, rig.lab.user("rita")
    rig.alice.leases.lock("taken")
    with rita.client() as client, rita.running("lease", "lock", "taken", "--wait", "1h") as waiting:
        booking = client.book("rig")
        reserved = client.reservations.book("rig", at=datetime.now(UTC) + timedelta(days=2))
        job = client.jobs.submit(zipped(WAITING), run=booking.run_id)
        rig.gateway.waiting_task()
        read_until(waiting, "number 1")

        own = rita.json("user", "revoke", "rita")
        assert [lease["lease_id"] for lease in own["leases"]] == [booking.lease_id]
        assert [each["reservation_id"] for each in own["reservations"]] == [reserved.reservation_id]
        assert [waiter["user"] for waiter in own["waiters"]] == ["rita"]
        assert ([each["job_id"] for each in own["jobs"]], own["unread"]) == ([job.job_id], [])
        assert waiting.wait() == 1
        assert "revoked" in waiting.stdout.read()

    release, unreserve, cancel = re.findall(r"^ +bedkeeper (.*)$", admin.ok("user", "revoke", "rita"), re.MULTILINE)
    assert booking.lease_id in release
    admin(*shlex.split(cancel))
    assert outcome(rig.ended(job)) == "cancelled"
    admin.ok(*shlex.split(release))
    admin.ok(*shlex.split(unreserve))
    wait_until(
        lambda: "\n\nrita has no leases, reservations, waits or open jobs." in admin.ok("user", "revoke", "rita")
    )


def test_taking_beds_from_a_user_lists_what_they_can_no_longer_release(rig):
    lease = rig.lab.user("sam").json("lease", "lock", "licence")["lease_id"]
    assert lease not in rig.lab.admin.ok("user", "set", "sam", "--assign", "beds")
    assert f"lease release {lease} --force" in rig.lab.admin.ok("user", "set", "sam", "--assign", "jobs")
