"""Starts the loops that make, send and delete notices."""

from collections.abc import Mapping
from contextlib import AsyncExitStack
from functools import partial

from bedkeeper_common import request_ids
from bedkeeper_common.auth import Authenticator
from bedkeeper_common.callers import Service
from bedkeeper_common.cleaning import repeat_chores
from bedkeeper_common.database import Database
from bedkeeper_common.peers import Peer
from bedkeeper_common.tasks import background
from bedkeeper_orchestrator.notices.collecting import Collector
from bedkeeper_orchestrator.notices.delivering import Deliverer
from bedkeeper_orchestrator.notices.store import NoticeStore


async def start_notices(
    stack: AsyncExitStack, database: Database, authenticator: Authenticator, peers: Mapping[Service, Peer]
) -> None:
    store = NoticeStore(database)
    sources = peers[Service.IDENTITY], peers[Service.LEASES], peers.get(Service.DISPATCH)
    for loop in (
        *Collector(store, authenticator, *sources).loops(),
        Deliverer(database).deliver_forever(),
        repeat_chores(store.delete_old, partial(request_ids.delete_expired, database)),
    ):
        await stack.enter_async_context(background(loop))
