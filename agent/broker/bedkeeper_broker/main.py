"""Wires together a broker that runs alone."""

from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

from pydantic import Field, model_validator

from bedkeeper.api.broker.v1.broker_service_pb2 import DESCRIPTOR
from bedkeeper.contract.brokers import lone_broker_id
from bedkeeper.contract.keys import fold
from bedkeeper.errors import InvalidArgument, Unavailable
from bedkeeper_broker import running
from bedkeeper_broker.host_locks import lock
from bedkeeper_common import server, tokens
from bedkeeper_common.callers import Service
from bedkeeper_common.peers import Peer
from bedkeeper_common.settings import PeerSettings
from bedkeeper_common.trust import follow_identity


class Settings(PeerSettings, running.BrokerSettings):
    # As the manifest's connections name it.
    broker_name: str = Field(min_length=1)
    broker_state: Path
    orchestrator_address: str
    # What clients are told, if it is not `listen`.
    advertise_broker: str = ""

    @model_validator(mode="before")
    @classmethod
    def _identity_through_the_orchestrator(cls, given: dict[str, Any]) -> dict[str, Any]:
        return given | {"identity_address": given.get("orchestrator_address", "")}


async def assemble(stack: AsyncExitStack, settings: Settings) -> server.App:
    name, address = fold(settings.broker_name), settings.advertise_broker or settings.listen
    if address.startswith(("0.0.0.0:", "[::]:")) or address.endswith(":0"):
        raise InvalidArgument(f"Clients cannot connect to {address}. Set BEDKEEPER_ADVERTISE_BROKER to HOST:PORT.")
    if tokens.agent_id_of(settings.service_token.get_secret_value()) != lone_broker_id(name):
        raise InvalidArgument(
            f"BEDKEEPER_SERVICE_TOKEN is not for the broker {name}. On the hub, get one with "
            f"`bedkeeperd service-token broker --name {name}`."
        )
    try:
        stack.enter_context(lock(settings.broker_locks, f"broker {name}"))
    except OSError as error:
        raise Unavailable(f"Cannot take the name {name}: {error}.") from error
    orchestrator = await stack.enter_async_context(Peer(Service.ORCHESTRATOR, settings.orchestrator_address, settings))
    broker = await running.start(stack, settings, orchestrator, name=name, state=settings.broker_state, address=address)
    authenticator = await follow_identity(stack, settings, None, agent_id=lone_broker_id(name))
    return server.App({DESCRIPTOR.services_by_name["BrokerService"]: broker}, authenticator)


def main() -> None:
    server.run(Service.BROKER, Settings, assemble)
