"""What the groups of RPCs share."""

from typing import Protocol, TypeAlias, TypeVar
from uuid import UUID

from google.protobuf.message import Message

from bedkeeper.api.leases.v1 import lease_service_pb2 as api
from bedkeeper.api.leases.v1.lease_pb2 import Lease
from bedkeeper.contract.limits import MAX_PAGE_SIZE
from bedkeeper_common.arguments import checked_id
from bedkeeper_common.auth import Authenticator
from bedkeeper_common.callers import Caller, Service
from bedkeeper_common.digests import arguments_digest, without
from bedkeeper_common.paging import Page, page_of
from bedkeeper_leases.commands import Command
from bedkeeper_leases.planned_stop import PlannedStop
from bedkeeper_leases.service import Leases
from bedkeeper_leases.views import Row
from bedkeeper_leases.waiting import Waits
from bedkeeper_leases.watching import Watches

# The services that hold leases for users.
HOLDING_SERVICES = (Service.ORCHESTRATOR, Service.DISPATCH)
# Those of them that may ask for a lease. Dispatch gets its leases from the orchestrator.
ACQUIRING_SERVICES = (Service.ORCHESTRATOR,)
# The services that act on hardware. Agents and brokers go through the orchestrator.
HARDWARE_SERVICES = (Service.DISPATCH,)

_Listing: TypeAlias = (
    api.ListLeasesRequest
    | api.ListKeysRequest
    | api.ListEventsRequest
    | api.ListWaitersRequest
    | api.ListReservationsRequest
)


class _HasLease(Protocol):
    @property
    def lease(self) -> Lease: ...


class _NamesLease(Protocol):
    lease_id: str


_Response = TypeVar("_Response", bound=_HasLease)


class Servicer:
    def __init__(
        self, leases: Leases, authenticator: Authenticator, waits: Waits, watches: Watches, planned_stop: PlannedStop
    ) -> None:
        self._planned_stop = planned_stop
        self._waits = waits
        self._watches = watches
        self._leases = leases
        self._authenticator = authenticator

    async def _change(self, command: Command, request: Message, caller: Caller, response: _Response) -> _Response:
        return self._with_lease(response, await self._leases.change(command, request, caller), caller)

    def _with_lease(self, response: _Response, answer: Row, caller: Caller) -> _Response:
        self._leases.viewer(caller).fill(response.lease, answer["lease"])
        return response


def lease_id_in(request: _NamesLease) -> UUID:
    return checked_id(request.lease_id, "lease id")


def page_for(request: _Listing, most: int = MAX_PAGE_SIZE) -> Page:
    scope = arguments_digest(without(request, "page_size", "page_token"))
    return page_of(request.page_size, request.page_token, scope, most=most)
