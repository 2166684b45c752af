"""A bundle with a requirements.txt, on a gateway that does not install it."""

from tests.support.gateway import PASSING
from tests.support.jobs import edited


def test_a_job_is_told_if_its_gateway_installs_nothing(rig):
    def is_told(bundle):
        job = rig.run(bundle)
        assert job.succeeded, job.reason
        return any("does not install requirements.txt" in step.summary for step in job.steps)

    asking = PASSING | {"requirements.txt": "pytest"}
    assert not is_told(asking)
    rig.faults["case_request"] = edited(installs_packages=...)
    assert is_told(asking)
