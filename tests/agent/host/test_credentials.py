"""An agent's token and a ticket are useless anywhere else, by every RPC that the servers say they have."""

import grpc
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from bedkeeper.api.identity.v1.agent_service_pb2 import IssueTicketRequest, IssueTicketResponse
from bedkeeper.api.identity.v1.identity_service_pb2 import ROLE_ADMIN, User
from bedkeeper.contract.statuses import from_rpc_error
from bedkeeper.transport.channels import Transport, agent_channel
from bedkeeper_common.callers import ON_BEHALF_OF
from bedkeeper_launcher.plan import HUB_SERVICES
from tests.support.agent import running_agent

# They take no token at all.
BY_SECRET = {"AgentService/JoinAgent", "AgentService/AnnounceAgent"}
SIGNING_IN = {
    f"SignInService/{name}"
    for name in (
        "GetSignInOptions",
        "StartDeviceSignIn",
        "FinishDeviceSignIn",
        "StartBrowserSignIn",
        "FinishBrowserSignIn",
        "ExchangeIdToken",
        "RefreshSignIn",
        "EndSignIn",
    )
}


def outcomes(channel, credential):
    """The reason that each RPC gives to the bearer, who also claims to act for an admin."""
    reflected = ProtoReflectionDescriptorDatabase(channel)
    admin = User(name="admin", role=ROLE_ADMIN).SerializeToString()
    metadata = (("authorization", f"Bearer {credential}"), (ON_BEHALF_OF, admin))
    found, pool = {}, DescriptorPool(reflected)
    for name in (name for name in reflected.get_services() if name.startswith("bedkeeper.")):
        service = pool.FindServiceByName(name)
        for method in service.methods:
            call = channel.unary_stream(f"/{name}/{method.name}")(b"", metadata=metadata, timeout=30)
            try:
                next(call)
                reason = "OK"
            except grpc.RpcError as failure:
                reason = from_rpc_error(failure, peer=name, changes=False).reason
            call.cancel()
            found[f"{service.name}/{method.name}"] = reason
    return found


def ticket_for(lab, agent):
    with lab.admin.client() as admin:
        return admin._connection.call(IssueTicketRequest(agent=agent), IssueTicketResponse).ticket


def test_the_hub_takes_no_ticket_and_an_agents_token_only_for_trust_and_the_lab_host_service(lab):
    token, ticket = (lab.agent.state / "identity/token").read_text(), ticket_for(lab, "rack-1")
    by_token, by_ticket = {}, {}
    for service in HUB_SERVICES:
        with Transport().channel(lab.service(service).environ()["BEDKEEPER_LISTEN"]) as channel:
            by_token |= outcomes(channel, token)
            by_ticket |= outcomes(channel, ticket)
    for name in SIGNING_IN:  # These ignore the bearer too.
        assert by_token.pop(name) == by_ticket.pop(name)
    assert {"LeaseService/AcquireLease", "DocumentService/GetDocument", "AgentService/IssueTicket"} <= by_token.keys()
    assert {name for name, reason in by_ticket.items() if reason != "UNAUTHENTICATED"} == BY_SECRET
    admitted = {name for name, reason in by_token.items() if reason != "NOT_AVAILABLE_TO_YOU"}
    assert {name for name in admitted if not name.startswith("LabHostService/")} == {
        "IdentityService/GetTrust",
        *BY_SECRET,
    }
    assert {by_token[name] for name in BY_SECRET} == {"INVALID_ARGUMENT"}


def test_an_agent_takes_only_its_own_tickets(lab):
    token = (lab.agent.state / "identity/token").read_text()
    with running_agent(lab, "rack-5") as other, agent_channel(other.record.endpoint) as channel:
        for credential in (token, ticket_for(lab, "rack-1"), lab.admin.env["BEDKEEPER_TOKEN"]):
            assert set(outcomes(channel, credential).values()) == {"UNAUTHENTICATED"}
        assert "UNAUTHENTICATED" not in outcomes(channel, ticket_for(lab, "rack-5")).values()
