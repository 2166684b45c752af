"""Signing in, against a real provider."""

import asyncio
import re
import subprocess
import sys
import time
from datetime import UTC, datetime, timedelta

import jwt
import pytest
import yaml
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

from bedkeeper.api.identity.v1 import identity_service_pb2 as api
from bedkeeper.errors import (
    AlreadyExists,
    InvalidArgument,
    LimitExceeded,
    NotAvailableToYou,
    NotFound,
    Unauthenticated,
    Unavailable,
)
from bedkeeper_common.callers import Service
from bedkeeper_common.http import serving_http
from bedkeeper_common.settings import ServerSettings
from bedkeeper_identity import trust
from bedkeeper_identity.sign_in import issuer, settings
from tests.support.certificates import self_signed
from tests.support.hub import Actor, running_hub
from tests.support.provider import running_provider
from tests.support.token_clock import expire_short_tokens
from tests.support.tools import ROOT
from tests.support.waiting import eventually


@pytest.fixture(scope="module")
def running():
    with running_provider() as provider:
        yield provider


@pytest.fixture
def provider(running, monkeypatch):
    monkeypatch.setattr(issuer, "_SHORTEST_FETCH_GAP", timedelta(0))
    monkeypatch.setattr(issuer, "_TIMEOUT", timedelta(minutes=5))
    running.control(fault=None, claimsInIdToken=False)
    running.set_account("id-1", "Dana", "firmware", "canteen")
    return running


@pytest.fixture
async def hub(migrated_url, provider, tmp_path):
    async with running_hub(migrated_url, sign_in_file=provider.sign_in_file(tmp_path)) as hub:
        yield hub


@pytest.fixture
def door(hub):
    return hub.with_token("").sign_in


async def replica(hub, file):
    channel = await hub.connect(await hub.start(Service.IDENTITY, sign_in_file=file))
    return Actor({Service.IDENTITY: channel}, "").sign_in


async def sign_in(door, provider, subject="id-1"):
    started = await door.StartDeviceSignIn()
    provider.approve(started.complete_url, subject)
    return (await door.FinishDeviceSignIn(attempt=started.attempt)).sign_in


async def refresh(door, signed):
    return (await door.RefreshSignIn(secret=signed.secret)).sign_in


async def who(hub, signed):
    await hub.refresh_trust()
    return (await hub.with_token(signed.token).identity.WhoAmI()).user


async def names(hub):
    return [user.name for user in (await hub.admin.identity.ListUsers()).users]


def days_left(signed):
    return round((signed.token_info.expires_at.ToDatetime(UTC) - datetime.now(UTC)) / timedelta(days=1), 2)


@pytest.mark.parametrize("is_public", [False, True])
async def test_a_terminal_signs_in_and_follows_the_groups_at_each_refresh(
    hub, door, provider, sql, tmp_path, is_public
):
    if is_public:
        provider.control(claimsInIdToken=True)
        door = await replica(hub, provider.sign_in_file(tmp_path, client_id="public-lab", client_secret=None))
    started = await door.StartDeviceSignIn()
    assert started.user_code in started.complete_url
    assert not (await door.FinishDeviceSignIn(attempt=started.attempt)).HasField("sign_in")
    provider.approve(started.complete_url, "id-1")
    first = (await door.FinishDeviceSignIn(attempt=started.attempt)).sign_in
    assert (await door.FinishDeviceSignIn(attempt=started.attempt)).sign_in.secret == first.secret  # A lost answer.
    features = [api.FEATURE_BEDS, api.FEATURE_JOBS]
    expected = api.User(name="dana", role=api.ROLE_USER, features=features, teams=["firmware"], revision=1)
    assert await who(hub, first) == expected
    claims = jwt.decode(first.token, options={"verify_signature": False})
    assert claims["exp"] <= time.time() + 900
    assert days_left(first) == 14
    assert first.secret not in await sql.fetchval("SELECT s::text FROM identity.sign_ins s")

    version = await sql.fetchval("SELECT version FROM identity.trust_version")
    await refresh(door, first)
    assert await sql.fetchval("SELECT version FROM identity.trust_version") == version

    provider.set_account("id-1", "renamed", "rf", "lab-admins")
    provider.control(rotate=True)
    new_key = await trust.add_signing_key(sql)
    second = await refresh(door, first)
    assert (second.user.name, second.user.role, second.user.teams) == ("dana", api.ROLE_ADMIN, ["rf"])
    assert second.token_info.token_id == first.token_info.token_id
    assert jwt.get_unverified_header(second.token)["kid"] == new_key
    assert await who(hub, first) == second.user

    elsewhere = await sign_in(door, provider)
    provider.set_account("id-1", "renamed", "canteen")
    with pytest.raises(Unauthenticated, match="no group"):
        await refresh(door, first)
    for ended in (second, elsewhere):
        with pytest.raises(Unauthenticated, match="revoked"):
            await who(hub, ended)
    newest, *_, oldest = changes = (await hub.admin.identity.ListChanges(user="dana")).changes
    assert {change.by for change in changes} == {f"provider:{provider.issuer}"}
    assert (oldest.after, newest.detail) == (expected, "no mapped group")
    last = next(change for change in changes if change.kind == api.CHANGE_KIND_USER_CHANGED)
    assert (last.before.role, last.after.role, last.after.features) == (api.ROLE_ADMIN, api.ROLE_USER, [])


