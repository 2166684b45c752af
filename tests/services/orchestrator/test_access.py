"""Who may call what, over every RPC that the protos have."""

import logging
from datetime import UTC, datetime, timedelta
from uuid import uuid4

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from google.protobuf import descriptor_pool

from bedkeeper import errors
from bedkeeper_common import tokens
from bedkeeper_common.callers import Caller, Service
from tests.support.booking import LAB, book, change, publish
from tests.support.hub import APIS, Actor, running_hub
from tests.support.waiting import eventually

RPCS = [
    (attribute, method)
    for attribute, (_, name) in APIS.items()
    for method in descriptor_pool.Default().FindServiceByName(name).methods
    # These take an agent's secret or sign someone in, and read no token.
    if method.name not in ("JoinAgent", "AnnounceAgent") and (attribute != "sign_in" or method.name == "LinkAccount")
]


@pytest.fixture
async def hub(migrated_url):
    services = (Service.LEASES, Service.INVENTORY, Service.GATEWAY_ADAPTER, Service.DISPATCH, Service.ORCHESTRATOR)
    async with running_hub(migrated_url, *services) as hub:
        await publish(hub, LAB)
        yield hub


OPEN_TO_EVERY_USER = {"ListChanges", "ListRefusals", "GetEndpoints", "WhoAmI", "ListTokens", "RevokeTokens"}
FOR_ADMINS = {
    *(
        "CreateUser",
        "UpdateUser",
        "ListUsers",
        "IssueToken",
        "ForceReleaseLease",
        "AuditLeases",
        "FreezeKeys",
        "ReopenLab",
        "PruneHistory",
        "DisposeJob",
        "CertifyJob",
        "ConnectGateway",
        "AddAgent",
        "ListAgents",
        "RemoveAgent",
        "LinkAccount",
    ),
    *("PutDestination", "ListDestinations", "TestDestination", "RemoveDestination"),
    *(method.name for attribute, method in RPCS if attribute == "documents"),
}
FOR_SERVICES = {
    *("CoverNewKeys", "SetUnits", "ListUnitWork", "ClaimKeys", "EndClaim", "RequestCheck", "ReportKeys"),
    *("CreateReservation", "ListDueReservations", "MarkReservationLate", "ReadSchedules"),
    *("GetTrust", "PutAlternatives", "AbandonLease", "PinKeys", "UnpinKeys", "CheckOrder", "CreateJob", "CallTool"),
    *("CheckPin", "GetAbsentAgents", "PrepareForStop", "SetPolicy"),
    *(method.name for attribute, method in RPCS if attribute == "beds"),
}


async def outcome(actor, attribute, method):
    try:
        call = getattr(getattr(actor, attribute), method.name)()
        answer = await (anext(call) if method.server_streaming else call)
    except errors.BedkeeperError as error:
        return error.reason, error.message
    return "empty" if answer.ByteSize() == 0 else answer


async def test_the_unassigned_and_non_admins_get_one_answer_or_an_empty_list(hub, alice):
    await book(alice, "bed-a")
    nobody = await hub.add_user("nobody", features=[])
    refusals = set()
    for attribute, method in RPCS:
        barred = [] if method.name in OPEN_TO_EVERY_USER else [nobody]
        if method.name in FOR_ADMINS or (method.name in FOR_SERVICES and attribute != "orchestrator"):
            barred.append(alice)
        for actor in barred:
            answer = await outcome(actor, attribute, method)
            if method.name.startswith("List") and attribute != "beds" and method.name != "ListJobFiles":
                assert answer == "empty", method.name
            else:
                refusals.add(answer)
    assert [reason for reason, _ in refusals] == ["NOT_AVAILABLE_TO_YOU"]


