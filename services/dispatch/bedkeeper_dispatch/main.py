"""Wires dispatch together."""

from contextlib import AsyncExitStack
from datetime import timedelta
from functools import partial
from pathlib import Path

from pydantic import ByteSize, Field

from bedkeeper.api.dispatch.v1 import notice_source_service_pb2
from bedkeeper.api.dispatch.v1.dispatch_service_pb2 import DESCRIPTOR
from bedkeeper_common import request_ids, server
from bedkeeper_common.callers import Service
from bedkeeper_common.cleaning import Chore, repeat_chores
from bedkeeper_common.database import connect
from bedkeeper_common.durations import PositiveDuration, Retention
from bedkeeper_common.migrations import migrate
from bedkeeper_common.peers import Peer
from bedkeeper_common.refusal_log import report_refusals
from bedkeeper_common.settings import ServiceSettings
from bedkeeper_common.tasks import background
from bedkeeper_common.trust import follow_identity
from bedkeeper_dispatch.bundles import delete_unchecked_parts
from bedkeeper_dispatch.dependencies import Dependencies, Timing
from bedkeeper_dispatch.files.copying import Copier
from bedkeeper_dispatch.metrics import read_state
from bedkeeper_dispatch.notice_source import NoticeSource
from bedkeeper_dispatch.retention import JobCleaner
from bedkeeper_dispatch.rpc import DispatchServicer
from bedkeeper_dispatch.store import Store
from bedkeeper_dispatch.worker import Worker


class Settings(ServiceSettings):
    leases_address: str
    inventory_address: str
    gateway_adapter_address: str
    orchestrator_address: str
    job_read_every: PositiveDuration = timedelta(seconds=1)
    job_patience: PositiveDuration = timedelta(minutes=2)
    job_claim_for: PositiveDuration = timedelta(seconds=6)
    # The folder for jobs' files and output, which all replicas share. Without it, none are copied.
    job_files: Path | None = None
    # For evidence, files and bundles. Without it, they are kept.
    job_retention: Retention | None = None
    user_job_bytes: ByteSize = Field(default=ByteSize(100 * 2**30), gt=0)


async def assemble(stack: AsyncExitStack, settings: Settings) -> server.App:
    database = await stack.enter_async_context(connect(settings, Service.DISPATCH))
    await migrate(database, "bedkeeper_dispatch")
    authenticator = await follow_identity(stack, settings, database)
    deps = Dependencies(
        Store(database, settings.user_job_bytes, settings.job_files),
        Timing(settings.job_read_every, settings.job_patience, settings.job_claim_for),
        authenticator,
        leases=await stack.enter_async_context(Peer(Service.LEASES, settings.leases_address, settings)),
        inventory=await stack.enter_async_context(Peer(Service.INVENTORY, settings.inventory_address, settings)),
        orchestrator=await stack.enter_async_context(
            Peer(Service.ORCHESTRATOR, settings.orchestrator_address, settings)
        ),
        adapter=await stack.enter_async_context(
            Peer(Service.GATEWAY_ADAPTER, settings.gateway_adapter_address, settings)
        ),
    )
    await stack.enter_async_context(background(Worker(deps).run()))
    if settings.job_files:
        await stack.enter_async_context(background(Copier(deps, settings.job_files).run()))
    chores: list[Chore] = [partial(request_ids.delete_expired, database), partial(delete_unchecked_parts, database)]
    chores.append(partial(deps.store.images.delete_unused, database))
    if settings.job_retention:
        chores.append(JobCleaner(deps, settings.job_retention).clean)
    await stack.enter_async_context(background(repeat_chores(*chores)))
    servicers = {
        DESCRIPTOR.services_by_name["DispatchService"]: DispatchServicer(deps),
        notice_source_service_pb2.DESCRIPTOR.services_by_name["NoticeSourceService"]: NoticeSource(database),
    }
    return server.App(
        servicers,
        authenticator,
        read_state=partial(read_state, deps.store),
        refusal_log=await report_refusals(stack, settings),
    )


def main() -> None:
    server.run(Service.DISPATCH, Settings, assemble)
