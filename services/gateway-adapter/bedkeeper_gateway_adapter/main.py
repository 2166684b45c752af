"""Wires the gateway adapter together."""

from contextlib import AsyncExitStack
from pathlib import Path

from bedkeeper.api.adapter.v1.adapter_service_pb2 import DESCRIPTOR
from bedkeeper_common import server
from bedkeeper_common.callers import Service
from bedkeeper_common.peers import Peer
from bedkeeper_common.settings import PeerSettings
from bedkeeper_common.tickets import AgentTickets
from bedkeeper_common.trust import follow_identity
from bedkeeper_gateway_adapter.rpc import AdapterServicer


class Settings(PeerSettings):
    # A folder with one file for each secret.
    secrets: Path | None = None


async def assemble(stack: AsyncExitStack, settings: Settings) -> server.App:
    identity = await stack.enter_async_context(Peer(Service.IDENTITY, settings.identity_address, settings))
    servicer = AdapterServicer(settings.secrets, AgentTickets(identity))
    servicers = {DESCRIPTOR.services_by_name["AdapterService"]: servicer}
    return server.App(servicers, await follow_identity(stack, settings, None))


def main() -> None:
    server.run(Service.GATEWAY_ADAPTER, Settings, assemble)
