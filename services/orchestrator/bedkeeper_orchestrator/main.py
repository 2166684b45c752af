"""Wires the orchestrator together."""

from contextlib import AsyncExitStack
from functools import partial

from google.protobuf.descriptor import ServiceDescriptor
from pydantic import ByteSize, Field

from bedkeeper.api.orchestrator.v1.lab_host_service_pb2 import DESCRIPTOR as LAB_HOST_API
from bedkeeper.api.orchestrator.v1.notice_service_pb2 import DESCRIPTOR as NOTICE_API
from bedkeeper.api.orchestrator.v1.orchestrator_service_pb2 import DESCRIPTOR, GetEndpointsResponse
from bedkeeper_common import server
from bedkeeper_common.callers import Service
from bedkeeper_common.cleaning import Chore, repeat_chores
from bedkeeper_common.database import connect
from bedkeeper_common.durations import Retention
from bedkeeper_common.migrations import migrate
from bedkeeper_common.peers import Peer
from bedkeeper_common.refusal_log import report_refusals
from bedkeeper_common.settings import ServiceSettings
from bedkeeper_common.streams import Streams
from bedkeeper_common.tasks import background
from bedkeeper_common.trust import follow_identity
from bedkeeper_orchestrator import retention
from bedkeeper_orchestrator.dependencies import Dependencies
from bedkeeper_orchestrator.forwarding import FORWARDED, Forwarder, warn_holders
from bedkeeper_orchestrator.lab_hosts.changes import LeaseChanges
from bedkeeper_orchestrator.lab_hosts.rpc import LabHostServicer
from bedkeeper_orchestrator.metrics import read_state
from bedkeeper_orchestrator.notices.rpc import NoticeServicer
from bedkeeper_orchestrator.notices.store import NoticeStore
from bedkeeper_orchestrator.notices.wiring import start_notices
from bedkeeper_orchestrator.reservations import Reservations
from bedkeeper_orchestrator.rpc import OrchestratorServicer
from bedkeeper_orchestrator.runs import Runs
from bedkeeper_orchestrator.store import Store
from bedkeeper_orchestrator.waits.asked_before import AskedBefore
from bedkeeper_orchestrator.waits.service import Waits
from bedkeeper_orchestrator.waits.store import WaitStore


class Settings(ServiceSettings):
    inventory_address: str
    leases_address: str
    # Empty in a lab that runs no jobs.
    dispatch_address: str = ""
    # The addresses that GetEndpoints gives, where they differ from those that the orchestrator uses.
    advertise_identity: str = ""
    advertise_inventory: str = ""
    advertise_leases: str = ""
    advertise_dispatch: str = ""
    # Without it, the runs of bookings and jobs are kept.
    run_retention: Retention | None = None
    user_search_bytes: ByteSize = Field(default=ByteSize(5 * 2**30), gt=0)


async def assemble(stack: AsyncExitStack, settings: Settings) -> server.App:
    database = await stack.enter_async_context(connect(settings, Service.ORCHESTRATOR))
    await migrate(database, "bedkeeper_orchestrator")
    deps = Dependencies(
        inventory=await stack.enter_async_context(Peer(Service.INVENTORY, settings.inventory_address, settings)),
        leases=await stack.enter_async_context(Peer(Service.LEASES, settings.leases_address, settings)),
        dispatch=await stack.enter_async_context(Peer(Service.DISPATCH, settings.dispatch_address, settings))
        if settings.dispatch_address
        else None,
    )
    endpoints = GetEndpointsResponse(
        identity=settings.advertise_identity or settings.identity_address,
        inventory=settings.advertise_inventory or settings.inventory_address,
        leases=settings.advertise_leases or settings.leases_address,
        dispatch=settings.advertise_dispatch or settings.dispatch_address,
    )
    store, wait_store = Store(database, settings.user_search_bytes), WaitStore(database)
    chores: list[Chore] = [partial(retention.delete_expired, database), wait_store.delete_expired]
    if settings.run_retention:
        chores.append(partial(retention.delete_old_runs, database, deps, settings.run_retention))
    await stack.enter_async_context(background(repeat_chores(*chores)))
    authenticator = await follow_identity(stack, settings, database)
    runs = Runs(deps, store)
    refusal_log = await report_refusals(stack, settings)
    waits = Waits(runs, wait_store, AskedBefore(deps, store, wait_store), authenticator, refusal_log)
    await stack.enter_async_context(background(waits.follow_forever()))
    reservations = Reservations(deps, runs, authenticator)
    await stack.enter_async_context(background(reservations.start_forever()))
    servicers: dict[ServiceDescriptor, object] = {
        DESCRIPTOR.services_by_name["OrchestratorService"]: OrchestratorServicer(
            deps, store, runs, waits, reservations, endpoints
        )
    }
    changes = LeaseChanges(deps)
    await stack.enter_async_context(background(changes.follow_forever()))
    servicers[LAB_HOST_API.services_by_name["LabHostService"]] = LabHostServicer(
        deps, changes, authenticator, NoticeStore(database)
    )
    # Connections of their own, so that a caller's upload or crowd of watches is not in the way of a run's steps.
    peers = {
        service: await stack.enter_async_context(Peer(service, address, settings))
        for service in set(FORWARDED.values())
        if (address := getattr(settings, f"{service}_address"))
    }
    await start_notices(stack, database, authenticator, peers)
    servicers[NOTICE_API.services_by_name["NoticeService"]] = NoticeServicer(database)
    streams = Streams()
    return server.App(
        servicers,
        authenticator,
        streams,
        partial(read_state, deps, database),
        before_stop=partial(warn_holders, peers[Service.LEASES]),
        forwarder=Forwarder(peers, streams),
        forwarded=list(FORWARDED),
        refusal_log=refusal_log,
    )


def main() -> None:
    server.run(Service.ORCHESTRATOR, Settings, assemble)
