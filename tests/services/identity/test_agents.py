"""Join codes, agents' tokens and tickets."""

import asyncio
import secrets
from datetime import timedelta
from functools import partial

import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from bedkeeper import errors
from bedkeeper.api.identity.v1 import agent_service_pb2 as api
from bedkeeper.api.identity.v1.identity_service_pb2 import FEATURE_BEDS, FEATURE_JOBS, ROLE_ADMIN, Assignment, User
from bedkeeper_common import tokens
from bedkeeper_common.auth import Authenticator
from bedkeeper_common.callers import ON_BEHALF_OF, Service
from bedkeeper_common.cleaning import run_chore
from bedkeeper_common.database import connect
from bedkeeper_common.peers import Peer
from bedkeeper_common.settings import DatabaseSettings, PeerSettings
from bedkeeper_common.tickets import AgentTickets
from bedkeeper_identity import agents, bootstrap, signing_keys, trust
from tests.support.hub import running_hub
from tests.support.joined import an_endpoint, announce, invite, join


@pytest.fixture
async def hub(migrated_url):
    async with running_hub(migrated_url, misses_silent_agents=True) as hub:
        yield hub


async def spend(hub, code, secret=None, **endpoint):
    request = api.JoinAgentRequest(
        code_secret=code, agent_secret=secret or secrets.token_bytes(32), endpoint=an_endpoint(**endpoint)
    )
    return (await hub.with_token("").agents.JoinAgent(request)).agent


async def authenticator_of(agent):
    async def fetch(_):
        return (await agent.identity.GetTrust()).trust

    return Authenticator(fetch, await fetch(0), agent_id=agent.agent_id)


def bearer(token):
    return {"authorization": f"Bearer {token}"}


async def test_of_hosts_that_race_for_a_code_one_joins_and_only_that_one_may_repeat(hub, sql):
    code, hosts = await invite(hub, " Rack-1 "), [secrets.token_bytes(32) for _ in range(6)]
    outcomes = await asyncio.gather(*(spend(hub, code, secret) for secret in hosts), return_exceptions=True)
    [(winner, joined)] = [each for each in zip(hosts, outcomes, strict=True) if isinstance(each[1], api.Agent)]
    assert sum("works only once" in str(each) for each in outcomes) == 5
    await sql.execute("UPDATE identity.agents SET code_expires_at = now()")
    assert (joined.name, await spend(hub, code, winner)) == ("rack-1", joined)
    stored = str(await sql.fetch("SELECT a::text FROM identity.agents a"))
    assert code.hex() not in stored
    assert winner.hex() not in stored
    await hub.admin.agents.RemoveAgent(name="rack-1")
    with pytest.raises(errors.Unauthenticated, match="admin removed the agent"):
        await spend(hub, code, winner)


async def test_a_code_that_is_expired_withdrawn_replaced_or_made_up_says_so(hub, sql):
    expired = await invite(hub, "late")
    await sql.execute("UPDATE identity.agents SET code_expires_at = now()")
    withdrawn, replaced, _ = await invite(hub, "gone"), await invite(hub, "twice"), await invite(hub, "twice")
    await hub.admin.agents.RemoveAgent(name="gone")
    for code, words in (
        (expired, "has expired"),
        (withdrawn, "admin removed"),
        (replaced, "a newer code"),
        (bytes(32), "no record"),
    ):
        with pytest.raises(errors.Unauthenticated, match=words):
            await spend(hub, code)
    listed = (await hub.admin.agents.ListAgents()).agents
    assert [(each.name, each.state) for each in listed] == [("twice", api.AGENT_STATE_INVITED)]
    with pytest.raises(errors.NotFound, match="has not joined yet"):
        await hub.admin.agents.IssueTicket(agent="twice")


async def test_bad_input_is_refused_and_spends_no_code(hub, alice):
    code = await invite(hub, "rack-1")
    for endpoint in (
        {"host": "a\n  ProxyCommand x"},
        {"host": "-oProxyCommand=x"},
        {"host": "0.0.0.0"},
        {"host": "rack:22"},
        {"host": "fe80::1%a b"},
        {"ssh_port": 0},
        {"https_port": 70000},
        {"certificate": "x"},
        {"ssh_host_key": "ssh-ed25519 AAAA\n* ssh-ed25519 BBBB"},
    ):
        with pytest.raises(errors.InvalidArgument):
            await spend(hub, code, **endpoint)
    for name in ("", "a b", "a:b", "x" * 65, "\u212a"):
        with pytest.raises(errors.InvalidArgument, match="cannot name an agent"):
            await invite(hub, name)
    with pytest.raises(errors.LimitExceeded):
        await invite(hub, "rack-2", code_lifetime=timedelta(days=31))
    for refused in (alice.agents.AddAgent, alice.agents.RemoveAgent):
        with pytest.raises(errors.NotAvailableToYou):
            await refused(name="rack-1")
    assert not (await alice.agents.ListAgents()).agents
    assert (await spend(hub, code, host="2001:db8::1")).endpoint.host == "2001:db8::1"


