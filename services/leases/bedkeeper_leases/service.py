"""Sends a caller's command to the store, and raises its refusal."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta

from google.protobuf.message import Message

from bedkeeper.errors import OutcomeUnknown, Unavailable
from bedkeeper_common.arguments import checked_id
from bedkeeper_common.callers import Caller
from bedkeeper_common.request_ids import request_key
from bedkeeper_leases.refusals import error_of
from bedkeeper_leases.store import Store
from bedkeeper_leases.views import Row, Viewer

_TIDY_PERIOD = timedelta(hours=1)


@dataclass(frozen=True)
class Leases:
    store: Store
    # As `terms.by_prefix` gives them.
    terms: Row
    confirm_within: timedelta
    hide_holders: bool

    def viewer(self, caller: Caller) -> Viewer:
        return Viewer(caller, self.hide_holders)

    async def change(self, action: str, request: Message, caller: Caller, /, **arguments: object) -> Row:
        """Run an action of `leases.perform`. The request gives its request id and lease id, if it has them."""
        return self.accepted(await self.try_change(action, request, caller, **arguments), caller)

    async def try_change(self, action: str, request: Message, caller: Caller, /, **arguments: object) -> Row:
        """`change`, with a refusal as its answer."""
        return await self.store.change(command_of(action, request, caller, arguments))

    def accepted(self, answer: Row, caller: Caller) -> Row:
        if "refused" in answer:
            raise error_of(answer, self.viewer(caller))
        return answer

    async def keep_tidy(self) -> None:
        while True:
            with suppress(Unavailable, OutcomeUnknown):
                await self.store.change({"action": "forget_lists"})
            await asyncio.sleep(_TIDY_PERIOD.total_seconds())


def command_of(action: str, request: Message, caller: Caller, arguments: Row) -> Row:
    command: Row = {"action": action, "caller": caller.name, **arguments}
    if caller.service:
        command["actor"] = caller.actor
    if request_id := getattr(request, "request_id", ""):
        key = request_key(caller, request_id, request)
        command |= {"request_id": key.request_id, "digest": key.digest}
        if key.keeps_refusal:
            command["keeps_refusal"] = True
    if (lease_id := getattr(request, "lease_id", None)) is not None:
        command["lease_id"] = str(checked_id(lease_id, "lease id"))
    return command
