"""What people's and CI jobs' sign-ins have in common: a token's record, and the short tokens that a secret gives."""

from collections.abc import Iterable
from datetime import timedelta
from uuid import UUID

from bedkeeper.api.identity.v1.sign_in_service_pb2 import SignIn
from bedkeeper.contract.timestamps import to_duration
from bedkeeper.errors import Unauthenticated
from bedkeeper_common.database import Connection, Database
from bedkeeper_identity import history, issuing, trust, users
from bedkeeper_identity.sign_in import store
from bedkeeper_identity.sign_in.crypto import digest_of


async def live(connection: Connection, secret: str) -> store.Record:
    if (record := await store.find(connection, digest_of(secret))) is None:
        raise Unauthenticated("The lab has no record of this sign-in. Sign in again.")
    if record.is_revoked:
        raise Unauthenticated("The sign-in has been ended or revoked. Sign in again.")
    if record.time_left <= timedelta(0):
        raise Unauthenticated("The sign-in has expired. Sign in again.")
    return record


async def new_token(database: Database, secret: str, lifetime: timedelta) -> SignIn:
    async with database.writing() as connection:
        record = await live(connection, secret)
        user = await users.get(connection, record.user)
        token, lasts, info = await issuing.short_token(connection, record.token_id, user, lifetime)
    return SignIn(token=token, token_lifetime=to_duration(lasts), secret=secret, user=user, token_info=info)


async def revoke(connection: Connection, token_ids: Iterable[UUID], by: str, why: str) -> None:
    for token_id in token_ids:
        await history.tokens_revoked(connection, by, await issuing.revoke(connection, token_id=token_id), detail=why)


async def end(database: Database, record: store.Record, by: str, why: str) -> None:
    async with database.transaction() as connection:
        await trust.changing(lambda changing: revoke(changing, [record.token_id], by, why))(connection)
