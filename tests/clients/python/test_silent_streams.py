"""A proxy may cut a stream that is silent. That is no outage, however often it happens."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from types import SimpleNamespace

import grpc
import pytest

from bedkeeper import errors
from bedkeeper.api.dispatch.v1.dispatch_service_pb2 import ReadJobOutputRequest, ReadJobOutputResponse
from bedkeeper.transport import connection, retries, streams
from bedkeeper.transport.target import find_target


class Cutting(grpc.GenericRpcHandler):
    def __init__(self):
        self.now, self.silences = 0, []

    def service(self, details):
        if details.method.endswith("GetEndpoints"):
            return grpc.unary_unary_rpc_method_handler(lambda *_: b"")
        return grpc.unary_stream_rpc_method_handler(self.output)

    def output(self, _request, context):
        if self.silences:
            self.now += self.silences.pop()
            context.abort(grpc.StatusCode.UNAVAILABLE, "stream timeout")
        yield ReadJobOutputResponse(content=b"at last").SerializeToString()


def test_cuts_after_long_silences_do_not_add_up_but_quick_failures_do(monkeypatch):
    proxy = Cutting()
    for module in (connection, retries, streams):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: proxy.now, sleep=lambda _: None))
    with ThreadPoolExecutor(2) as threads:
        server = grpc.server(threads, handlers=[proxy])
        address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        server.start()
        lab = connection.Connection(find_target(address, "token", "", False), timedelta(seconds=10))
        try:
            proxy.silences = [60] * 3
            assert [each.content for each in streams.Stream(lab, ReadJobOutputRequest())] == [b"at last"]
            proxy.silences = [10] * 3
            with pytest.raises(errors.Unavailable):
                list(streams.Stream(lab, ReadJobOutputRequest()))
        finally:
            lab.close()
            server.stop(None).wait()
