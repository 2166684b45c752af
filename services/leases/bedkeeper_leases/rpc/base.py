"""What the groups of RPCs share."""

from typing import Protocol, TypeAlias, TypeVar

from google.protobuf.message import Message

from bedkeeper.api.leases.v1 import lease_service_pb2 as api
from bedkeeper.api.leases.v1.lease_pb2 import Lease
from bedkeeper_common.arguments import checked_duration
from bedkeeper_common.auth import Authenticator
from bedkeeper_common.callers import Caller, Service
from bedkeeper_common.digests import arguments_digest, without
from bedkeeper_common.paging import MAX_PAGE_SIZE, Page, page_of
from bedkeeper_leases.service import Leases
from bedkeeper_leases.views import Row
from bedkeeper_leases.waiting import Waits
from bedkeeper_leases.watching import Watches

# The services that hold leases for users.
AGENTS = (Service.ORCHESTRATOR, Service.DISPATCH, Service.BROKER)
# The services that act on hardware.
OPERATORS = (Service.DISPATCH, Service.BROKER)

_Listing: TypeAlias = api.ListLeasesRequest | api.ListKeysRequest | api.ListEventsRequest | api.ListWaitersRequest


class _HasLease(Protocol):
    @property
    def lease(self) -> Lease: ...


_Response = TypeVar("_Response", bound=_HasLease)


class Servicer:
    def __init__(self, leases: Leases, authenticator: Authenticator, waits: Waits, watches: Watches) -> None:
        self._waits = waits
        self._watches = watches
        self._leases = leases
        self._authenticator = authenticator

    def _with_lease(self, response: _Response, answer: Row, caller: Caller) -> _Response:
        self._leases.viewer(caller).fill(response.lease, answer["lease"])
        return response


def seconds(request: Message, field: str) -> float | None:
    """A duration field for the SQL functions, or None if it is absent."""
    return checked_duration(getattr(request, field), field).total_seconds() if request.HasField(field) else None


def page_for(request: _Listing, most: int = MAX_PAGE_SIZE) -> Page:
    scope = arguments_digest(without(request, "page_size", "page_token"))
    return page_of(request.page_size, request.page_token, scope, most=most)
