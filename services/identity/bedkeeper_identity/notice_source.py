"""NoticeSourceService."""

from bedkeeper.api.identity.v1 import notice_source_service_pb2 as api
from bedkeeper.contract.limits import LONGEST_TOKEN_WARNING
from bedkeeper.contract.timestamps import to_timestamp
from bedkeeper_common.callers import Caller, Service, allow
from bedkeeper_common.database import Database

# Whoever has a later token has been seen to already, and an agent renews its own.
_EXPIRING = """
    SELECT token_id::text, subject, expires_at FROM (
        SELECT DISTINCT ON (subject) token_id, subject, issued_at, expires_at FROM identity.tokens
        WHERE revoked_at IS NULL AND expires_at > now()
            AND (strpos(subject, ':') = 0 OR starts_with(subject, 'service:'))
        ORDER BY subject, expires_at DESC
    ) last
    WHERE expires_at - now() <= least($1, (expires_at - issued_at) / 4)
"""


class NoticeSource:
    def __init__(self, database: Database) -> None:
        self._database = database

    @allow(services=(Service.ORCHESTRATOR,), is_routine=True)
    async def ReadExpiringTokens(
        self, _request: api.ReadExpiringTokensRequest, _: Caller
    ) -> api.ReadExpiringTokensResponse:
        response = api.ReadExpiringTokensResponse()
        async with self._database.reading() as connection:
            for token_id, subject, expires_at in await connection.fetch(_EXPIRING, LONGEST_TOKEN_WARNING):
                response.tokens.add(token_id=token_id, user=subject, expires_at=to_timestamp(expires_at))
        return response