async def test_only_a_definite_no_or_the_longest_life_ends_a_sign_in(hub, door, provider, sql, tmp_path):
    signed, other = await sign_in(door, provider), await replica(hub, provider.sign_in_file(tmp_path))
    # This provider ends a grant whose refresh token it sees twice.
    await asyncio.gather(*(refresh(each, signed) for each in [door, other] * 8))

    await sql.execute("UPDATE identity.tokens SET expires_at = now() + interval '2 days' WHERE subject = 'dana'")
    answers = [(503, ""), (200, "<html>"), (200, "[]"), (200, "{}"), (429, "{}"), (401, '{"error": "invalid_client"}')]
    for fault in ["drop", *({"status": status, "body": body} for status, body in answers)]:
        provider.control(fault=fault)
        assert days_left(during := await refresh(door, signed)) == 2
        with pytest.raises(Unavailable, match="cannot use the provider"):
            await door.StartDeviceSignIn()
    assert (await who(hub, during)).name == "dana"
    provider.control(fault=None)
    assert days_left(await refresh(door, signed)) == 14

    old, left = await sign_in(door, provider), await sign_in(door, provider)
    await sql.execute("UPDATE identity.tokens SET expires_at = now() WHERE token_id = $1", old.token_info.token_id)
    with pytest.raises(Unauthenticated, match="expired"):
        await refresh(door, old)
    for secret in (left.secret, left.secret, "unknown"):
        await door.EndSignIn(secret=secret)
    with pytest.raises(Unauthenticated, match="ended"):
        await refresh(door, left)

    provider.delete_account("id-1")
    with pytest.raises(Unauthenticated, match="invalid_grant"):
        await refresh(door, signed)
    with pytest.raises(Unauthenticated, match="revoked"):
        await who(hub, signed)


async def test_a_refresh_is_finished_after_its_caller_hangs_up(hub, door, provider):
    async def is_asked():
        return provider.control()

    async def has_new_team():
        return (await who(hub, signed)).teams == ["rf"]

    signed = await sign_in(door, provider)
    provider.set_account("id-1", "dana", "rf")
    provider.control(fault="hang")
    refreshing = asyncio.create_task(refresh(door, signed))
    await eventually(is_asked, "the hub to ask")
    refreshing.cancel()
    await who(hub, signed)
    provider.control(fault=None)
    await eventually(has_new_team, "the answer to be stored")
    assert days_left(await refresh(door, signed)) == 14


