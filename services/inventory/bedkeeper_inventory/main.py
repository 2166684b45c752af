"""Wires the inventory service together."""

from contextlib import AsyncExitStack
from functools import partial

from bedkeeper.api.inventory.v1 import (
    assignment_service_pb2,
    bed_service_pb2,
    document_service_pb2,
    instrument_service_pb2,
)
from bedkeeper_common import request_ids, server
from bedkeeper_common.callers import Service
from bedkeeper_common.cleaning import repeat_chores
from bedkeeper_common.database import connect
from bedkeeper_common.migrations import migrate
from bedkeeper_common.peers import Peer
from bedkeeper_common.refusal_log import report_refusals
from bedkeeper_common.settings import ServiceSettings
from bedkeeper_common.tasks import background
from bedkeeper_common.trust import follow_identity
from bedkeeper_inventory.catalog import Catalog
from bedkeeper_inventory.cover_new_keys import NewKeyCoverer
from bedkeeper_inventory.doubt import DOUBT_PERIOD, record_doubts
from bedkeeper_inventory.lease_service_sync import follow_forever
from bedkeeper_inventory.observations_backfill import backfill_observations
from bedkeeper_inventory.policy.sender import PolicySender
from bedkeeper_inventory.publishing import Publisher
from bedkeeper_inventory.rpc.assignments import AssignmentServicer
from bedkeeper_inventory.rpc.beds import BedServicer
from bedkeeper_inventory.rpc.documents import DocumentServicer
from bedkeeper_inventory.rpc.instruments import InstrumentServicer
from bedkeeper_inventory.units import UnitSender


class Settings(ServiceSettings):
    # Without it, a manifest that adds or moves devices is refused, and no bed is cleaned or checked.
    leases_address: str | None = None


async def assemble(stack: AsyncExitStack, settings: Settings) -> server.App:
    database = await stack.enter_async_context(connect(settings, Service.INVENTORY))
    await migrate(database, "bedkeeper_inventory")
    catalog = Catalog(database)
    await backfill_observations(database, catalog)
    address = settings.leases_address
    leases = await stack.enter_async_context(Peer(Service.LEASES, address, settings)) if address else None
    units = UnitSender(database, catalog, leases)
    await stack.enter_async_context(background(follow_forever(units.follow, "units_put_off")))
    policies = PolicySender(database, catalog, leases)
    await stack.enter_async_context(background(follow_forever(policies.follow, "policy_put_off")))
    authenticator = await follow_identity(stack, settings, database)
    publisher = Publisher(database, catalog, NewKeyCoverer(leases), units, policies, authenticator)
    documents = DocumentServicer(database, publisher)
    servicers = {
        assignment_service_pb2.DESCRIPTOR.services_by_name["AssignmentService"]: AssignmentServicer(catalog),
        document_service_pb2.DESCRIPTOR.services_by_name["DocumentService"]: documents,
        bed_service_pb2.DESCRIPTOR.services_by_name["BedService"]: BedServicer(catalog),
        instrument_service_pb2.DESCRIPTOR.services_by_name["InstrumentService"]: InstrumentServicer(database, catalog),
    }
    await stack.enter_async_context(background(repeat_chores(partial(request_ids.delete_expired, database))))
    identity = await stack.enter_async_context(Peer(Service.IDENTITY, settings.identity_address, settings))
    doubting = repeat_chores(partial(record_doubts, catalog, database, identity), period=DOUBT_PERIOD)
    await stack.enter_async_context(background(doubting))
    return server.App(servicers, authenticator, refusal_log=await report_refusals(stack, settings))


def main() -> None:
    server.run(Service.INVENTORY, Settings, assemble)
