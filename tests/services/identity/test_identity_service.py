import asyncio
from datetime import UTC, datetime, timedelta

import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from bedkeeper import errors
from bedkeeper.api.identity.v1 import identity_service_pb2 as api
from bedkeeper_common import tokens
from bedkeeper_common.callers import Caller, Service
from bedkeeper_common.settings import DatabaseSettings
from bedkeeper_identity import bootstrap
from tests.support.hub import Actor, running_hub


@pytest.fixture
async def hub(migrated_url):
    async with running_hub(migrated_url) as hub:
        yield hub


async def test_a_new_user_gets_beds_and_jobs_and_a_token_for_ninety_days(hub):
    created = await hub.admin.identity.CreateUser(name=" Ada ")
    me = await hub.with_token(created.token).identity.WhoAmI()
    assert (me.user.name, me.user.role) == ("ada", api.ROLE_USER)
    assert me.user.features == [api.FEATURE_BEDS, api.FEATURE_JOBS]
    assert (me.token_info.expires_at - me.token_info.issued_at + timedelta(seconds=1)).days == 90


@pytest.mark.parametrize("name", ["", "service:leases", "a b", "-x", "é", "\u212a", "x" * 65, "a\0"])
async def test_a_name_that_could_pass_for_something_else_is_refused(hub, name):
    with pytest.raises(errors.InvalidArgument, match="is not a user name"):
        await hub.admin.identity.CreateUser(name=name)


async def test_a_name_is_taken_in_any_letter_case(hub):
    await hub.add_user("ada")
    with pytest.raises(errors.AlreadyExists):
        await hub.add_user("ADA")


async def test_simultaneous_repeats_get_one_token_and_it_is_not_stored(hub):
    answers = await asyncio.gather(*(hub.admin.identity.CreateUser(name="ada", request_id="r") for _ in range(5)))
    [token] = {answer.token for answer in answers}
    assert len((await hub.admin.identity.ListTokens(user="ada")).tokens) == 1
    assert token.encode() not in await (await hub.sql()).fetchval("SELECT answer FROM identity.requests")
    with pytest.raises(errors.RequestIdReused):
        await hub.admin.identity.CreateUser(name="grace", request_id="r")


async def test_missing_forged_unsigned_and_expired_tokens_are_refused(hub):
    [(key_id, private_key)] = await (await hub.sql()).fetch("SELECT key_id, private_key FROM identity.signing_keys")
    admin = Caller(hub.admin.user, token_id="t")
    tomorrow, yesterday = (datetime.now(UTC) + timedelta(days=days) for days in (1, -1))
    claims = jwt.decode(hub.admin.token, options={"verify_signature": False})
    cases = {
        "": "No token",
        "nonsense": "not issued by this lab",
        jwt.encode(claims, None, algorithm="none", headers={"kid": key_id}): "not issued by this lab",
        tokens.sign(tokens.Claims(admin, tomorrow), key_id=key_id, key=Ed25519PrivateKey.generate()): "not issued",
        tokens.sign(tokens.Claims(admin, tomorrow), key_id="other", key=Ed25519PrivateKey.generate()): "not issued",
        tokens.sign(
            tokens.Claims(admin, yesterday), key_id=key_id, key=Ed25519PrivateKey.from_private_bytes(private_key)
        ): "expired",
    }
    for token, cause in cases.items():
        with pytest.raises(errors.Unauthenticated, match=cause):
            await hub.with_token(token).identity.ListUsers()


async def test_tokens_are_revoked_one_by_one(hub):
    first = await hub.add_user("ada")
    second = await hub.admin.identity.IssueToken(user="ada")
    await first.identity.RevokeTokens(token_id=second.token_info.token_id)
    await hub.refresh_trust()
    with pytest.raises(errors.Unauthenticated, match="revoked"):
        await hub.with_token(second.token).identity.WhoAmI()
    listed = (await first.identity.ListTokens()).tokens
    assert [info.HasField("revoked_at") for info in listed] == [False, True]


