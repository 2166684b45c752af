"""People's sign-ins: which user an account is, what its groups give, and asking the provider again."""

import secrets
import shlex
from datetime import timedelta
from functools import partial
from uuid import UUID

from bedkeeper.api.identity.v1 import identity_service_pb2 as api
from bedkeeper.errors import AlreadyExists, InvalidArgument, NotAvailableToYou, Unauthenticated, Unavailable
from bedkeeper_common import logs
from bedkeeper_common.callers import Caller
from bedkeeper_common.database import Connection, Database
from bedkeeper_common.shared_calls import SharedCalls
from bedkeeper_common.tokens import own_rights
from bedkeeper_identity import history, issuing, rules, trust, users
from bedkeeper_identity.sign_in import records, store
from bedkeeper_identity.sign_in.crypto import decrypted, derived, digest_of, encrypted
from bedkeeper_identity.sign_in.provider import Account, Grant, Pending, Provider

# Without a refresh token, the hub would not hear that someone has left.
_LIFETIME_WITHOUT_REFRESH = timedelta(hours=12)
# Longer than the provider is waited for. It only matters when a replica dies while it asks.
_LONGEST_ASKING = timedelta(minutes=1)
# Every service must hear of a later end, so it moves only in steps of this share of the lifetime.
_EXTENSION_STEP = 0.01
_NO_RIGHTS = api.UpdateUserRequest(role=api.ROLE_USER, assignment=api.Assignment(), teams=api.TeamNames())
_NO_GROUP = "Your account is in no group that this lab admits. Ask an admin of the lab."