async def test_a_provider_that_hangs_is_waited_for_once_and_its_later_no_still_counts(hub, door, provider, monkeypatch):
    async def is_revoked():
        return (await hub.admin.identity.ListChanges(user="dana")).changes[0].detail == "no mapped group"

    first, second = await sign_in(door, provider), await sign_in(door, provider)
    provider.control(fault="hang")
    with monkeypatch.context() as patch:
        patch.setattr(issuer, "_TIMEOUT", timedelta(milliseconds=50))
        await refresh(door, first)
    assert (await who(hub, await refresh(door, second))).name == "dana"
    provider.set_account("id-1", "dana")
    provider.control(fault=None)
    await eventually(is_revoked, "the provider's answer to count")


async def test_a_token_outlasts_an_outage_of_identity_but_not_its_sign_in(hub, door, provider, monkeypatch):
    async def down(_version):
        raise Unavailable("Identity is down.")

    async def name_of(token):
        return (await service.authenticate({"authorization": f"Bearer {token}"})).name

    service = hub.apps[Service.IDENTITY].authenticator
    fixed = await hub.admin.identity.CreateUser(name="ada", token_lifetime=timedelta(minutes=30))
    spent = await sign_in(door, provider)
    expire_short_tokens(monkeypatch)
    signed, ended = await refresh(door, spent), await sign_in(door, provider)
    await door.EndSignIn(secret=ended.secret)
    await service.refresh()

    with monkeypatch.context() as outage:
        outage.setattr(service, "_fetch", down)
        await service.refresh()
        expire_short_tokens(monkeypatch, timedelta(hours=3))
        assert await name_of(signed.token) == "dana"
        for token, why in [(spent.token, "expired"), (fixed.token, "expired"), (ended.token, "revoked")]:
            with pytest.raises(Unauthenticated, match=why):
                await name_of(token)
        with monkeypatch.context() as later:
            expire_short_tokens(later, timedelta(days=14))
            with pytest.raises(Unauthenticated, match="expired"):
                await name_of(signed.token)

    await service.refresh()
    with pytest.raises(Unauthenticated, match="expired"):
        await name_of(signed.token)
    assert await name_of((await refresh(door, signed)).token) == "dana"


async def test_an_issuers_certificate_is_checked(hub, provider, tmp_path):
    def answer(_):
        key = {name: provider.key[name] for name in ("kty", "kid", "n", "e")}
        return JSONResponse({"issuer": url, "jwks_uri": f"{url}/keys", "keys": [key]})

    await hub.add_user("ci")
    certificate, key = self_signed(tmp_path / "issuer")
    tls = ServerSettings(listen="127.0.0.1:0", tls_cert=certificate, tls_key=key)
    async with serving_http(Starlette(routes=[Route("/{any:path}", answer)]), tls.listen, tls) as port:
        url, file = f"https://127.0.0.1:{port}", tmp_path / "sign-in.yaml"
        read_rule(tmp_path, issuer=url, audience="the-lab", claims={"repository": "acme/firmware"})
        with pytest.raises(Unavailable, match="CERTIFICATE_VERIFY_FAILED"):
            await (await replica(hub, file)).ExchangeIdToken(id_token=provider.job_token(iss=url))
        file.write_text(f"{file.read_text()}ca: {certificate.name}")
        traded = await (await replica(hub, file)).ExchangeIdToken(id_token=provider.job_token(iss=url))
    assert traded.sign_in.user.name == "ci"


async def test_without_a_refresh_token_a_sign_in_lasts_half_a_day(hub, provider, tmp_path):
    door = await replica(hub, provider.sign_in_file(tmp_path, scopes=["profile", "groups"]))
    assert days_left(await refresh(door, await sign_in(door, provider))) == 0.5


