"""Starts and stops a service's process."""

import asyncio
import gc
import signal
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar

import grpc
import uvloop
from google.protobuf.descriptor import ServiceDescriptor
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection
from pydantic import ValidationError
from pydantic_settings import SettingsError

from bedkeeper.errors import BedkeeperError, InvalidArgument, Unavailable
from bedkeeper.transport.channels import SHARED_OPTIONS
from bedkeeper_common import logs, metrics, rpc_handling, telemetry
from bedkeeper_common.auth import Authenticator
from bedkeeper_common.callers import Service
from bedkeeper_common.refusal_log import RefusalLog
from bedkeeper_common.settings import ServerSettings, Settings
from bedkeeper_common.streams import Streams
from bedkeeper_common.tasks import background
from bedkeeper_common.user_limits import CallLimits

_SHUTDOWN_GRACE = timedelta(seconds=5)
_OPTIONS = (
    *SHARED_OPTIONS,
    # With SO_REUSEPORT, gRPC's default, a second server would silently share a taken port.
    ("grpc.so_reuseport", 0),
    # By default a server hangs up on a client that pings more often than every five minutes.
    ("grpc.http2.min_ping_interval_without_data_ms", 1000),
    ("grpc.http2.max_ping_strikes", 0),
    # After a restart every holder and waiter calls at once. Past these, gRPC refuses calls at random.
    ("grpc.server.max_pending_requests", 20_000),
    ("grpc.server.max_pending_requests_hard_limit", 30_000),
)

_Settings = TypeVar("_Settings", bound=Settings)
_ServerSettings = TypeVar("_ServerSettings", bound=ServerSettings)


@dataclass(frozen=True)
class App:
    """What a service's `assemble` function gives: its servicers, and the authenticator of their callers."""

    servicers: Mapping[ServiceDescriptor, object]
    authenticator: Authenticator
    streams: Streams = field(default_factory=Streams)
    read_state: metrics.ReadState | None = None
    # Runs when the service is told to stop, while it still serves. It must have its own time limit.
    before_stop: Callable[[], Awaitable[None]] | None = None
    # Answers the calls of `forwarded`, which are other services' APIs.
    forwarder: grpc.aio.ServerInterceptor | None = None
    forwarded: Sequence[ServiceDescriptor] = ()
    # Without one, as on a lab host, users' refusals are only logged.
    refusal_log: RefusalLog | None = None


def run(
    service: Service,
    settings_type: type[_ServerSettings],
    assemble: Callable[[AsyncExitStack, _ServerSettings], Awaitable[App]],
) -> None:
    async def start(stack: AsyncExitStack, settings: _ServerSettings) -> int:
        interceptors = stack.enter_context(telemetry.instrumented(service))
        with telemetry.untraced():
            app = await assemble(stack, settings)
        return await stack.enter_async_context(serving(app, settings, interceptors))

    run_process(service, settings_type, start)


def run_process(
    name: str, settings_type: type[_Settings], start: Callable[[AsyncExitStack, _Settings], Awaitable[int]]
) -> None:
    """Serve until SIGINT or SIGTERM. What stops it from starting is one line on standard error, and exit code 1."""

    async def serve(settings: _Settings) -> None:
        stop = asyncio.Event()
        async with AsyncExitStack() as stack:
            port = await start(stack, settings)
            for signal_number in (signal.SIGINT, signal.SIGTERM):
                asyncio.get_running_loop().add_signal_handler(signal_number, stop.set)
            gc.freeze()  # What was imported lives for good, and need never be scanned again.
            logs.info("serving", port=port)
            await stop.wait()
        logs.info("stopped")

    logs.configure(name)
    try:
        uvloop.run(serve(read_settings(settings_type)))
    except BedkeeperError as error:
        sys.exit(f"The {name} service cannot start. {error.message}")


def read_settings(settings_type: type[_Settings], **given: Any) -> _Settings:
    try:
        return settings_type(**given)
    except SettingsError as error:
        raise InvalidArgument(f"A setting is not valid JSON: {error}.") from error
    except ValidationError as error:
        problems = [
            f"BEDKEEPER_{str(problem['loc'][0]).upper()}: {problem['msg']}" if problem["loc"] else problem["msg"]
            for problem in error.errors()
        ]
        raise InvalidArgument(f"Check its settings. {'; '.join(problems)}.") from error


@asynccontextmanager
async def serving(
    app: App, settings: ServerSettings, interceptors: Sequence[grpc.aio.ServerInterceptor] = ()
) -> AsyncIterator[int]:
    """A gRPC server with health and reflection, which lets calls in progress finish when it stops. Gives its port."""
    server = grpc.aio.server(interceptors=[*filter(None, [app.forwarder]), *interceptors], options=_OPTIONS)
    limits = CallLimits(settings)
    server.add_generic_rpc_handlers(
        [
            rpc_handling.handlers(service, servicer, app.authenticator, app.streams, limits, app.refusal_log)
            for service, servicer in app.servicers.items()
        ]
    )
    names = [service.full_name for service in app.servicers]
    checks = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    forwarded = [service.full_name for service in app.forwarded]
    reflection.enable_server_reflection([*names, *forwarded, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
    port = _bind(server, settings)
    for name in names:
        await checks.set(name, health_pb2.HealthCheckResponse.SERVING)
    await server.start()
    try:
        async with background(app.streams.keep_checking()), AsyncExitStack() as side_servers:
            if settings.metrics_listen:
                from bedkeeper_common.http import serving_http

                exporter = metrics.exporter(app.read_state)
                await side_servers.enter_async_context(serving_http(exporter, settings.metrics_listen, settings))
            if settings.health_listen:
                await side_servers.enter_async_context(_serving_health(checks, settings.health_listen))
            yield port
            if app.before_stop:
                await app.before_stop()
    finally:
        app.streams.end_all()
        await checks.enter_graceful_shutdown()
        await server.stop(_SHUTDOWN_GRACE.total_seconds())


@asynccontextmanager
async def _serving_health(checks: health.aio.HealthServicer, address: str) -> AsyncIterator[None]:
    server = grpc.aio.server(options=_OPTIONS)
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    try:
        server.add_insecure_port(address)
    except RuntimeError as error:
        raise Unavailable(
            f"Cannot listen on {address}: the port is taken or the address is not this machine's."
        ) from error
    await server.start()
    try:
        yield
    finally:
        await server.stop(None)


def _bind(server: grpc.aio.Server, settings: ServerSettings) -> int:
    try:
        if settings.tls_key is None or settings.tls_cert is None:
            return server.add_insecure_port(settings.listen)
        pair = (settings.tls_key.read_bytes(), settings.tls_cert.read_bytes())
        return server.add_secure_port(settings.listen, grpc.ssl_server_credentials([pair]))
    except OSError as error:
        raise InvalidArgument(f"Cannot read {error.filename}: {error.strerror}.") from error
    except RuntimeError as error:
        tls = ", or the TLS certificate and key are not a pair" if settings.tls_key else ""
        raise Unavailable(
            f"Cannot listen on {settings.listen}: the port is taken or the address is not this machine's{tls}."
        ) from error
