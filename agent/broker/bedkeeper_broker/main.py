"""Wires the broker together."""

import sqlite3
from contextlib import AsyncExitStack, closing
from functools import partial
from pathlib import Path

from pydantic import ByteSize, Field

from bedkeeper.api.broker.v1.broker_service_pb2 import DESCRIPTOR
from bedkeeper.api.inventory.v1.instrument_service_pb2 import AnnounceBrokerRequest
from bedkeeper.contract.keys import fold
from bedkeeper.errors import InvalidArgument, Unavailable
from bedkeeper_broker.device_queue import Dependencies, LeaseClient
from bedkeeper_broker.host_locks import lock
from bedkeeper_broker.instruments import InstrumentRegistry
from bedkeeper_broker.journal import DEFAULT_BYTES_PER_USER, Journal
from bedkeeper_broker.open_resources import OpenResources
from bedkeeper_broker.rpc import BrokerServicer
from bedkeeper_common import server
from bedkeeper_common.callers import Service
from bedkeeper_common.cleaning import Chore, repeat_chores
from bedkeeper_common.durations import Retention
from bedkeeper_common.peers import Peer
from bedkeeper_common.settings import PeerSettings
from bedkeeper_common.tasks import background
from bedkeeper_common.trust import follow_identity


class Settings(PeerSettings):
    # As the manifest's connections name it.
    broker_name: str = Field(min_length=1)
    broker_state: Path
    leases_address: str
    inventory_address: str
    # What clients are told, if it is not `listen`.
    advertise_broker: str = ""
    # Every broker of a host must have the same.
    broker_locks: Path = Path("/run/lock")
    visa_library: str = "@py"
    # Without it, the log is kept.
    broker_log_retention: Retention | None = None
    user_broker_log_bytes: ByteSize = Field(default=ByteSize(DEFAULT_BYTES_PER_USER), gt=0)


async def assemble(stack: AsyncExitStack, settings: Settings) -> server.App:
    address = settings.advertise_broker or settings.listen
    if address.startswith(("0.0.0.0:", "[::]:")) or address.endswith(":0"):
        raise InvalidArgument(f"Clients cannot connect to {address}. Set BEDKEEPER_ADVERTISE_BROKER to HOST:PORT.")
    try:
        stack.enter_context(lock(settings.broker_locks, f"broker {fold(settings.broker_name)}"))
        settings.broker_state.mkdir(0o700, parents=True, exist_ok=True)
        stack.enter_context(lock(settings.broker_state, "state"))
        journal = stack.enter_context(
            closing(Journal(settings.broker_state / "broker.sqlite", settings.user_broker_log_bytes))
        )
    except (OSError, sqlite3.Error) as error:
        raise Unavailable(f"Cannot take the name {settings.broker_name} and its state: {error}.") from error
    leases = await stack.enter_async_context(Peer(Service.LEASES, settings.leases_address, settings))
    registry = InstrumentRegistry(
        Dependencies(journal, OpenResources(settings.broker_locks, settings.visa_library), LeaseClient(leases)),
        await stack.enter_async_context(Peer(Service.INVENTORY, settings.inventory_address, settings)),
        AnnounceBrokerRequest(broker=settings.broker_name, address=address),
    )
    await registry.recover()
    await stack.enter_async_context(background(registry.refresh_forever()))
    chores: list[Chore] = [journal.delete_expired_refusals]
    if settings.broker_log_retention:
        chores.append(partial(journal.delete_old_operations, settings.broker_log_retention))
    await stack.enter_async_context(background(repeat_chores(*chores)))
    servicers = {DESCRIPTOR.services_by_name["BrokerService"]: BrokerServicer(registry)}
    return server.App(servicers, await follow_identity(stack, settings, None))


def main() -> None:
    server.run(Service.BROKER, Settings, assemble)