async def test_an_account_never_becomes_a_user_by_its_name(hub, door, provider, alice):
    dana = await sign_in(door, provider)
    for name, groups, why in [
        ("ALICE", ["firmware"], "user alice already.*user link NAME id-2"),
        ("dana", ["firmware"], "user dana already"),
        ("ci", ["firmware"], "user ci already"),
        ("service:leases", ["firmware"], "cannot be a user's name"),
        ("erin", ["canteen", "Firmware"], "no group"),
        ("erin", [], "no group"),
    ]:
        provider.set_account("id-2", name, *groups)
        with pytest.raises(Unauthenticated, match=why):
            await sign_in(door, provider, "id-2")
    with pytest.raises(Unauthenticated, match="access_denied"):
        await sign_in(door, provider, None)
    assert await names(hub) == ["admin", "alice", "dana"]

    with pytest.raises(NotAvailableToYou):
        await alice.sign_in.LinkAccount(user="alice", subject="id-2")
    with pytest.raises(AlreadyExists):
        await hub.admin.sign_in.LinkAccount(user="alice", subject="id-1")
    await hub.admin.sign_in.LinkAccount(user="alice", subject="id-2")
    provider.set_account("id-2", "ALICE", "rf")
    assert (await sign_in(door, provider, "id-2")).user.name == "alice"

    await hub.admin.sign_in.LinkAccount(user="dana", subject="id-3")
    with pytest.raises(Unauthenticated, match="ended"):
        await refresh(door, dana)
    await hub.admin.identity.DisableUser(name="alice")
    with pytest.raises(Unauthenticated, match="disabled"):
        await sign_in(door, provider, "id-2")


async def test_a_browsers_code_works_once_and_only_for_the_browser_that_began(door, provider):
    mine, theirs = await door.StartBrowserSignIn(), await door.StartBrowserSignIn()
    query, their_query = (provider.approve(each.authorization_url, "id-1") for each in (mine, theirs))
    changed = provider.approve(mine.authorization_url.replace("nonce=", "nonce=x"), "id-1")
    for wrong, why in [
        (their_query, "state is wrong"),
        (f"{query}&{their_query.partition('&')[0]}", "invalid_grant"),  # Their code with my state: PKCE refuses it.
        (f"{query}&iss=https://other.example", "another issuer"),
        (changed, "nonce"),
        (provider.approve(mine.authorization_url, None), "access_denied"),
    ]:
        with pytest.raises(Unauthenticated, match=why):
            await door.FinishBrowserSignIn(attempt=mine.attempt, query=wrong)
    signed = (await door.FinishBrowserSignIn(attempt=mine.attempt, query=query)).sign_in
    assert days_left(await refresh(door, signed)) == 14
    with pytest.raises(Unauthenticated, match="invalid_grant"):
        await door.FinishBrowserSignIn(attempt=mine.attempt, query=query)


async def test_a_ci_job_trades_only_a_current_signed_token_that_meets_a_rule(hub, door, provider, tmp_path):
    async def trade(token=None):
        return (await door.ExchangeIdToken(id_token=token or provider.job_token())).sign_in

    with pytest.raises(Unauthenticated, match="user add ci"):
        await trade()
    await hub.add_user("ci", admin=True)
    with pytest.raises(Unauthenticated, match="never an admin"):
        await trade()
    await hub.admin.identity.UpdateUser(name="ci", role=api.ROLE_USER)
    before_rotation, now = provider.job_token(), int(time.time())
    signed = await trade(before_rotation)
    assert ((await who(hub, signed)).name, days_left(await refresh(door, signed))) == ("ci", 0.25)
    with pytest.raises(InvalidArgument, match="never an admin"):
        await hub.admin.identity.UpdateUser(name="ci", role=api.ROLE_ADMIN)

    provider.control(rotate=True)
    await trade(provider.job_token(aud=["another", "the-lab"]))
    for token, why in [
        (before_rotation, "keys signed it"),
        (provider.job_token(rsa.generate_private_key(65537, 2048)), "keys signed it"),
        (provider.job_token(ec.generate_private_key(ec.SECP256R1()), "ES256"), "keys signed it"),
        (provider.job_token(algorithm="none"), "not signed"),
        (provider.job_token(provider.key["n"], "HS256"), "not signed"),
        (provider.job_token(iss=f"{provider.issuer}/other"), "names its issuer"),
        (provider.job_token(aud="another"), "Audience"),
        (provider.job_token(aud=None), "aud"),
        (provider.job_token(exp=now - 60), "expired"),
        (provider.job_token(exp=None), "exp"),
        (provider.job_token(nbf=now + 3600), "not yet valid"),
        (provider.job_token(repository_owner_id="47110"), "meet no CI rule"),
        (provider.job_token(ref="refs/pull/1/merge"), "meet no CI rule"),
        (provider.job_token(ref=None), "meet no CI rule"),
        (signed.token, "names its issuer"),
        ("{}", "not an ID token"),
    ]:
        with pytest.raises(Unauthenticated, match=why):
            await trade(token)
    with pytest.raises(LimitExceeded):
        await trade("x" * 20_000)

    plain = await replica(hub, None)
    assert (await plain.GetSignInOptions()).issuer == ""
    for call in (plain.StartDeviceSignIn, plain.StartBrowserSignIn, plain.ExchangeIdToken):
        with pytest.raises(NotFound):
            await call()
    with pytest.raises(Unauthenticated, match="no longer has the CI rule firmware"):
        await refresh(plain, signed)
    with pytest.raises(Unauthenticated, match="revoked"):
        await who(hub, signed)


