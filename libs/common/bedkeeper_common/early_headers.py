"""Keeps a call that is slow to answer open behind a proxy.

nginx gives up on a call whose response headers take 60 s. Once it has them, the server's pings keep the call open.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import timedelta

import grpc

_SLOW = timedelta(seconds=2)


@asynccontextmanager
async def headers_sent_if_slow(context: "grpc.aio.ServicerContext[bytes, bytes]") -> AsyncIterator[None]:
    """For a unary call. A quick one still sends its headers and its answer in one write."""
    sending: list[asyncio.Task[None]] = []
    timer = asyncio.get_running_loop().call_later(
        _SLOW.total_seconds(), lambda: sending.append(asyncio.create_task(context.send_initial_metadata(())))
    )
    try:
        yield
    finally:
        timer.cancel()
        if sending:  # Until it is done, gRPC would send the headers again with the answer.
            await asyncio.gather(*sending, return_exceptions=True)
