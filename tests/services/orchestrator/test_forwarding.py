"""The orchestrator passes the other services' public calls on, and adds nothing of its own."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager
from importlib import import_module

import grpc
import pytest
from google.protobuf import descriptor_pool

from bedkeeper import errors
from bedkeeper.contract.statuses import from_rpc_error, to_status
from bedkeeper.transport.channels import SHARED_OPTIONS, Transport
from bedkeeper_common.callers import Service, Users
from bedkeeper_common.peers import Peer
from bedkeeper_common.settings import PeerSettings
from bedkeeper_common.streams import Streams
from bedkeeper_orchestrator.forwarding import (
    FOR_SERVICES_ONLY,
    FORWARDED,
    STREAMS_AT_ONCE,
    UNARY_CALLS_AT_ONCE,
    Forwarder,
)
from tests.support.hub import APIS
from tests.support.waiting import eventually

LEASES = "/bedkeeper.api.leases.v1.LeaseService/"


def test_exactly_the_calls_that_a_user_or_an_agent_may_make_are_forwarded():
    public = set()
    for service, name in APIS.values():
        if service not in (Service.ORCHESTRATOR, Service.GATEWAY_ADAPTER):
            api = descriptor_pool.Default().FindServiceByName(name)
            servicer = getattr(import_module(f"bedkeeper_{service}.main"), f"{api.name}r")
            policies = {method.name: getattr(servicer, method.name).policy for method in api.methods}
            public |= {(api.name, rpc) for rpc, each in policies.items() if each.users is not Users.NONE or each.agents}
    known = {(api.name, method.name) for api in FORWARDED for method in api.methods}
    kept_back = {(api, rpc) for api, rpcs in FOR_SERVICES_ONLY.items() for rpc in rpcs}
    assert kept_back <= known
    assert known - kept_back == public


class Scripted(grpc.GenericRpcHandler):
    """A lease service that does what the request says."""

    def __init__(self):
        self.calls, self.sent = [], 0
        self.began, self.cancelled = asyncio.Event(), asyncio.Event()

    def service(self, details):
        if details.method.endswith("WatchEvents"):
            return grpc.unary_stream_rpc_method_handler(self.flood)
        return grpc.unary_unary_rpc_method_handler(self.answer)

    async def answer(self, request, context):
        self.calls.append((dict(context.invocation_metadata()), context.time_remaining()))
        if request == b"refuse":
            status = to_status(errors.LeaseUnavailable("Bob has it.", holder="bob"))
            await context.abort(status.code, status.details, status.trailing_metadata)
        if request == b"hang":
            self.began.set()
            try:
                await asyncio.Future()
            finally:
                self.cancelled.set()
        return request

    async def flood(self, _request, context):
        try:
            while True:
                await context.write(bytes(2**20))
                self.sent += 1
        finally:
            self.cancelled.set()


@asynccontextmanager
async def started(**parts):
    server = grpc.aio.server(options=SHARED_OPTIONS, **parts)
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    await server.start()
    try:
        yield server, address
    finally:
        await server.stop(None)


async def error_of(call):
    with pytest.raises(grpc.RpcError) as failure:
        await call
    return from_rpc_error(failure.value, peer="the lab", changes=True)


async def test_a_call_crosses_unchanged_and_what_was_not_sent_is_told_from_what_may_have_been():
    scripted, streams = Scripted(), Streams()
    async with AsyncExitStack() as stack:
        service, address = await stack.enter_async_context(started(handlers=[scripted]))
        settings = PeerSettings(listen="127.0.0.1:0", identity_address="", service_token="the orchestrator's own")
        peers = {Service.LEASES: await stack.enter_async_context(Peer(Service.LEASES, address, settings))}
        _, door = await stack.enter_async_context(started(interceptors=[Forwarder(peers, streams)]))
        channel = await stack.enter_async_context(Transport().aio_channel(door))
        acquire, watch = channel.unary_unary(LEASES + "AcquireLease"), channel.unary_stream(LEASES + "WatchEvents")

        headers = {"authorization": "Bearer mine", "traceparent": "a trace", "bedkeeper-after-lost-answer": "true"}
        assert await acquire(b"\xff no proto", metadata=[*headers.items(), ("x-hop", "1")], timeout=500)
        assert await acquire(b"no token") == b"no token"
        (first, deadline), (second, no_deadline) = scripted.calls
        assert first == headers | {"user-agent": first["user-agent"]}
        assert (400 < deadline < 600, no_deadline, list(second)) == (True, None, ["user-agent"])

        refusal = await error_of(acquire(b"refuse"))
        assert (refusal.reason, refusal.message, refusal.metadata) == (
            "LEASE_UNAVAILABLE",
            "Bob has it.",
            {"holder": "bob"},
        )
        assert (await error_of(channel.unary_unary(LEASES + "PinKeys")(b""))).reason == "NOT_AVAILABLE_TO_YOU"
        no_jobs = await error_of(
            channel.unary_stream("/bedkeeper.api.dispatch.v1.DispatchService/WatchJob")(b"").read()
        )
        assert "no dispatch service" in no_jobs.message
        assert len(scripted.calls) == 3

        call = acquire(b"hang")
        await scripted.began.wait()
        call.cancel()
        await scripted.cancelled.wait()

        # A reader that has stopped holds up its own stream, and no other call.
        scripted.cancelled.clear()
        stalled = watch(b"")
        await stalled.read()
        for _ in range(100):
            await acquire(b"")
        assert scripted.sent < 12
        stalled.cancel()
        await scripted.cancelled.wait()

        async def read_all(stream):
            async for _ in stream:
                streams.end_all()

        assert (await error_of(read_all(watch(b"")))).reason == "OUTCOME_UNKNOWN"

        scripted.began.clear()
        scripted.calls.clear()
        call = acquire(b"hang")
        await scripted.began.wait()
        await service.stop(None)
        lost = await error_of(call)
        assert (lost.reason, len(scripted.calls)) == ("OUTCOME_UNKNOWN", 1)
        assert address not in lost.message
        assert (await error_of(acquire(b""))).reason == "UNAVAILABLE"


class Slow(grpc.GenericRpcHandler):
    """A lease service that takes up no stream of the crowd's until it is told to, and answers no wait."""

    def __init__(self):
        self.open, self.is_ready = [], asyncio.Event()

    def service(self, details):
        if details.method.endswith("WatchEvents"):
            return grpc.unary_stream_rpc_method_handler(self.serve)
        return grpc.unary_unary_rpc_method_handler(self.serve)

    async def serve(self, request, context):
        self.open.append(request)
        try:
            if request == b"heartbeat":
                return request
            if request == b"crowd":
                await self.is_ready.wait()
            if request != b"wait":
                await context.write(request)
            await asyncio.Future()
        finally:
            self.open.remove(request)

    async def has(self, count, request):
        async def is_so():
            return self.open.count(request) == count

        await eventually(is_so)