async def test_another_user_s_run_looks_the_same_as_none(hub, alice, bob):
    run = (await book(alice, "bed-a")).run
    for run_id in (run.run_id, str(uuid4())):
        for read in (bob.orchestrator.GetRun, bob.orchestrator.ReplayRun):
            with pytest.raises(errors.NotAvailableToYou):
                await read(run_id=run_id)
    assert not (await bob.orchestrator.ListRuns(owner="alice")).runs
    assert not (await bob.orchestrator.GetBed(bed="bed-a")).trace_ids
    assert (await hub.admin.orchestrator.GetBed(bed="bed-a")).trace_ids == {run.run_id: run.trace_id}


async def test_missing_forged_expired_and_revoked_tokens_are_refused_everywhere(hub, alice, bob):
    claims = tokens.Claims(Caller(hub.admin.user, token_id="x"), datetime.now(UTC) + timedelta(days=1))
    forged = tokens.sign(claims, key_id=tokens.key_id_of(alice.token), key=Ed25519PrivateKey.generate())
    expired = await hub.admin.identity.IssueToken(user="alice", lifetime=timedelta(seconds=1))
    await hub.admin.identity.RevokeTokens(user="bob")
    await hub.refresh_trust()
    await eventually(lambda: datetime.now(UTC) > expired.token_info.expires_at.ToDatetime(UTC))
    for token, words in (("", "No token"), (forged, "not issued"), (expired.token, "expired"), (bob.token, "revoked")):
        for attribute, method in RPCS:
            reason, message = await outcome(hub.with_token(token), attribute, method)
            assert (reason, words in message) == ("UNAUTHENTICATED", True), method.name


async def test_a_user_cannot_act_for_another(hub, alice):
    impostor = Actor(hub.channels, alice.token, hub.admin.user, acts_for_user=True)
    with pytest.raises(errors.NotAvailableToYou):
        await impostor.documents.GetDocument(reference="beds")


async def test_a_service_is_accepted_only_on_the_methods_it_needs(hub):
    await book(hub.admin, "bed-a")
    inventory = await hub.service(Service.INVENTORY, hub.admin)
    accepted = {
        method.name
        for attribute, method in RPCS
        if (answer := await outcome(inventory, attribute, method)) != "empty"
        and not (isinstance(answer, tuple) and answer[0] == "NOT_AVAILABLE_TO_YOU")
    }
    assert accepted == {"GetTrust", "ListKeys", "SetPolicy", "SetUnits"}


async def test_no_answer_to_a_user_holds_a_fencing_token(hub, alice, sql):
    token = 987654321
    await sql.execute("INSERT INTO leases.keys (key, token) VALUES ('bed/bed-d/lb0', $1)", token * 10)
    booked = await book(hub.admin, "bed-d")
    lease_id = booked.lease.lease_id
    answers = [
        booked,
        await change(hub.admin, extend={"lease_id": lease_id}),
        await hub.admin.leases.CheckFence(lease_id=lease_id),
        await hub.admin.orchestrator.GetBed(bed="bed-d"),
        await hub.admin.orchestrator.GetRun(run_id=booked.run.run_id),
        *[await outcome(hub.admin, attribute, method) for attribute, method in RPCS if method.name.startswith("List")],
    ]
    dispatch = await hub.service(Service.DISPATCH, hub.admin)
    assert str(token) in str(await dispatch.leases.CheckFence(lease_id=lease_id))
    assert str(token) not in str(answers)


async def test_each_call_logs_one_line_without_its_arguments(alice, caplog):
    with caplog.at_level(logging.INFO, "bedkeeper"), pytest.raises(errors.NotFound) as refusal:
        await book(alice, "secret-bed")
    lines = [record.fields for record in caplog.records if record.fields.get("caller") == "alice"]
    assert [(line["method"], line["via"], line["outcome"]) for line in lines] == [
        ("BedService/PlanBooking", "orchestrator", "NOT_FOUND"),
        ("OrchestratorService/StartRun", None, "NOT_FOUND"),
    ]
    assert {line["trace_id"] for line in lines} == {refusal.value.metadata["trace_id"]}
    assert all(line["duration_ms"] > 0 and line["arguments_size"] > 0 and line["arguments_digest"] for line in lines)
    assert "secret" not in str(lines)
    assert alice.token not in str(lines)
