"""A gRPC proxy on loopback that can lose answers."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc

from bedkeeper.channels import Transport


class LossyProxy(grpc.GenericRpcHandler):
    """Passes unary calls on. The next `losses[name]` answers to an RPC are dropped after the server has acted."""

    def __init__(self, channel):
        self._channel = channel
        self.losses = {}

    def service(self, details):
        def forward(request, context):
            metadata = [pair for pair in context.invocation_metadata() if pair[0] == "authorization"]
            try:
                answer = self._channel.unary_unary(details.method)(request, metadata=metadata)
            except grpc.RpcError as failure:
                context.set_trailing_metadata(failure.trailing_metadata())
                context.abort(failure.code(), failure.details())
            name = details.method.rpartition("/")[2]
            if self.losses.get(name):
                self.losses[name] -= 1
                context.abort(grpc.StatusCode.UNAVAILABLE, "connection reset")
            return answer

        return grpc.unary_unary_rpc_method_handler(forward)


@contextmanager
def lossy_proxy(address):
    with Transport().channel(address) as channel, ThreadPoolExecutor(4) as threads:
        proxy = LossyProxy(channel)
        server = grpc.server(threads, handlers=[proxy])
        proxy.address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        server.start()
        try:
            yield proxy
        finally:
            server.stop(None).wait()
