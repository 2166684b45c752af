"""Starts a broker, inside an agent or alone."""

import sqlite3
from contextlib import AsyncExitStack, closing
from functools import partial
from pathlib import Path

from pydantic import ByteSize, Field

from bedkeeper.errors import Unavailable
from bedkeeper_broker.device_queue import Dependencies
from bedkeeper_broker.host_locks import lock
from bedkeeper_broker.instruments import InstrumentRegistry
from bedkeeper_broker.journal import DEFAULT_BYTES_PER_USER, Journal
from bedkeeper_broker.lease_client import LeaseClient
from bedkeeper_broker.open_resources import OpenResources
from bedkeeper_broker.rpc import BrokerServicer
from bedkeeper_common.cleaning import Chore, repeat_chores
from bedkeeper_common.durations import Retention
from bedkeeper_common.peers import Peer
from bedkeeper_common.settings import Settings
from bedkeeper_common.tasks import background


class BrokerSettings(Settings):
    # Every broker of a host must have the same.
    broker_locks: Path = Path("/run/lock")
    visa_library: str = "@py"
    # Without it, the log is kept.
    broker_log_retention: Retention | None = None
    user_broker_log_bytes: ByteSize = Field(default=ByteSize(DEFAULT_BYTES_PER_USER), gt=0)


async def start(
    stack: AsyncExitStack, settings: BrokerSettings, orchestrator: Peer, *, name: str, state: Path, address: str = ""
) -> BrokerServicer:
    """It runs until `stack` closes, and does not wait for the hub. Inside an agent it has no address of its own."""
    try:
        journal = _open_journal(stack, state, settings)
    except (OSError, sqlite3.Error) as error:
        raise Unavailable(f"Cannot take the state of the broker {name}: {error}.") from error
    open_resources = OpenResources(settings.broker_locks, settings.visa_library)
    dependencies = Dependencies(journal, open_resources, LeaseClient(orchestrator))
    registry = InstrumentRegistry(dependencies, orchestrator, name, address)
    await registry.recover()
    await stack.enter_async_context(background(registry.refresh_forever()))
    chores: list[Chore] = [journal.delete_expired_refusals]
    if settings.broker_log_retention:
        chores.append(partial(journal.delete_old_operations, settings.broker_log_retention))
    await stack.enter_async_context(background(repeat_chores(*chores)))
    return BrokerServicer(registry)


def _open_journal(stack: AsyncExitStack, state: Path, settings: BrokerSettings) -> Journal:
    state.mkdir(0o700, parents=True, exist_ok=True)
    stack.enter_context(lock(state, "state"))
    return stack.enter_context(closing(Journal(state / "broker.sqlite", settings.user_broker_log_bytes)))