async def test_a_user_learns_and_changes_nothing_of_other_users(hub):
    ada, grace = await hub.add_user("ada"), await hub.add_user("grace")
    token_id = (await grace.identity.WhoAmI()).token_info.token_id
    refusals = set()
    for call in (
        ada.identity.RevokeTokens(token_id=token_id),
        ada.identity.RevokeTokens(user="grace"),
        ada.identity.RevokeTokens(user="nobody"),
        ada.identity.IssueToken(user="ada"),
        ada.identity.CreateUser(name="grace"),
        ada.identity.UpdateUser(name="ada", role=api.ROLE_ADMIN),
        ada.identity.GetTrust(),
    ):
        with pytest.raises(errors.NotAvailableToYou) as refusal:
            await call
        refusals.add(refusal.value.message)
    assert len(refusals) == 1
    assert not (await ada.identity.ListUsers()).users
    assert not (await ada.identity.ListTokens(user="grace")).tokens
    assert not (await grace.identity.WhoAmI()).token_info.HasField("revoked_at")


async def test_a_user_cannot_claim_to_act_for_another(hub):
    ada = await hub.add_user("ada")
    posing = Actor(hub.channels, ada.token, hub.admin.user, acts_for_user=True)
    assert (await posing.identity.WhoAmI()).user.name == "ada"


async def test_changed_rights_apply_to_existing_tokens(hub):
    ada = await hub.add_user("ada", admin=True)
    assert (await ada.identity.ListUsers()).users
    changed = await hub.admin.identity.UpdateUser(name="ada", role=api.ROLE_USER, priority_ceiling=3)
    await hub.refresh_trust()
    assert not (await ada.identity.ListUsers()).users
    assert (changed.user.features, changed.user.priority_ceiling) == (ada.user.features, 3)


async def test_users_come_in_pages(hub):
    for name in ("c", "b"):
        await hub.add_user(name)
    first = await hub.admin.identity.ListUsers(page_size=2)
    rest = await hub.admin.identity.ListUsers(page_token=first.next_page_token)
    assert [user.name for user in [*first.users, *rest.users]] == ["admin", "b", "c"]
    with pytest.raises(errors.InvalidArgument, match="another list"):
        await hub.admin.identity.ListTokens(page_token=first.next_page_token)


async def test_a_demoted_and_revoked_admin_is_recovered_from_the_database(hub):
    await hub.admin.identity.UpdateUser(name="admin", role=api.ROLE_USER)
    await hub.admin.identity.RevokeTokens(user="admin")
    await hub.refresh_trust()
    token = await bootstrap.admin_token(DatabaseSettings(database_url=hub.database_url))
    assert (await hub.with_token(token).identity.ListUsers()).users


async def test_a_service_keeps_its_token_until_it_is_revoked(hub):
    settings = DatabaseSettings(database_url=hub.database_url)
    token = await bootstrap.service_token(settings, Service.LEASES)
    assert await bootstrap.service_token(settings, Service.LEASES) == token
    with pytest.raises(errors.NotAvailableToYou):
        await hub.with_token(token).identity.CreateUser(name="ada")
    await hub.admin.identity.RevokeTokens(user="service:leases")
    assert await bootstrap.service_token(settings, Service.LEASES) != token


async def test_teams_are_set_whole_and_outlast_other_changes(hub):
    identity = hub.admin.identity
    created = await identity.CreateUser(name="ada", teams=[" QA ", "dev", "qa"])
    assert created.user.teams == ["dev", "qa"]
    assert (await identity.UpdateUser(name="ada", priority_ceiling=3)).user.teams == ["dev", "qa"]
    with pytest.raises(errors.InvalidArgument, match="is not a team name"):
        await identity.UpdateUser(name="ada", teams={"names": ["sales", "*"]})
    longest = [f"{number:064}" for number in range(33)]
    with pytest.raises(errors.LimitExceeded, match="at most 32 teams"):
        await identity.UpdateUser(name="ada", teams={"names": longest})
    await identity.UpdateUser(name="ada", teams={"names": longest[:32]})
    ada = hub.with_token((await identity.IssueToken(user="ada")).token)
    assert (await ada.identity.WhoAmI()).user.teams == longest[:32]
    await identity.UpdateUser(name="ada", teams={})
    assert not (await ada.identity.WhoAmI()).user.teams
