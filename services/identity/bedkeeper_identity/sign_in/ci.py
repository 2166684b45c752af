"""CI jobs' sign-ins, by rules on the claims of their ID tokens."""

import secrets
from collections.abc import Mapping
from uuid import UUID

from bedkeeper.errors import NotAvailableToYou, Unauthenticated
from bedkeeper_common.callers import Caller
from bedkeeper_common.database import Connection, Database
from bedkeeper_common.tokens import own_rights
from bedkeeper_identity import history, issuing, trust, users
from bedkeeper_identity.sign_in import store
from bedkeeper_identity.sign_in.crypto import digest_of
from bedkeeper_identity.sign_in.issuer import Issuer, issuer_named_by
from bedkeeper_identity.sign_in.settings import CiRule


class CiJobs:
    def __init__(self, database: Database, rules: Mapping[str, CiRule], issuers: Mapping[str, Issuer]) -> None:
        self._database, self._rules, self._issuers = database, rules, issuers

    async def exchange(self, id_token: str) -> str:
        """Gives the sign-in's secret."""
        url = issuer_named_by(id_token)
        if not (audiences := {rule.audience for rule in self._rules.values() if rule.issuer == url}):
            raise Unauthenticated(f"The ID token is refused. No CI rule of this lab names its issuer, {url[:200]!r}.")
        claims = await self._issuers[url].verify(id_token, audiences)
        subject, secret = claims["sub"], secrets.token_urlsafe()
        if (name := next((name for name, rule in self._rules.items() if rule.is_met_by(claims)), None)) is None:
            raise Unauthenticated(f"The claims of {subject[:200]!r} meet no CI rule of this lab. Ask an admin.")
        rule = self._rules[name]

        async def sign_in(connection: Connection) -> None:
            if (user := await users.find(connection, rule.user)) is None:
                raise Unauthenticated(
                    f"The CI rule {name} has no user. An admin runs `bedkeeper user add {rule.user}`."
                )
            if Caller(user).is_admin:
                raise Unauthenticated(f"The CI rule {name} gives {user.name}, and a CI job is never an admin.")
            info = await issuing.issue(connection, Caller(own_rights(user)), rule.lifetime)
            await history.token_issued(connection, f"ci:{name}", info, detail=subject)
            await store.add(connection, UUID(info.token_id), digest_of(secret), url, subject, ci_rule=name)

        try:
            async with self._database.transaction() as connection:
                await trust.changing(sign_in)(connection)
        except NotAvailableToYou as disabled:
            raise Unauthenticated(disabled.message) from disabled
        return secret

    def still_admits(self, record: store.Record) -> bool:
        rule = self._rules.get(record.ci_rule or "")
        return rule is not None and (rule.issuer, rule.user) == (record.issuer, record.user)
