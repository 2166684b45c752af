"""A restore makes identity forget tokens that still carry a good signature."""

import asyncio
from datetime import UTC, datetime, timedelta
from uuid import uuid4

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from bedkeeper import errors
from bedkeeper.api.identity.v1 import identity_service_pb2 as api
from bedkeeper_common import tokens
from bedkeeper_common.auth import Authenticator
from bedkeeper_common.callers import Caller, Service
from bedkeeper_common.database import Database
from bedkeeper_common.settings import DatabaseSettings
from bedkeeper_identity import bootstrap
from tests.support.hub import Actor, running_hub
from tests.support.leasing import acquire

TABLES = ("trust_version", "users", "tokens")


@pytest.fixture
async def hub(migrated_url):
    async with running_hub(migrated_url, Service.LEASES) as hub:
        yield hub


async def back_up(sql):
    for table in TABLES:
        await sql.execute(f"CREATE TEMPORARY TABLE {table} AS TABLE identity.{table}")


async def restore(sql):
    """Beneath running services, as a failover does, and as any restore does for a broker."""
    async with sql.transaction():
        for table in TABLES:
            await sql.execute(f"DELETE FROM identity.{table}")
            await sql.execute(f"INSERT INTO identity.{table} OVERRIDING SYSTEM VALUE TABLE pg_temp.{table}")


async def test_a_token_from_after_the_backup_is_refused_and_the_others_have_the_restored_rights(hub, alice, sql):
    await back_up(sql)
    await hub.admin.identity.UpdateUser(name="alice", role=api.ROLE_ADMIN)
    later = hub.with_token((await hub.admin.identity.IssueToken(user="alice")).token)
    newcomer = await hub.add_user("eve", admin=True)
    for actor in (later, newcomer, alice):
        await actor.leases.AuditLeases()

    await restore(sql)
    await hub.refresh_trust()

    for call in (later.leases.ListLeases, newcomer.leases.ListLeases, later.identity.WhoAmI, newcomer.identity.WhoAmI):
        with pytest.raises(errors.Unauthenticated, match="no record of this token"):
            await call()
    with pytest.raises(errors.NotAvailableToYou):
        await alice.leases.AuditLeases()
    await acquire(alice, "lock/a")
    await acquire(await hub.add_user("eve"), "lock/b")


async def test_every_kind_of_new_token_works_at_once(hub, alice):
    await acquire(alice, "lock/a")
    await acquire(hub.with_token((await hub.admin.identity.IssueToken(user="alice")).token), "lock/b")
    await acquire(await hub.service(Service.ORCHESTRATOR, alice), "dev/c")
    admin = await bootstrap.admin_token(DatabaseSettings(database_url=hub.database_url))
    await hub.with_token(admin).leases.AuditLeases()


async def test_a_service_whose_own_token_is_refused_admits_nobody_until_it_has_a_new_one(hub, alice, sql):
    """It would never hear of another revocation."""
    await acquire(alice, "lock/a")
    await sql.execute("DELETE FROM identity.tokens WHERE subject = 'service:leases'")
    await hub.add_user("bob")
    await hub.refresh_trust()
    with pytest.raises(errors.Unavailable, match="An admin must issue a new one"):
        await acquire(alice, "lock/b")
    token = await bootstrap.service_token(DatabaseSettings(database_url=hub.database_url), Service.LEASES)
    restarted = await hub.connect(await hub.start(Service.LEASES, service_token=token))
    await acquire(Actor({Service.LEASES: restarted}, alice.token), "lock/b")


async def test_a_revocation_that_could_not_be_stored_is_stored_later_and_outlasts_a_restart(hub, alice, monkeypatch):
    writing = Database.writing

    def fail_for_leases(database):
        if database.schema == "leases":
            raise errors.Unavailable("The database cannot be reached.")
        return writing(database)

    await acquire(alice, "lock/a")
    with monkeypatch.context() as outage:
        outage.setattr(Database, "writing", fail_for_leases)
        await hub.admin.identity.RevokeTokens(user="alice")
        await hub.refresh_trust()
    await hub.refresh_trust()
    restarted = await hub.connect(await hub.start(Service.LEASES, identity_address="127.0.0.1:0"))
    with pytest.raises(errors.Unauthenticated, match="revoked"):
        await acquire(Actor({Service.LEASES: restarted}, alice.token), "lock/b")


