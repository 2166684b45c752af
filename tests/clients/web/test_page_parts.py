"""A part that cannot be read is said so in its place, unless the user has been signed out."""

from operator import attrgetter
from unittest.mock import Mock

import pytest
from starlette.requests import Request

from bedkeeper import errors
from bedkeeper.api.dispatch.v1.dispatch_service_pb2 import ListJobFilesResponse
from bedkeeper.api.dispatch.v1.job_pb2 import Job
from bedkeeper.api.identity.v1.identity_service_pb2 import User
from bedkeeper.api.leases.v1.lease_pb2 import Lease
from bedkeeper.api.leases.v1.lease_service_pb2 import GetUsageResponse
from bedkeeper_web import app
from bedkeeper_web.auth import Credentials
from bedkeeper_web.sections import usage
from bedkeeper_web.sections.bed import power
from bedkeeper_web.sections.jobs import one_job
from bedkeeper_web.user_request import UserRequest

RUNNING = Job(owner="bob", lease_id="1", state="JOB_STATE_RUNNING", order={"kind": "JOB_KIND_RUN"}, attempts=[{}])


@pytest.mark.parametrize(
    ("draw", "call", "words"),
    [
        (power.state, "power", "<strong>unknown</strong>."),
        (usage.usage, "bed_names", "those that were idle are missing below."),
        (one_job.job, "jobs.page_of_files", "The files cannot be listed."),
        (one_job.job, "leases.get", "the board cannot tell what you may do."),
    ],
)
def test_a_part_that_cannot_be_read_spoils_no_page(draw, call, words):
    answers = {
        "users.me": Mock(user=User(name="ann", features=["FEATURE_BEDS", "FEATURE_JOBS"])),
        "leases.get": Lease(holder="ann"),
        "leases.usage": GetUsageResponse(),
        "jobs.get": RUNNING,
        "jobs.page_of_files": ListJobFilesResponse(),
    }
    lab = Mock(**{f"{name}.return_value": answer for name, answer in answers.items()})
    request = Request({"type": "http", "path": "/", "headers": [], "app": app.create(Mock(), Mock())})
    user_request = UserRequest(request, Credentials("token"), lab, {})
    attrgetter(call)(lab).side_effect = errors.Unavailable("It does not answer.")
    assert f"{words} It does not answer." in draw(user_request).body.decode()
    attrgetter(call)(lab).side_effect = errors.Unauthenticated("Revoked.")
    with pytest.raises(errors.Unauthenticated):
        draw(user_request)
