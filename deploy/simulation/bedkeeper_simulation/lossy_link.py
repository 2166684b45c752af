"""Stands between dispatch and the gateway adapter, as a network that can lose a gateway's answer."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc

from bedkeeper.api.adapter.v1.adapter_service_pb2 import (
    CallToolRequest,
    CallToolResponse,
    DownloadRequest,
    DownloadResponse,
)
from bedkeeper.api.adapter.v1.adapter_service_pb2_grpc import (
    AdapterServiceServicer,
    AdapterServiceStub,
    add_AdapterServiceServicer_to_server,
)
from bedkeeper.contract.addresses import address_of
from bedkeeper.transport.channels import Transport
from bedkeeper_common.ports import LOOPBACK


class LossyLink(AdapterServiceServicer):
    def __init__(self) -> None:
        self.address = ""
        # The adapter's address.
        self.upstream = ""
        # The gateway gets the next call of this tool, and the caller never hears of it.
        self.loses_next = ""

    def CallTool(self, request: CallToolRequest, context: grpc.ServicerContext) -> CallToolResponse:
        with Transport().channel(self.upstream) as channel:
            answer = AdapterServiceStub(channel).CallTool(request, metadata=tuple(context.invocation_metadata()))
        if request.tool == self.loses_next:
            self.loses_next = ""
            context.abort(grpc.StatusCode.UNAVAILABLE, "The connection was lost.")
        return answer

    def Download(self, request: DownloadRequest, context: grpc.ServicerContext) -> Iterator[DownloadResponse]:
        with Transport().channel(self.upstream) as channel:
            yield from AdapterServiceStub(channel).Download(request, metadata=tuple(context.invocation_metadata()))


@contextmanager
def lossy_link() -> Iterator[LossyLink]:
    link, server = LossyLink(), grpc.server(ThreadPoolExecutor(4))
    add_AdapterServiceServicer_to_server(link, server)
    link.address = address_of(LOOPBACK, server.add_insecure_port(address_of(LOOPBACK, 0)))
    server.start()
    try:
        yield link
    finally:
        server.stop(None)