async def test_a_new_host_takes_the_name_and_the_old_one_ends_only_then(hub, alice):
    old = await join(hub, "rack-1")
    for_old = (await alice.agents.IssueTicket(agent="rack-1")).ticket
    await invite(hub, "rack-1")
    [listed] = (await hub.admin.agents.ListAgents()).agents
    assert (listed.state, listed.HasField("code_expires_at")) == (api.AGENT_STATE_PRESENT, True)
    assert await announce(hub, old.secret) == old.token
    new = await join(hub, "rack-1", an_endpoint(host="new.example"))
    await hub.refresh_trust()
    with pytest.raises(errors.Unauthenticated, match=r"the host at new\.example joined under its name"):
        await announce(hub, old.secret)
    with pytest.raises(errors.Unauthenticated, match="revoked"):
        await old.identity.GetTrust()
    with pytest.raises(errors.Unauthenticated, match="issued for it"):
        await (await authenticator_of(new)).authenticate(bearer(for_old))


async def test_a_token_is_renewed_at_half_its_life_and_after_any_time_away_or_a_retired_key(hub, sql):
    agent = await join(hub, "rack-1")
    version = (await agent.identity.GetTrust()).trust.version
    assert await announce(hub, agent.secret) == agent.token
    assert not (await agent.identity.GetTrust(known_version=version)).HasField("trust")
    seen = {agent.token}
    for left in ("14 days", "-60 days"):
        await sql.execute(f"UPDATE identity.tokens SET expires_at = now() + '{left}' WHERE agent_id IS NOT NULL")
        seen.add(await announce(hub, agent.secret))
    change = partial(bootstrap.changing_trust, DatabaseSettings(database_url=hub.database_url))
    await change(trust.add_signing_key)
    _, old_key = await change(signing_keys.trusted)
    assert "agent:rack-1" not in old_key.needed_by
    await change(partial(signing_keys.retire, key_id=old_key.key_id, force=True))
    seen.add(latest := await announce(hub, agent.secret))
    assert len(seen) == 4
    assert (await hub.with_token(latest).identity.GetTrust()).trust.public_keys.keys() == {tokens.key_id_of(latest)}


async def test_an_agent_that_a_restore_has_lost_is_told_so(hub, sql):
    agent = await join(hub, "rack-1")
    await sql.execute("DELETE FROM identity.agents")
    with pytest.raises(errors.Unauthenticated, match="after a restore"):
        await announce(hub, agent.secret)


async def test_a_silent_agent_is_absent_in_the_list_and_the_metric_and_is_never_cleaned_away(hub, sql):
    for name in ("a", "b", "c"):
        await join(hub, name)
    await hub.admin.agents.RemoveAgent(name="c")
    await invite(hub, "d")
    await sql.execute("UPDATE identity.agents SET last_seen_at = now() - interval '31 s' WHERE name = 'b'")
    [metric] = await hub.apps[Service.IDENTITY].read_state()
    assert {sample.labels["agent"]: sample.value for sample in metric.samples} == {"a": 0, "b": 1}
    await sql.execute("UPDATE identity.agents SET ended_at = ended_at - interval '91 d', code_expires_at = 'epoch'")
    async with connect(DatabaseSettings(database_url=hub.database_url), Service.IDENTITY) as database:
        assert await run_chore(partial(agents.delete_ended, database)) == 2
    first = await hub.admin.agents.ListAgents(page_size=1)
    second = await hub.admin.agents.ListAgents(page_token=first.next_page_token)
    assert [each.state for each in (*first.agents, *second.agents)] == [api.AGENT_STATE_PRESENT, api.AGENT_STATE_ABSENT]
    assert (await hub.admin.agents.ListAgents(only_absent=True, page_size=1)).agents == second.agents


async def test_an_outage_of_the_hub_makes_no_agent_absent_and_brings_none_back(hub, sql):
    async def absent():
        return set((await inventory.agents.GetAbsentAgents()).last_seen_at)

    inventory = await hub.service(Service.INVENTORY)
    await hub.refresh_trust()
    for name in ("alive", "dead", "removed", "replaced", "replaced"):
        await join(hub, name)
    await hub.admin.agents.RemoveAgent(name="removed")
    async with sql.transaction():
        await sql.execute("UPDATE identity.listening SET noted_at = now() - interval '1 h'")
        await sql.execute("UPDATE identity.agents SET last_seen_at = now() - interval '1 h 9 s'")
        await sql.execute("UPDATE identity.agents SET last_seen_at = now() - interval '2 h' WHERE name = 'dead'")
    assert await absent() == {"dead", "removed"}
    async with connect(DatabaseSettings(database_url=hub.database_url), Service.IDENTITY) as database:
        await run_chore(partial(agents.note_listening, database))
    assert await absent() == {"dead", "removed"}
    await sql.execute("UPDATE identity.agents SET excused_at = excused_at - interval '31 s'")
    assert await absent() == {"alive", "dead", "removed", "replaced"}


