"""LoginService."""

from bedkeeper.api.agent.v1 import login_service_pb2 as api
from bedkeeper.api.identity.v1.identity_service_pb2 import FEATURE_BEDS
from bedkeeper.errors import InvalidArgument
from bedkeeper_agent.logins.issuing import Logins
from bedkeeper_agent.logins.record import SessionRecord
from bedkeeper_common.callers import Caller, Load, allow
from bedkeeper_common.paging import page_of


class LoginServicer:
    def __init__(self, logins: Logins, record: SessionRecord) -> None:
        self._logins, self._record = logins, record

    @allow(FEATURE_BEDS)
    async def GetLogins(self, request: api.GetLoginsRequest, caller: Caller) -> api.GetLoginsResponse:
        if not request.bed:
            raise InvalidArgument("Name the bed.")
        return await self._logins.for_user(request.lease_id, caller.name, caller.token_id, request.bed)

    @allow(FEATURE_BEDS, empty_if_denied=True, load=Load.EXPENSIVE)
    async def ListSessionEvents(
        self, request: api.ListSessionEventsRequest, caller: Caller
    ) -> api.ListSessionEventsResponse:
        page = page_of(request.page_size, request.page_token, f"sessions {request.bed}/{request.device}")
        user = "" if caller.is_admin else caller.name
        found = await self._record.newest(
            request.bed, request.device, user=user, before=int(page.cursor or 0), limit=page.size + 1
        )
        rows, token = page.cut(found, lambda row: row[0])
        return api.ListSessionEventsResponse(events=[event for _, event in rows], next_page_token=token)
