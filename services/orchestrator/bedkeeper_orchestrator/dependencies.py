"""The services that the orchestrator calls."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from bedkeeper.api.dispatch.v1.dispatch_service_pb2_grpc import DispatchServiceStub
from bedkeeper.api.inventory.v1.bed_service_pb2_grpc import BedServiceStub
from bedkeeper.api.leases.v1.lease_pb2 import Closure, Lease
from bedkeeper.api.leases.v1.lease_service_pb2 import (
    KEY_DETAIL_UNSPECIFIED,
    GetLeaseRequest,
    KeyDetail,
    ListKeysRequest,
    ListKeysResponse,
)
from bedkeeper.api.leases.v1.lease_service_pb2_grpc import LeaseServiceStub
from bedkeeper.contract.limits import MAX_KEYS_PAGE_SIZE
from bedkeeper.errors import InvalidArgument, NotFound
from bedkeeper_common.callers import Caller
from bedkeeper_common.peers import Peer

if TYPE_CHECKING:
    from bedkeeper.api.dispatch.v1.dispatch_service_pb2_grpc import DispatchServiceAsyncStub


def closure_in(view: ListKeysResponse) -> Closure | None:
    return view.closure if view.HasField("closure") else None


class Dependencies:
    def __init__(self, inventory: Peer, leases: Peer, dispatch: Peer | None) -> None:
        self._dispatch = (dispatch, DispatchServiceStub(dispatch.channel)) if dispatch else None
        self.inventory = inventory
        self.leases = leases
        self.bed_api = BedServiceStub(inventory.channel)
        self.lease_api = LeaseServiceStub(leases.channel)

    def dispatch(self) -> "tuple[Peer, DispatchServiceAsyncStub]":
        if self._dispatch is None:
            raise InvalidArgument("This lab runs no jobs. An admin starts dispatch and sets its address.")
        return self._dispatch

    async def lease_view(
        self,
        prefixes: Iterable[str],
        caller: Caller,
        detail: KeyDetail.ValueType = KEY_DETAIL_UNSPECIFIED,
        *,
        with_health: bool = False,
        only_out_of_use: bool = False,
    ) -> ListKeysResponse:
        """The states of all keys under these prefixes, with the pages joined."""
        request = ListKeysRequest(
            prefixes=prefixes,
            detail=detail,
            page_size=MAX_KEYS_PAGE_SIZE,
            with_health=with_health,
            only_out_of_use=only_out_of_use,
        )
        view = page = await self.leases.read(self.lease_api.ListKeys, request, caller)
        while page.next_page_token:
            request.page_token = page.next_page_token
            page = await self.leases.read(self.lease_api.ListKeys, request, caller)
            view.keys.extend(page.keys)
        return view

    async def lease(self, lease_id: str, caller: Caller) -> Lease | None:
        """None for an empty id, and for a lease whose history has been pruned."""
        if not lease_id:
            return None
        try:
            return (await self.leases.read(self.lease_api.GetLease, GetLeaseRequest(lease_id=lease_id), caller)).lease
        except NotFound:
            return None
