"""Wires the lease service together."""

from contextlib import AsyncExitStack
from datetime import timedelta
from functools import partial

from pydantic import ByteSize, Field, PositiveInt

from bedkeeper.api.leases.v1 import notice_source_service_pb2
from bedkeeper.api.leases.v1.lease_service_pb2 import DESCRIPTOR
from bedkeeper_common import server
from bedkeeper_common.callers import Service
from bedkeeper_common.cleaning import Chore, repeat_chores
from bedkeeper_common.database import connect, listen
from bedkeeper_common.durations import PositiveDuration, Retention
from bedkeeper_common.migrations import migrate
from bedkeeper_common.refusal_log import report_refusals
from bedkeeper_common.settings import ServiceSettings
from bedkeeper_common.streams import Streams
from bedkeeper_common.tasks import background
from bedkeeper_common.trust import follow_identity
from bedkeeper_leases import terms
from bedkeeper_leases.cleaner import Cleaner
from bedkeeper_leases.commands import Configure
from bedkeeper_leases.members import Members
from bedkeeper_leases.metrics import State
from bedkeeper_leases.notice_source import NoticeSource
from bedkeeper_leases.planned_stop import PlannedStop
from bedkeeper_leases.poller import CHANNEL, Poller
from bedkeeper_leases.queries import Queries
from bedkeeper_leases.reservations import Reservations
from bedkeeper_leases.rpc import LeaseServicer
from bedkeeper_leases.service import Leases
from bedkeeper_leases.store import Store
from bedkeeper_leases.waiting import Waits
from bedkeeper_leases.watching import Watches

_LIST_CLEANING_PERIOD = timedelta(minutes=1)


class Settings(ServiceSettings):
    lease_terms: dict[str, terms.Terms] = Field(default_factory=dict)
    confirm_within: PositiveDuration = timedelta(seconds=60)
    hide_holders: bool = False
    synchronous_replication: bool = False
    user_locks: PositiveInt = 20_000
    user_waiters: PositiveInt = 5000
    user_lock_history_bytes: ByteSize = Field(default=ByteSize(2 * 2**30), gt=0)
    user_reservations: PositiveInt = 10
    reservation_horizon: PositiveDuration = timedelta(days=90)
    cleanup_time: PositiveDuration = timedelta(minutes=5)
    history_retention: Retention | None = None


async def assemble(stack: AsyncExitStack, settings: Settings) -> server.App:
    database = await stack.enter_async_context(connect(settings, Service.LEASES))
    await migrate(database, "bedkeeper_leases")
    authenticator = await follow_identity(stack, settings, database)
    store = Store(database, settings.database_connections)
    reservations = Reservations(store, settings.user_reservations, settings.reservation_horizon, settings.cleanup_time)
    leases = Leases(
        store,
        Queries(store),
        settings.confirm_within,
        settings.hide_holders,
        Members(store, authenticator),
        reservations,
    )
    await store.change(
        Configure(
            terms=terms.rows_of(settings.lease_terms),
            most_locks=settings.user_locks,
            most_waiters=settings.user_waiters,
            most_lock_history_bytes=settings.user_lock_history_bytes,
            is_synchronous=settings.synchronous_replication,
        )
    )
    cleaner = Cleaner(store)
    chores: list[Chore] = [cleaner.forget_requests, cleaner.forget_lock_names, reservations.forget_closed]
    if settings.history_retention:
        chores.append(partial(cleaner.prune_history, settings.history_retention))
    streams = Streams()
    waits, watches = Waits(leases, streams), Watches(leases.queries)
    poller = Poller(store, waits, watches)
    await poller.poll()  # Before the first watcher, so that the fallback knows where to start.
    for loop in (
        partial(repeat_chores, *chores),
        partial(repeat_chores, cleaner.forget_lists, period=_LIST_CLEANING_PERIOD),
        leases.members.follow_forever,
        waits.read_positions,
        waits.send_positions,
        poller.poll_for_ever,
        poller.finish_work_for_ever,
        partial(listen, settings, CHANNEL, poller.notified),
    ):
        await stack.enter_async_context(background(loop()))
    planned_stop = PlannedStop(store, watches)
    servicer = LeaseServicer(leases, authenticator, waits, watches, planned_stop)
    state = State(leases.queries, poller.sequence or 0)
    return server.App(
        {
            DESCRIPTOR.services_by_name["LeaseService"]: servicer,
            notice_source_service_pb2.DESCRIPTOR.services_by_name["NoticeSourceService"]: NoticeSource(store),
        },
        authenticator,
        streams,
        state.read,
        planned_stop.prepare,
        refusal_log=await report_refusals(stack, settings),
    )


def main() -> None:
    server.run(Service.LEASES, Settings, assemble)
