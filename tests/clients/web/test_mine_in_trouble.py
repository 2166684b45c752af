"""The start page in states that the shared lab must not be put in."""

from datetime import UTC, datetime
from unittest.mock import AsyncMock, Mock

import pytest
from starlette.requests import Request

from bedkeeper import errors
from bedkeeper.api.dispatch.v1.dispatch_service_pb2 import ListJobsResponse
from bedkeeper.api.identity.v1.agent_service_pb2 import Agent
from bedkeeper.api.identity.v1.identity_service_pb2 import User
from bedkeeper.api.leases.v1.lease_pb2 import Closure, KeyState, Lease
from bedkeeper.api.orchestrator.v1.orchestrator_service_pb2 import ListBedsResponse
from bedkeeper_web import app
from bedkeeper_web.auth import Credentials
from bedkeeper_web.sections.mine import mine
from bedkeeper_web.user_request import UserRequest

NOON = datetime(2020, 1, 5, 12, tzinfo=UTC)


@pytest.fixture
def lab():
    lists = (
        "leases.live",
        "leases.key_states",
        "waits.all",
        "reservations.all",
        "jobs.all",
        "notices.all",
        "agents.all",
    )
    answers = dict.fromkeys(lists, ()) | {
        "leases.closure": None,
        "jobs.page": ListJobsResponse(),
        "page_of_beds": ListBedsResponse(),
        "users.me": Mock(user=User(name="ann", role="ROLE_ADMIN")),
    }
    return Mock(**{f"{call}.return_value": answer for call, answer in answers.items()})


def drawn(lab, **fields):
    request = Request({"type": "http", "path": "/", "headers": [], "app": app.create(Mock(), Mock())})
    return mine(UserRequest(request, Credentials("token"), lab, fields)).body.decode()


def test_a_service_that_is_down_spoils_only_its_lists_and_is_never_taken_for_none(lab):
    assert all(words in drawn(lab) for words in ("Nothing needs an admin", "Where to begin"))
    lab.jobs.page.side_effect = lab.jobs.all.side_effect = errors.Unavailable("Dispatch does not answer.")
    lab.agents.all.return_value = [Agent(name="rack-7", last_seen_at=NOON)]
    page = drawn(lab)
    assert page.count("cannot be read now. Dispatch does not answer.") == 2
    assert all(words in page for words in ("rack-7", "2020-01-05 12:00 UTC", "You hold no bed"))
    assert not any(words in page for words in ("Nothing needs an admin", "Where to begin"))


def test_a_closed_lab_is_said_once_and_on_each_booking_that_it_stops(lab):
    freeze = {"freeze_id": "lab", "reason": "it was restored", "frozen_at": NOON}
    lab.leases.closure.return_value = Closure(freeze=freeze)
    lab.leases.live.return_value = [Lease(holder="ann", label="a", keys=["bed/a/lb0"], state="LEASE_STATE_ACTIVE")]
    lab.leases.key_states.return_value = [KeyState(key="bed/a/lb0", freezes=[freeze])]
    page = drawn(lab)
    assert all(words in page for words in ("it was restored", "bedkeeper lab reopen", "Do not touch it", "lb0"))
    assert "Nothing needs an admin" not in page


def test_a_long_list_is_read_only_as_far_as_it_is_shown(lab):
    agents = (Agent(name=f"rack-{number}") for number in range(5000))
    lab.agents.all.return_value = agents
    assert 'href="/?only=agents"' in drawn(lab)
    assert next(agents).name == "rack-11"
    lab.agents.all.return_value = [Agent(name=f"rack-{number}") for number in range(201)]
    second = drawn(lab, only="agents", page="2")
    assert [f">rack-{number}<" in second for number in (99, 100, 199, 200)] == [False, True, True, False]
    assert "page=3" in second


def test_a_user_with_no_right_to_beds_is_not_told_that_they_have_none(lab):
    lab.users.me.return_value = Mock(user=User(name="ann"))
    with pytest.raises(errors.NotAvailableToYou, match="You do not have the beds feature"):
        drawn(lab)


async def test_a_browser_that_goes_away_in_the_middle_of_a_form_is_no_fault_of_the_board():
    headers = {
        "sec-fetch-site": "same-origin",
        "content-type": "application/x-www-form-urlencoded",
        "content-length": "9",
    }
    scope = {"type": "http", "method": "POST", "path": "/book", "query_string": b""}
    scope["headers"] = [(name.encode(), value.encode()) for name, value in headers.items()]
    await app.create(Mock(), Mock())(scope, AsyncMock(return_value={"type": "http.disconnect"}), send := AsyncMock())
    assert send.call_args_list[0].args[0]["status"] == 400
