"""A service's copy of identity's trust, stored so that it can restart during an identity outage."""

from contextlib import AsyncExitStack
from datetime import timedelta

from bedkeeper.api.identity.v1.identity_service_pb2 import GetTrustRequest, Trust
from bedkeeper.api.identity.v1.identity_service_pb2_grpc import IdentityServiceStub
from bedkeeper.errors import OutcomeUnknown, Unavailable
from bedkeeper_common import logs
from bedkeeper_common.auth import Authenticator
from bedkeeper_common.callers import Service
from bedkeeper_common.database import Database
from bedkeeper_common.peers import Peer
from bedkeeper_common.settings import PeerSettings
from bedkeeper_common.tasks import background
from bedkeeper_common.telemetry import untraced

_FETCH_TIMEOUT = timedelta(seconds=3)


async def follow_identity(
    stack: AsyncExitStack, settings: PeerSettings, database: Database | None, *, agent_id: str = ""
) -> Authenticator:
    """An authenticator that polls identity until `stack` closes. A schema needs a `trust` table."""
    identity = await stack.enter_async_context(Peer(Service.IDENTITY, settings.identity_address, settings))
    stub = IdentityServiceStub(identity.channel)
    is_saved = True

    async def fetch(known_version: int) -> Trust | None:
        nonlocal is_saved
        # Until it is saved, a restart during an identity outage would bring revoked tokens back.
        request = GetTrustRequest(known_version=known_version if is_saved else 0)
        response = await identity.read(stub.GetTrust, request, timeout=_FETCH_TIMEOUT)
        if not response.HasField("trust"):
            return None
        if database:
            is_saved = await _save(database, response.trust)
        return response.trust

    snapshot = await _load(database) if database else b""
    authenticator = Authenticator(fetch, Trust.FromString(snapshot), agent_id=agent_id)
    if snapshot:
        with untraced():
            await authenticator.refresh()  # Tokens revoked while this service was down must not pass even once.
    await stack.enter_async_context(background(authenticator.keep_fresh()))
    return authenticator


async def _load(database: Database) -> bytes:
    async with database.reading() as connection:
        return await connection.fetchval(f"SELECT snapshot FROM {database.schema}.trust") or b""


async def _save(database: Database, trust: Trust) -> bool:
    save_trust = f"""
        INSERT INTO {database.schema}.trust (snapshot) VALUES ($1)
        ON CONFLICT ON CONSTRAINT one_trust_snapshot DO UPDATE SET snapshot = excluded.snapshot
    """
    try:
        async with database.writing() as connection:
            await connection.execute(save_trust, trust.SerializeToString())
    except (Unavailable, OutcomeUnknown):
        logs.warning("trust_not_saved")  # A revocation must take effect all the same.
        return False
    return True