async def test_a_ticket_is_good_on_one_agent_with_the_users_present_rights_until_their_token_ends(hub, alice):
    one, other = await join(hub, "rack-1"), await join(hub, "rack-2")
    at_one, at_other = await authenticator_of(one), await authenticator_of(other)
    issued = await alice.agents.IssueTicket(agent="RACK-1")
    assert timedelta(minutes=9) < issued.lifetime.ToTimedelta() <= timedelta(minutes=10)
    caller, token_id = (
        await at_one.authenticate(bearer(issued.ticket)),
        (await alice.identity.WhoAmI()).token_info.token_id,
    )
    assert (caller.name, caller.token_id, caller.user.features) == ("alice", token_id, [FEATURE_BEDS, FEATURE_JOBS])
    for refused in (issued.ticket, alice.token, hub.admin.token, one.token, other.token):
        with pytest.raises(errors.Unauthenticated, match="issued for it"):
            await at_other.authenticate(bearer(refused))

    at_hub = hub.apps[Service.IDENTITY].authenticator
    shown_by_one, shown_by_other = [await at_hub.authenticate(bearer(each.token)) for each in (one, other)]
    assert (await at_hub.ticket_holder(issued.ticket, shown_by_one)).name == "alice"
    for shown, by in ((issued.ticket, shown_by_other), (alice.token, shown_by_one), (alice.token, caller)):
        with pytest.raises((errors.Unauthenticated, errors.NotAvailableToYou)):
            await at_hub.ticket_holder(shown, by)

    await hub.admin.identity.UpdateUser(name="alice", assignment=Assignment())
    await asyncio.gather(at_one.refresh(), hub.refresh_trust())
    assert not (await at_one.authenticate(bearer(issued.ticket))).has(FEATURE_BEDS)
    with pytest.raises(errors.NotAvailableToYou):
        await alice.agents.IssueTicket(agent="rack-1")
    await alice.identity.RevokeTokens(token_id=token_id)
    await at_one.refresh()
    with pytest.raises(errors.Unauthenticated, match="revoked"):
        await at_one.authenticate(bearer(issued.ticket))

    brief = await hub.admin.identity.CreateUser(name="brief", token_lifetime=timedelta(minutes=2))
    ticket = (await hub.with_token(brief.token).agents.IssueTicket(agent="rack-1")).ticket
    assert jwt.decode(ticket, options={"verify_signature": False})["exp"] == brief.token_info.expires_at.seconds


async def test_neither_a_services_ticket_nor_the_trust_lets_an_agent_act_as_anyone(hub, alice):
    agent = await join(hub, "rack-1")
    at_agent, at_hub = await authenticator_of(agent), hub.apps[Service.IDENTITY].authenticator
    as_admin = {ON_BEHALF_OF: User(name="admin", role=ROLE_ADMIN).SerializeToString()}
    address, token = hub.addresses[Service.IDENTITY], (await hub.service(Service.DISPATCH)).token
    settings = PeerSettings(listen="127.0.0.1:0", identity_address=address, service_token=token)
    async with Peer(Service.IDENTITY, address, settings) as identity:
        tickets = AgentTickets(identity)
        for_alice = await tickets.get("rack-1", await at_hub.authenticate(bearer(alice.token)))
        own = await tickets.get("rack-1")
        assert await tickets.get("rack-1") is own
        tickets.forget("rack-1")
        assert await tickets.get("rack-1") is not own
    callers = [await at_agent.authenticate(bearer(each.ticket) | as_admin) for each in (for_alice, own)]
    assert [(each.name, each.actor) for each in callers] == [
        ("alice", "service:dispatch"),
        ("service:dispatch", "service:dispatch"),
    ]
    assert not (await at_hub.authenticate(bearer(agent.token) | as_admin)).user.name
    with pytest.raises(errors.NotAvailableToYou):
        await (await hub.service(Service.LEASES)).agents.IssueTicket(agent="rack-1")

    told = (await agent.identity.GetTrust()).trust
    [(key_id, public_key)] = told.public_keys.items()
    admins = tokens.verify(hub.admin.token, told.public_keys)
    assert admins.caller.token_id in told.valid_tokens.token_ids
    resigned = tokens.sign(admins, key_id=key_id, key=Ed25519PrivateKey.from_private_bytes(public_key))
    for made_up in (resigned, admins.caller.token_id):
        with pytest.raises(errors.Unauthenticated):
            await hub.with_token(made_up).identity.WhoAmI()
    # As a replica of release 0.1.0 reads them, which must not take either for a user's token.
    for credential in (agent.token, for_alice.ticket):
        with pytest.raises(jwt.InvalidAudienceError):
            jwt.decode(credential, Ed25519PublicKey.from_public_bytes(public_key), ["EdDSA"], issuer="bedkeeper")
