"""Several beds in one lease, from the command and from Python."""

import json

import pytest

from bedkeeper import errors


def test_the_command_and_the_client_give_each_bed(alice):
    script = 'echo "$BEDKEEPER_BEDS" >&2; cat "$BEDKEEPER_CONTEXT"'
    done = alice("exec", "bed-c", "bed-a", "--addresses", 1, "--", "sh", "-c", script)
    assert done.stderr.endswith("\nbed-c bed-a\n")
    context = json.loads(done.stdout)
    assert (context["beds"], context["other_beds"][0]["bed"]) == (["bed-c", "bed-a"], "bed-a")
    assert context["addresses"] != context["other_beds"][0]["addresses"] != []

    booked = alice.json("book", "--beds", 2)
    first, second = booked["beds"]
    with alice.client() as lab:
        assert lab.extend(second, "1m").lease_id == booked["lease_id"]
        for start in (lambda: lab.jobs.precheck(run=second), lambda: lab.jobs.precheck(beds=2)):
            with pytest.raises(errors.InvalidArgument, match="A job runs on one bed"):
                start()
        assert f"The lease on {first}, {second} has ended" in alice("release", second).stdout

        with lab.hold(beds=["bed-a", "bed-c"], addresses=1) as held:
            assert (held.bed, held.beds) == ("bed-a", ["bed-a", "bed-c"])
            assert (held.on("BED-C").facts.bed, held.on("bed-c").addresses) == ("bed-c", ["203.0.113.1"])
            with pytest.raises(errors.NotFound, match="It has bed-a, bed-c"):
                held.on("bed-b")
        assert not list(lab.leases.live())
