import asyncio

import grpc

from bedkeeper import aio
from bedkeeper.api.leases.v1 import lease_service_pb2 as api
from bedkeeper.api.leases.v1.lease_service_pb2_grpc import LeaseServiceServicer, add_LeaseServiceServicer_to_server
from bedkeeper.api.orchestrator.v1 import orchestrator_service_pb2_grpc as orchestrator
from bedkeeper.api.orchestrator.v1.orchestrator_service_pb2 import GetEndpointsResponse
from tests.support.waiting import eventually

# The least that HTTP/2 recommends.
PROXY_LIMIT = 100


class QuietLab(LeaseServiceServicer, orchestrator.OrchestratorServiceServicer):
    def __init__(self):
        self.watchers = []

    async def GetEndpoints(self, request, context):
        return GetEndpointsResponse()

    async def WatchEvents(self, request, context):
        self.watchers.append(context.peer())
        await asyncio.Event().wait()

    async def ListKeys(self, request, context):
        return api.ListKeysResponse()


async def test_open_streams_never_fill_a_connection():
    server, lab = grpc.aio.server(options=[("grpc.max_concurrent_streams", PROXY_LIMIT)]), QuietLab()
    add_LeaseServiceServicer_to_server(lab, server)
    orchestrator.add_OrchestratorServiceServicer_to_server(lab, server)
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    try:
        async with aio.Client(f"127.0.0.1:{port}", "token") as client:
            for _ in range(2):
                expected = len(lab.watchers) + PROXY_LIMIT + 1
                watches = [asyncio.ensure_future(anext(client.leases.watch())) for _ in range(PROXY_LIMIT + 1)]
                try:
                    await eventually(lambda expected=expected: len(lab.watchers) == expected)
                    assert await client.leases.closure() is None
                finally:
                    for watch in watches:
                        watch.cancel()
                    await asyncio.wait(watches)
        assert len(set(lab.watchers)) == 2
    finally:
        await server.stop(None)
