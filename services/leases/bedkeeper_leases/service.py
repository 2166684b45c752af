"""Sends a caller's command to the store, and raises its refusal."""

from dataclasses import dataclass
from datetime import timedelta

from google.protobuf.message import Message

from bedkeeper_common.callers import Caller
from bedkeeper_common.request_ids import request_key
from bedkeeper_leases.commands import Command, Sender
from bedkeeper_leases.queries import Queries
from bedkeeper_leases.refusals import error_of
from bedkeeper_leases.store import Store
from bedkeeper_leases.views import Row, Viewer


@dataclass(frozen=True)
class Leases:
    store: Store
    queries: Queries
    confirm_within: timedelta
    hide_holders: bool

    def viewer(self, caller: Caller) -> Viewer:
        return Viewer(caller, self.hide_holders)

    async def change(self, command: Command, request: Message, caller: Caller) -> Row:
        """The request gives the request id, if it has one."""
        return self.accepted(await self.store.change(command, sender_of(caller, request)), caller)

    def accepted(self, answer: Row, caller: Caller) -> Row:
        if "refused" in answer:
            raise error_of(answer, self.viewer(caller))
        return answer


def sender_of(caller: Caller, request: Message | None = None) -> Sender:
    if request is None or not (request_id := getattr(request, "request_id", "")):
        return Sender(caller.name, caller.actor)
    key = request_key(caller, request_id, request)
    return Sender(caller.name, caller.actor, key.request_id, key.digest, key.keeps_refusal)
