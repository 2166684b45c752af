"""Runs the lab board. It has no token of its own, and no database."""

from contextlib import AsyncExitStack
from functools import partial

from bedkeeper import Client
from bedkeeper_common import server
from bedkeeper_common.http import serving_http
from bedkeeper_common.settings import ServerSettings
from bedkeeper_web import app


class Settings(ServerSettings):
    # The orchestrator's.
    address: str


async def _start(stack: AsyncExitStack, settings: Settings) -> int:
    connect = partial(Client, settings.address, ca=settings.ca or "", insecure=settings.insecure, retry_for="3s")
    channel = stack.enter_context(settings.transport.channel(settings.address))
    return await stack.enter_async_context(serving_http(app.create(connect, channel), settings.listen, settings))


def main() -> None:
    server.run_process("board", Settings, _start)
