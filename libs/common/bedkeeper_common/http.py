"""Serves HTTP beside or in place of gRPC, under the same certificate."""

import asyncio
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any

import uvicorn

from bedkeeper.errors import InvalidArgument, Unavailable
from bedkeeper_common.settings import ServerSettings
from bedkeeper_common.tasks import exit_on_failure

_SHUTDOWN_GRACE_S = 5


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leave signal handling to the program that runs this server."""
        yield


def listen_on(address: str) -> socket.socket:
    host, _, port = address.rpartition(":")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host.strip("[]"), int(port)), family=family)
    except (OSError, OverflowError) as error:
        raise Unavailable(f"Cannot listen on {address}: {error}.") from error


@asynccontextmanager
async def serving_http(app: Any, address: str, settings: ServerSettings) -> AsyncIterator[int]:
    """An ASGI application, for the length of the block. Gives its port."""
    config = uvicorn.Config(
        app,
        ssl_certfile=settings.tls_cert,
        ssl_keyfile=settings.tls_key,
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        server_header=False,
        timeout_graceful_shutdown=_SHUTDOWN_GRACE_S,
    )
    try:
        config.load()
    except OSError as error:
        raise InvalidArgument(f"Cannot use the TLS certificate and key: {error}.") from error
    with listen_on(address) as listener:
        server = _Server(config)
        task = asyncio.create_task(server.serve([listener]))
        task.add_done_callback(exit_on_failure)
        try:
            yield listener.getsockname()[1]
        finally:
            server.should_exit = True
            await task
