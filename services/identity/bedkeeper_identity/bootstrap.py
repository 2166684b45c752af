"""Issues tokens straight from the database, for whoever sets a hub up or has lost the last admin's token."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import TypeVar

from bedkeeper.api.identity.v1 import identity_service_pb2 as api
from bedkeeper.contract.brokers import lone_broker_id
from bedkeeper.contract.keys import fold
from bedkeeper.errors import InvalidArgument
from bedkeeper_common.arguments import checked_text
from bedkeeper_common.callers import Caller, Service
from bedkeeper_common.database import Connection, Database, connect
from bedkeeper_common.migrations import migrate
from bedkeeper_common.settings import DatabaseSettings
from bedkeeper_common.tokens import own_rights
from bedkeeper_identity import history, issuing, rules, trust, users

_LONGEST_BROKER_NAME = 64

_T = TypeVar("_T")


@asynccontextmanager
async def prepared(settings: DatabaseSettings) -> AsyncIterator[Database]:
    """The identity schema, migrated and with a signing key."""
    async with connect(settings, Service.IDENTITY) as database:
        await migrate(database, "bedkeeper_identity")
        await trust.ensure_signing_key(database)
        yield database


async def admin_token(settings: DatabaseSettings, name: str = "admin", *, by: str = "bedkeeperd:admin-token") -> str:
    """A new token for this user, who is created or made an admin if need be. A disabled user is refused."""
    admin = rules.new_user(api.CreateUserRequest(name=name, role=api.ROLE_ADMIN))

    async def issue(connection: Connection) -> str:
        user = before = await users.find(connection, admin.name)
        if user is None:
            await users.insert(connection, user := admin)
        elif user.role != api.ROLE_ADMIN:
            await users.update(connection, user := rules.updated(user, api.UpdateUserRequest(role=api.ROLE_ADMIN)))
        await history.user_changed(connection, by, before, user)
        info = await issuing.issue(connection, Caller(user), rules.DEFAULT_TOKEN_LIFETIME)
        await history.token_issued(connection, by, info)
        return await issuing.signed(connection, info)

    return await changing_trust(settings, issue)


async def renewed_admin_token(settings: DatabaseSettings, *, by: str) -> str:
    """Another token for the user "admin". Unlike `admin_token`, it never gives back a role that was taken away."""

    async def issue(connection: Connection) -> str:
        bearer = Caller(own_rights(await users.get(connection, "admin")))
        info = await issuing.issue(connection, bearer, rules.DEFAULT_TOKEN_LIFETIME)
        await history.token_issued(connection, by, info)
        return await issuing.signed(connection, info)

    return await changing_trust(settings, issue)


async def service_token(settings: DatabaseSettings, service: Service) -> str:
    """The service's token: the same one each time, until it is revoked, half its life has passed or the key rotates."""
    return await _lasting_token(settings, Caller(api.User(), service))


async def broker_token(settings: DatabaseSettings, name: str) -> str:
    """As `service_token`, for a broker that runs alone. It is good for the instruments of that name only."""
    if not (name := checked_text(fold(name), "broker's name", _LONGEST_BROKER_NAME)):
        raise InvalidArgument("Give the broker's name, as the manifest's connections have it.")
    return await _lasting_token(settings, Caller(api.User(), agent=name, agent_id=lone_broker_id(name)))


async def _lasting_token(settings: DatabaseSettings, bearer: Caller) -> str:
    async def issue(connection: Connection) -> str:
        info = await issuing.newest_valid_for(connection, bearer.name, rules.SERVICE_TOKEN_LIFETIME / 2)
        if info is None:
            info = await issuing.issue(connection, bearer, rules.SERVICE_TOKEN_LIFETIME)
            await history.token_issued(connection, "bedkeeperd:service-token", info)
        return await issuing.signed(connection, info)

    return await changing_trust(settings, issue)


async def changing_trust(settings: DatabaseSettings, change: Callable[[Connection], Awaitable[_T]]) -> _T:
    async with prepared(settings) as database, database.transaction() as connection:
        return await trust.changing(change)(connection)
