"""Sends a caller's command to the store, and raises its refusal."""

import time
from asyncio import sleep
from dataclasses import dataclass, replace
from datetime import timedelta

from google.protobuf.message import Message

from bedkeeper_common.callers import Caller
from bedkeeper_common.database import to_json
from bedkeeper_common.request_ids import request_key
from bedkeeper_leases.commands import Acquire, Command, Sender, Wait
from bedkeeper_leases.members import Members
from bedkeeper_leases.queries import Queries
from bedkeeper_leases.refusals import error_of
from bedkeeper_leases.reservations import Reservations
from bedkeeper_leases.store import Store
from bedkeeper_leases.views import Row, Viewer

_LONGEST_CUT, _CUT_POLL = timedelta(seconds=5), timedelta(milliseconds=50)
_MOST_LIST_BYTES_IN_A_COMMAND = 16 * 1024


@dataclass(frozen=True)
class Leases:
    store: Store
    queries: Queries
    confirm_within: timedelta
    hide_holders: bool
    members: Members
    reservations: Reservations

    def viewer(self, caller: Caller) -> Viewer:
        return Viewer(caller, self.hide_holders)

    async def change(self, command: Command, request: Message, caller: Caller) -> Row:
        """The request gives the request id, if it has one."""
        return self.accepted(await self.store.change(command, sender_of(caller, request)), caller)

    async def change_once_cut(self, command: Command, request: Message, caller: Caller) -> Row:
        """As `change`, but waits a little where an agent is cutting the sessions that are in the way."""
        sender, give_up_at = sender_of(caller, request), time.monotonic() + _LONGEST_CUT.total_seconds()
        # A refusal that was kept under the request id would answer every later try.
        attempt = replace(sender, keeps_refusal=False)
        answer = await self.ask(command, attempt)
        while answer.get("is_cutting") and time.monotonic() < give_up_at:
            await sleep(_CUT_POLL.total_seconds())
            answer = await self.ask(command, attempt)
        if "refused" in answer and sender.keeps_refusal:
            answer = await self.ask(command, sender)
        return self.accepted(answer, caller)

    async def ask(self, command: Command, sender: Sender) -> Row:
        """A long list is stored first, with no lock. In the command, parsing it would use up every time slice."""
        asked = command.request if isinstance(command, Wait) else command
        if not (
            isinstance(asked, Acquire)
            and asked.list
            and asked.list_digest
            and len(to_json(asked.list)) > _MOST_LIST_BYTES_IN_A_COMMAND
        ):
            return await self.store.change(command, sender)
        by_digest = replace(asked, list=None)
        command = replace(command, request=by_digest) if isinstance(command, Wait) else by_digest
        while True:  # The cleaner may forget the list in between.
            await self.store.put_list(asked.list_digest, dict(asked.list), sender.caller)
            answer = await self.store.change(command, sender)
            if answer.get("refused") != "REASON_ALTERNATIVES_UNKNOWN":
                return answer

    def accepted(self, answer: Row, caller: Caller) -> Row:
        if "refused" in answer:
            raise error_of(answer, self.viewer(caller))
        return answer


def sender_of(caller: Caller, request: Message | None = None) -> Sender:
    acted_by = caller.user.acted_by or None
    if request is None or not (request_id := getattr(request, "request_id", "")):
        return Sender(caller.name, caller.actor, acted_by=acted_by)
    key = request_key(caller, request_id, request)
    return Sender(caller.name, caller.actor, key.request_id, key.digest, key.keeps_refusal, acted_by)
