"""How the client calls an agent: under its pinned certificate, with a ticket, and never with the user's token."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager
from datetime import timedelta
from unittest.mock import patch

import pytest

from bedkeeper import errors
from bedkeeper.api.agent.v1 import login_service_pb2 as logins
from bedkeeper.api.identity.v1.agent_service_pb2 import IssueTicketResponse
from bedkeeper.api.identity.v1.identity_service_pb2 import FEATURE_BEDS
from bedkeeper.transport.connection import Connection
from bedkeeper.transport.target import find_target
from bedkeeper.transport.tickets import Tickets
from bedkeeper_agent import own_keys
from bedkeeper_agent.hub_presence import HubPresence
from bedkeeper_agent.joining import Membership
from bedkeeper_agent.state import StateFolder
from bedkeeper_common import server
from bedkeeper_common.auth import Authenticator
from bedkeeper_common.callers import Service, Users, allow
from bedkeeper_common.ports import Ports
from bedkeeper_common.settings import ServerSettings
from tests.support.hub import running_hub
from tests.support.joined import an_endpoint, join


@pytest.fixture
async def hub(migrated_url):
    async with running_hub(migrated_url, Service.LEASES, Service.INVENTORY, Service.ORCHESTRATOR) as hub:
        yield hub


class Recorder:
    """Serves every RPC with an empty answer."""

    def __init__(self):
        self.callers = []

    def __getattr__(self, _):
        @allow(Users.ALL)
        async def record(_, caller):
            self.callers.append(caller)
            return logins.ListSessionEventsResponse()

        return record


@asynccontextmanager
async def serving_as(hub, folder, port, *, registers_its_certificate=True):
    with (state := StateFolder(folder)).owned():
        certificate = own_keys.certificate(state)
    own = {"certificate": certificate} if registers_its_certificate else {}
    agent, recorder = await join(hub, "rack-1", an_endpoint(grpc_port=port, **own)), Recorder()

    async def fetch(_):
        return (await agent.identity.GetTrust()).trust

    authenticator = Authenticator(fetch, agent_id=agent.agent_id)
    app = server.App({logins.DESCRIPTOR.services_by_name["LoginService"]: recorder}, authenticator)
    async with server.serving(app, ServerSettings(listen=f"127.0.0.1:{port}", tls_cert=state.tls, tls_key=state.tls)):
        yield recorder.callers, authenticator


async def test_a_client_follows_a_name_to_its_new_host_and_talks_to_no_other_certificate(hub, alice, tmp_path):
    target = find_target(hub.addresses[Service.ORCHESTRATOR], alice.token, "", False)
    connection = Connection(target, timedelta(seconds=30))

    def call():
        request = logins.ListSessionEventsRequest()
        return asyncio.to_thread(connection.call, request, logins.ListSessionEventsResponse, agent="rack-1")

    with Ports() as ports:
        port = ports.any()
        for host in ("first", "second"):
            async with serving_as(hub, tmp_path / host, port) as (callers, _):
                await call()
                await call()
            assert [caller.name for caller in callers] == ["alice", "alice"]
            assert callers[0].ticket == callers[1].ticket != alice.token
        connection.retry_for = timedelta(seconds=0.5)
        async with serving_as(hub, tmp_path / "third", port, registers_its_certificate=False) as (callers, _):
            with pytest.raises(errors.Unavailable, match=f"the agent rack-1 at 127.0.0.1:{port}"):
                await call()
        assert callers == []
        connection.retry_for = timedelta(seconds=30)
        async with serving_as(hub, tmp_path / "fourth", port) as (_, authenticator):
            await call()
            await hub.admin.identity.RevokeTokens(user="alice")
            await authenticator.refresh()
            with pytest.raises(errors.Unauthenticated, match="revoked"):
                await call()
    connection.close()


def test_a_ticket_is_renewed_at_half_its_life_and_used_to_its_end_while_identity_is_down():
    def issue(_):
        if is_down:
            raise errors.Unavailable("down")
        return IssueTicketResponse(ticket=f"from {now}", lifetime=timedelta(seconds=600))

    tickets, used = Tickets(issue, lambda: now), []
    for now, is_down in ((0, False), (299, False), (300, False), (899, True)):  # noqa: B007 (the functions read them)
        used.append(tickets.get("rack-1").ticket)
    assert used == ["from 0", "from 0", "from 300", "from 300"]
    now = 900
    with pytest.raises(errors.Unavailable):
        tickets.get("rack-1")


async def test_a_revocation_that_an_agent_could_not_store_is_stored_later_and_outlasts_a_restart(hub, alice, tmp_path):
    agent, token_id = await join(hub, "rack-1"), (await alice.identity.WhoAmI()).token_info.token_id
    own = {"name": "rack-1", "agent_id": agent.agent_id, "secret": agent.secret.hex(), "ca_file": "", "insecure": False}
    membership = Membership(orchestrator_address=hub.addresses[Service.ORCHESTRATOR], **own)
    with (state := StateFolder(tmp_path)).owned():
        async with AsyncExitStack() as stack:
            await (presence := HubPresence(state, membership, an_endpoint())).open(stack)
            with patch("bedkeeper_agent.hub_presence.write_durably", side_effect=OSError("The disk is full.")):
                await hub.admin.identity.RevokeTokens(user="alice")
                await presence.authenticator.refresh()
            await presence.authenticator.refresh()
        async with (restarted := HubPresence(state, membership, an_endpoint())).orchestrator:
            assert "revoked" in restarted.authenticator.why_not(token_id, "alice", FEATURE_BEDS)
