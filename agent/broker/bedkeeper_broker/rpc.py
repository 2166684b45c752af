"""BrokerService."""

from bedkeeper.api.broker.v1 import broker_service_pb2 as api
from bedkeeper.api.identity.v1.identity_service_pb2 import FEATURE_INSTRUMENTS
from bedkeeper_broker.instruments import InstrumentRegistry
from bedkeeper_broker.operations import execute
from bedkeeper_common.callers import Caller, Load, allow
from bedkeeper_common.paging import page_of


class BrokerServicer:
    def __init__(self, registry: InstrumentRegistry) -> None:
        self._registry = registry

    @allow(FEATURE_INSTRUMENTS, may_wait=True)
    async def Execute(self, request: api.ExecuteRequest, caller: Caller) -> api.ExecuteResponse:
        return await execute(request, self._registry, caller)

    @allow(FEATURE_INSTRUMENTS, empty_if_denied=True, load=Load.EXPENSIVE)
    async def ListOperations(self, request: api.ListOperationsRequest, caller: Caller) -> api.ListOperationsResponse:
        key = (await self._registry.find(request.device)).key
        page = page_of(request.page_size, request.page_token, key)
        found = await self._registry.dependencies.journal.operations(
            key, user="" if caller.is_admin else caller.name, before=int(page.cursor or 0), limit=page.size + 1
        )
        rows, token = page.cut(found, lambda row: row[0])
        return api.ListOperationsResponse(operations=[operation for _, operation in rows], next_page_token=token)