def read_rule(folder, **rule):
    """Reading dials nothing."""
    given = {"issuer": "https://ci.example", "audience": "lab", "user": "ci"} | rule
    (file := folder / "sign-in.yaml").write_text(yaml.safe_dump({"ci": {"rule": given}}))
    return settings.read(file)


@pytest.mark.parametrize(
    "rule",
    [
        {"claims": {}},
        {"claims": {"ref": "refs/heads/main", "environment": "lab"}},
        {"claims": {"repository": "*/firmware"}},
        {"claims": {"repository": "acme*/firmware"}},
        {"claims": {"namespace_path": "acme*"}},
        {"claims": {"repository_owner_id": "47*"}},
        {"claims": {"sub": "repo:*:ref:refs/heads/main"}},
        {"claims": {"sub": "environment:lab"}},
        {"claims": {"job_workflow_ref": "acme/shared/.github/workflows/test.yml@refs/heads/main"}},
        {"claims": {"ref": "main"}, "owner_claim": "ref", "issuer": "https://gitlab.com"},
    ],
)
def test_a_rule_that_anyones_repository_could_meet_is_refused(tmp_path, rule):
    with pytest.raises(InvalidArgument, match="anyone's repository"):
        read_rule(tmp_path, **rule)


def test_the_file_is_checked_without_quoting_its_secret(tmp_path):
    for claims in ({"namespace_id": 7}, {"project_path": "acme/*"}, {"sub": "repo:acme/firmware:*"}):
        assert read_rule(tmp_path, claims=claims).ci["rule"].user == "ci"
    rule = read_rule(tmp_path, claims={"team": "a[b]?", "safe": True}, owner_claim="team").ci["rule"]
    token = {"iss": "https://ci.example", "aud": "lab", "safe": "true"}
    assert [rule.is_met_by(token | {"team": team}) for team in ("a[b]?", "abc")] == [True, False]
    for text, why in [
        ("provider: {issuer: 'http://id.example', client_secret: hunter2}", "provider.issuer: .* not an https URL"),
        ("provider: {client_secret: hunter2, client_secret: hunter2}", "repeated"),
        ("provider: {client_secret: 'hunter2", "not YAML at line 1"),
        ("provider: {groups: {a: {features: [bed]}}}", "groups.a.features.0"),
        ("", "the file"),
    ]:
        (file := tmp_path / "bad.yaml").write_text(text)
        with pytest.raises(InvalidArgument, match=why) as refusal:
            settings.read(file)
        assert "hunter2" not in refusal.value.message


def test_the_manuals_file_is_valid(tmp_path):
    blocks = re.findall(r"```yaml\n((?:provider|ci):.*?)```", (ROOT / "docs/run/sign-in.md").read_text(), re.DOTALL)
    (file := tmp_path / "sign-in.yaml").write_text("".join(blocks))
    read = settings.read(file)
    assert (len(read.provider.groups), read.ci["firmware-on-gitlab"].claims["ref_protected"]) == (3, "true")


def test_a_hub_without_a_provider_loads_none_of_its_libraries():
    program = "import sys, bedkeeper_identity.main; print({'authlib', 'httpx2', 'yaml'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