class Identity:
    """What an authenticator fetches from, with a count of its fetches and a way to be down."""

    def __init__(self):
        self._key = Ed25519PrivateKey.generate()
        self.trust = api.Trust(version=1, public_keys={"k": self._key.public_key().public_bytes_raw()}, valid_tokens={})
        self.fetches = 0
        self.is_down = False

    def signed(self, name, token_id=None):
        caller = Caller(api.User(name=name, revision=1), token_id=token_id or str(uuid4()))
        claims = tokens.Claims(caller, datetime.now(UTC) + timedelta(days=1))
        return {"authorization": f"Bearer {tokens.sign(claims, key_id='k', key=self._key)}"}

    def issue(self, name, lifetime=timedelta(days=1)):
        self.trust.version += 1
        self.trust.users.add(name=name, revision=1)
        self.trust.valid_tokens.token_ids.append(token_id := str(uuid4()))
        self.trust.valid_tokens.last_expiries[name].FromDatetime(datetime.now(UTC) + lifetime)
        return self.signed(name, token_id)

    def snapshot(self):
        return api.Trust.FromString(self.trust.SerializeToString())

    async def fetch(self, known_version):
        self.fetches += 1
        if self.is_down:
            raise errors.Unavailable("It is down.")
        return None if known_version == self.trust.version else self.snapshot()


@pytest.fixture
def identity():
    return Identity()


async def test_an_unknown_token_costs_identity_one_call_however_often_it_is_sent(identity):
    authenticator, forgotten = Authenticator(identity.fetch, identity.snapshot()), identity.signed("eve")
    for _ in range(50):
        with pytest.raises(errors.Unauthenticated):
            await authenticator.authenticate(forgotten)
    assert identity.fetches == 1


async def test_unknown_tokens_that_come_together_share_their_calls(identity):
    authenticator = Authenticator(identity.fetch, identity.snapshot())
    calls = [authenticator.authenticate(identity.signed("eve")) for _ in range(50)]
    identity.is_down = True
    assert {type(each) for each in await asyncio.gather(*calls, return_exceptions=True)} == {errors.Unavailable}
    assert identity.fetches <= 3


async def test_while_identity_is_down_known_tokens_work_and_others_get_no_verdict(identity):
    known = identity.issue("ada")
    authenticator, new = Authenticator(identity.fetch, identity.snapshot()), identity.issue("grace")
    identity.is_down = True
    assert (await authenticator.authenticate(known)).name == "ada"
    assert (await authenticator.current_user("ada")).name == "ada"
    for question in (authenticator.authenticate(new), authenticator.current_user("grace")):
        with pytest.raises(errors.Unavailable, match="identity service"):
            await question
    identity.is_down = False
    assert (await authenticator.authenticate(new)).name == "grace"


async def test_a_stored_snapshot_that_lists_no_tokens_serves_until_identity_answers(identity):
    """As on the first start after an upgrade from 0.1.0."""
    known, forgotten, stored = identity.issue("ada"), identity.signed("eve"), identity.snapshot()
    stored.ClearField("valid_tokens")
    authenticator = Authenticator(identity.fetch, stored)
    assert (await authenticator.authenticate(known)).name == "ada"
    await authenticator.refresh()
    with pytest.raises(errors.Unauthenticated):
        await authenticator.authenticate(forgotten)


async def test_a_user_whose_last_token_has_expired_may_no_longer_act(identity):
    identity.issue("ada", lifetime=-timedelta(seconds=1))
    assert await Authenticator(identity.fetch).current_user("ada") is None