class People:
    def __init__(self, database: Database, provider: Provider, ci_users: set[str]) -> None:
        self.provider = provider
        # A provider takes a code or a refresh token once, so its answer must be neither asked for twice nor dropped.
        self.calls = SharedCalls[bool | None]()
        self._database, self._settings, self._ci_users = database, provider.settings, ci_users
        self._issuer = provider.settings.issuer
        self._by = f"provider:{self._issuer}"

    async def finish_device(self, attempt: str) -> tuple[str, bool]:
        """The sign-in's secret, or else nothing and whether to poll more slowly."""
        secret = derived(attempt, "secret")  # So that a repeat finds the sign-in whose answer was lost.

        async def poll() -> bool | None:
            async with self._database.reading() as connection:
                if await store.find(connection, digest_of(secret)):
                    return None
            try:
                grant = await self.provider.finish_device(attempt)
            except Pending as pending:
                return pending.slow_down
            await self._sign_in(secret, grant, await self.provider.account_of(grant), "in a terminal")
            return None

        slow_down = await self.calls.run(("device", attempt), poll)
        return (secret, False) if slow_down is None else ("", slow_down)

    async def finish_browser(self, attempt: str, query: str) -> str:
        grant, account = await self.provider.finish_browser(attempt, query)
        await self._sign_in(secret := secrets.token_urlsafe(), grant, account, "on the board")
        return secret

    async def confirm(self, record: store.Record, secret: str) -> None:
        """Ask the provider again. Only its definite no raises, and has then ended the sign-in.

        A provider that hangs is not waited for, or it would hold up every command and page. A later no still revokes.
        """
        ask = partial(self._confirm, record, secret)
        if self.provider.is_silent:
            self.calls.start(record.token_id, ask)
        else:
            await self.calls.run(record.token_id, ask)

    async def link(self, connection: Connection, name: str, subject: str, by: str) -> api.User:
        user = await users.get(connection, name)
        if name in self._ci_users:
            raise InvalidArgument(f"{name} is the user of a CI rule, and so cannot be a person's.")
        if (linked := await store.user_of(connection, self._issuer, subject)) not in (None, name):
            raise AlreadyExists(f"That account is the user {linked} already.")
        if linked is None:
            await store.link(connection, self._issuer, subject, name)
            detail = f"linked to the account {subject} of {self._issuer}"
            await history.record(connection, by, api.CHANGE_KIND_SIGN_IN, name, detail=detail)
            await records.revoke(connection, await store.live_of_person(connection, name), by, "another account")
        return user

    async def _sign_in(self, secret: str, grant: Grant, account: Account, where: str) -> None:
        lifetime = self._settings.lifetime
        if not grant.refresh_token:
            logs.warning("provider_gave_no_refresh_token", issuer=self._issuer)
            lifetime = min(lifetime, _LIFETIME_WITHOUT_REFRESH)

        async def sign_in(connection: Connection) -> bool:
            if (user := await self._apply_groups(connection, account)) is None:
                return False
            info = await issuing.issue(connection, Caller(own_rights(user)), lifetime)
            await history.token_issued(connection, self._by, info, detail=f"signed in {where}")
            token_id, kept = UUID(info.token_id), encrypted(grant.refresh_token, secret)
            await store.add(connection, token_id, digest_of(secret), self._issuer, account.subject, refresh_token=kept)
            return True

        try:
            async with self._database.transaction() as connection:
                is_admitted = await trust.changing(sign_in)(connection)
        except NotAvailableToYou as disabled:
            raise Unauthenticated(disabled.message) from disabled
        if not is_admitted:
            raise Unauthenticated(_NO_GROUP)

    async def _confirm(self, record: store.Record, secret: str) -> None:
        try:
            if (grant := await self._refresh(record, secret)) is None:
                return
            try:
                account = await self.provider.account_of(grant, subject=record.subject)
            except Unauthenticated as bad_token:
                # A clock that is wrong says nothing about the person.
                raise Unavailable(bad_token.message) from bad_token
            if account.subject != record.subject:
                raise Unauthenticated("The provider now names another account. Sign in again.")
        except Unavailable as error:
            logs.warning("sign_in_not_confirmed", user=record.user, message=error.message)
            return
        except Unauthenticated as refusal:
            await records.end(self._database, record, self._by, refusal.message)
            raise
        await self._note_confirmation(record, secret, account)

    async def _refresh(self, record: store.Record, secret: str) -> Grant | None:
        async with self._database.writing() as connection:
            if (stored := await store.begin_asking(connection, record.token_id, _LONGEST_ASKING)) is None:
                return None
        replacement = None
        try:
            grant = await self.provider.refresh(decrypted(stored, secret))
            replacement = encrypted(grant.refresh_token, secret)
            return grant
        finally:
            async with self._database.writing() as connection:
                await store.end_asking(connection, record.token_id, replacement)

    async def _note_confirmation(self, record: store.Record, secret: str, account: Account) -> None:
        lifetime, rights = self._settings.lifetime, self._settings.rights_of(account.groups)
        async with self._database.reading() as connection:
            user = await users.get(connection, record.user)
        if rights and not _changes(user, rights) and abs(lifetime - record.time_left) < lifetime * _EXTENSION_STEP:
            return

        async def note(connection: Connection) -> bool:
            await records.live(connection, secret)  # Its account may have been unlinked while the provider answered.
            if await self._apply_groups(connection, account) is None:
                return False
            await issuing.extend(connection, record.token_id, lifetime)
            return True

        async with self._database.transaction() as connection:
            is_admitted = await trust.changing(note)(connection)
        if not is_admitted:
            raise Unauthenticated(_NO_GROUP)

    async def _apply_groups(self, connection: Connection, account: Account) -> api.User | None:
        """The account's user, with its groups' rights. None if they give nothing, and then it keeps nothing."""
        rights = self._settings.rights_of(account.groups)
        if (name := await store.user_of(connection, self._issuer, account.subject)) is None:
            return rights and await self._add_user(connection, account, rights)
        user = before = await users.get(connection, name)
        if _changes(before, rights or _NO_RIGHTS):
            await users.update(connection, user := rules.updated(before, rights or _NO_RIGHTS))
            await history.user_changed(connection, self._by, before, user)
        if rights is None:
            await records.revoke(connection, await store.live_of_person(connection, name), self._by, "no mapped group")
            return None
        return user

    async def _add_user(self, connection: Connection, account: Account, rights: api.UpdateUserRequest) -> api.User:
        advice = f"An admin can give it a user with `bedkeeper user link NAME {shlex.quote(account.subject)}`."
        try:
            name = rules.user_name(account.name)
        except InvalidArgument as error:
            claim = f"{self._settings.name_claim} {account.name[:80]!r}"
            raise Unauthenticated(f"Your account's {claim} cannot be a user's name. {advice}") from error
        if name in self._ci_users or await users.find(connection, name):
            raise Unauthenticated(f"The lab has a user {name} already, who is not linked to your account. {advice}")
        await users.insert(connection, user := rules.updated(api.User(name=name), rights))
        await store.link(connection, self._issuer, account.subject, name)
        await history.user_changed(connection, self._by, None, user, detail=f"the account {account.subject}")
        return user


def _changes(user: api.User, rights: api.UpdateUserRequest) -> bool:
    after = rules.updated(user, rights)
    return (after.role, after.features, after.teams) != (user.role, user.features, user.teams)