async def test_a_crowd_of_streams_opens_a_few_at_a_time_and_holds_up_no_other_call():
    slow = Slow()
    async with AsyncExitStack() as stack:
        _, address = await stack.enter_async_context(started(handlers=[slow]))
        settings = PeerSettings(listen="127.0.0.1:0", identity_address="", service_token="the orchestrator's own")
        peers = {Service.LEASES: await stack.enter_async_context(Peer(Service.LEASES, address, settings))}
        _, door = await stack.enter_async_context(started(interceptors=[Forwarder(peers, Streams())]))
        channel = await stack.enter_async_context(Transport().aio_channel(door))
        unary, watch = channel.unary_unary(LEASES + "AcquireLease"), channel.unary_stream(LEASES + "WatchEvents")
        busy = [("authorization", "Bearer busy")]

        crowd = [watch(b"crowd", metadata=busy) for _ in range(5 * STREAMS_AT_ONCE)]
        await slow.has(STREAMS_AT_ONCE, b"crowd")
        for other in ([("authorization", "Bearer other")], [*busy, ("bedkeeper-act-for", "alice")]):
            assert await watch(b"other", metadata=other).read() == b"other"
        assert await unary(b"heartbeat", metadata=busy) == b"heartbeat"
        assert slow.open.count(b"crowd") == STREAMS_AT_ONCE

        # One that is given up, in its turn or before it, leaves the turn to the rest.
        for given_up in crowd[::2]:
            given_up.cancel()
        slow.is_ready.set()
        assert {await stream.read() for stream in crowd[1::2]} == {b"crowd"}
        for stream in crowd:
            stream.cancel()
        await slow.has(0, b"crowd")

        # Calls that wait for their answer do not keep their turns.
        waits = [unary(b"wait", metadata=busy) for _ in range(UNARY_CALLS_AT_ONCE + 1)]
        await slow.has(len(waits), b"wait")
