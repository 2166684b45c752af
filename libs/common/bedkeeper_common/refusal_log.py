"""Sends users' refusals to identity, which keeps them. No call waits for that."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AsyncExitStack
from datetime import timedelta

from bedkeeper.api.identity.v1.identity_service_pb2 import RecordRefusalsRequest, Refusal, User
from bedkeeper.api.identity.v1.identity_service_pb2_grpc import IdentityServiceStub
from bedkeeper.errors import BedkeeperError, Unavailable
from bedkeeper_common import logs
from bedkeeper_common.callers import Service
from bedkeeper_common.peers import Peer
from bedkeeper_common.settings import PeerSettings
from bedkeeper_common.tasks import background

_PAUSE = timedelta(milliseconds=500)
# So a script that is refused without end costs the database this many rows between two pauses.
_MOST_UNSENT_PER_USER = 20
_MOST_PER_CALL = 500
_LONGEST_MESSAGE = 900


class RefusalLog:
    def __init__(self, send: Callable[[RecordRefusalsRequest], Awaitable[object]]) -> None:
        self._send = send
        # By user, and then by what makes two refusals the same. Oldest first.
        self._unsent: dict[str, dict[tuple[str, str, str], Refusal]] = {}
        self._has_unsent = asyncio.Event()

    def add(self, user: User, call: str, error: BedkeeperError, subjects: Mapping[str, str], trace_id: str) -> None:
        message, own = error.message[:_LONGEST_MESSAGE], self._unsent.setdefault(user.name, {})
        key = user.acted_by, call, message
        refusal = own.pop(key, None) or Refusal(user=user.name, acted_by=user.acted_by, call=call, message=message)
        refusal.reason, refusal.trace_id = error.reason, trace_id
        for name in subjects.keys() & Refusal.DESCRIPTOR.fields_by_name.keys():
            setattr(refusal, name, subjects[name])
        refusal.at.FromNanoseconds(time.time_ns())
        refusal.count += 1
        own[key] = refusal
        if len(own) > _MOST_UNSENT_PER_USER:
            del own[next(iter(own))]
        self._has_unsent.set()

    async def send_forever(self) -> None:
        while True:
            await self._has_unsent.wait()
            self._has_unsent.clear()
            unsent = [each for own in self._unsent.values() for each in own.values()]
            self._unsent.clear()
            unsent.sort(key=lambda each: each.at.ToNanoseconds())
            for start in range(0, len(unsent), _MOST_PER_CALL):
                await self._deliver(RecordRefusalsRequest(refusals=unsent[start : start + _MOST_PER_CALL]))
            await asyncio.sleep(_PAUSE.total_seconds())

    async def _deliver(self, request: RecordRefusalsRequest) -> None:
        while True:
            try:
                await self._send(request)
            except Unavailable:  # Nothing was stored, so nothing will be counted twice.
                await asyncio.sleep(_PAUSE.total_seconds())
                continue
            except BedkeeperError as error:
                logs.warning("refusals_not_recorded", count=len(request.refusals), reason=error.reason)
            return


async def report_refusals(stack: AsyncExitStack, settings: PeerSettings) -> RefusalLog:
    identity = await stack.enter_async_context(Peer(Service.IDENTITY, settings.identity_address, settings))
    record = IdentityServiceStub(identity.channel).RecordRefusals
    log = RefusalLog(lambda request: identity.change(record, request, None))
    await stack.enter_async_context(background(log.send_forever()))
    return log
