"""A gRPC proxy on loopback that can lose answers, and deliver requests late."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import grpc

from bedkeeper.contract.statuses import from_rpc_error
from bedkeeper.transport.channels import Transport


class LossyProxy(grpc.GenericRpcHandler):
    """Passes unary calls on. The next `losses[name]` answers to an RPC are dropped after the server has acted."""

    def __init__(self, channel):
        self._channel = channel
        self.losses = {}
        self._to_hold = None

    def hold_next(self, name):
        """The caller loses its connection, and the server hears nothing until `deliver_held` is called."""
        self._to_hold = name

    def service(self, details):
        def forward(request, context):
            metadata = [pair for pair in context.invocation_metadata() if pair[0].startswith(("auth", "bedkeeper"))]
            send = partial(self._channel.unary_unary(details.method), request, metadata=metadata)
            if (name := details.method.rpartition("/")[2]) == self._to_hold:
                self._to_hold, self.deliver_held = None, partial(_outcome_of, send)
                context.abort(grpc.StatusCode.UNAVAILABLE, "connection reset")
            try:
                answer = send()
            except grpc.RpcError as failure:
                context.set_trailing_metadata(failure.trailing_metadata())
                context.abort(failure.code(), failure.details())
            if self.losses.get(name):
                self.losses[name] -= 1
                context.abort(grpc.StatusCode.UNAVAILABLE, "connection reset")
            return answer

        return grpc.unary_unary_rpc_method_handler(forward)


def _outcome_of(send):
    try:
        send()
    except grpc.RpcError as failure:
        return from_rpc_error(failure, peer="the server", changes=True).reason
    return "OK"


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
