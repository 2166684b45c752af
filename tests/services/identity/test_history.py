import asyncio

import pytest

from bedkeeper import errors
from bedkeeper.api.identity.v1 import identity_service_pb2 as api
from bedkeeper_common.callers import Service
from bedkeeper_common.settings import DatabaseSettings
from bedkeeper_identity import bootstrap, signing_keys, trust
from tests.support.hub import running_hub
from tests.support.lab import Shell


@pytest.fixture
async def hub(migrated_url):
    async with running_hub(migrated_url, Service.LEASES, Service.INVENTORY, Service.ORCHESTRATOR) as hub:
        yield hub


async def test_the_history_says_who_changed_what_and_a_disabled_user_gets_no_token(hub):
    admin, settings = hub.admin.identity, DatabaseSettings(database_url=hub.database_url)
    shell = Shell({"BEDKEEPER_ADDRESS": hub.addresses[Service.ORCHESTRATOR], "BEDKEEPER_TOKEN": hub.admin.token})
    ada, bob = await hub.add_user("ada"), await hub.add_user("bob")
    for _ in range(2):  # Neither a repeat nor a change that changes nothing is recorded.
        await admin.UpdateUser(name="ada", teams={"names": ["radio"]}, acts_for={"names": ["bob"]})
    with pytest.raises(errors.NotAvailableToYou):
        await bob.identity.RevokeTokens(user="ada")
    rescue = await bootstrap.admin_token(settings, "ada")
    await hub.with_token(rescue).identity.UpdateUser(name="ada", acts_for={"names": ["admin", "bob"]})
    with pytest.raises(errors.InvalidArgument, match="yourself"):
        await admin.DisableUser(name="Admin")
    with pytest.raises(errors.NotAvailableToYou):
        await bob.identity.DisableUser(name="ada")

    assert "ada is disabled" in await asyncio.to_thread(shell.ok, "user", "disable", "ada", "--reason", "left")
    assert all(token.HasField("revoked_at") for token in (await admin.ListTokens(user="ada")).tokens)
    await admin.DisableUser(name="ada")
    assert (await admin.UpdateUser(name="ada", role=api.ROLE_USER)).user.disabled
    with pytest.raises(errors.NotAvailableToYou, match="disabled"):
        await admin.IssueToken(user="ada")
    with pytest.raises(errors.NotAvailableToYou, match="disabled"):
        await bootstrap.admin_token(settings, "ada")
    await admin.EnableUser(name="ada")
    again = await admin.IssueToken(user="ada")
    assert (await hub.with_token(again.token).identity.WhoAmI()).user.role == api.ROLE_USER
    with pytest.raises(errors.Unauthenticated, match="revoked"):
        await ada.identity.WhoAmI()

    lines = (await asyncio.to_thread(shell.ok, "user", "history", "ada")).splitlines()[:0:-1]
    expected = [
        ("admin", "added: role user; features beds, jobs"),
        ("admin", "issued, until"),
        ("admin", "teams none -> radio; now acts for bob"),
        ("bedkeeperd:admin-token", "role user -> admin"),
        ("bedkeeperd:admin-token", "issued, until"),
        ("ada", "now acts for admin"),
        ("admin", "disabled"),
        ("admin", "revoked"),
        ("admin", "revoked"),
        ("admin", "role admin -> user"),
        ("admin", "enabled"),
        ("admin", f"token {again.token_info.token_id} issued"),
    ]
    for line, (by, words) in zip(lines, expected, strict=True):
        assert f"  {by} " in line
        assert words in line
    assert lines[6].endswith("left")

    everything = (await admin.ListChanges()).changes
    first = await admin.ListChanges(page_size=3)
    assert [*first.changes, *(await admin.ListChanges(page_token=first.next_page_token)).changes] == everything
    assert "service:leases" in {change.user for change in everything}
    assert not any(token in str(everything) for token in (ada.token, rescue, again.token))
    assert {change.user for change in (await bob.identity.ListChanges()).changes} == {"bob"}
    assert not (await bob.identity.ListChanges(user="ada")).changes

    async def retire(connection):
        [old] = await signing_keys.trusted(connection)
        await trust.add_signing_key(connection)
        await signing_keys.retire(connection, old.key_id, force=True)

    await bootstrap.changing_trust(settings, retire)
    [last] = (
        await hub.with_token(await bootstrap.admin_token(settings)).identity.ListChanges(user="bob", page_size=1)
    ).changes
    assert (last.by, last.kind) == ("bedkeeperd:signing-key", api.CHANGE_KIND_TOKEN_REVOKED)
