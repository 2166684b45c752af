"""Calls one gateway through the adapter, in the words of its definition."""

import hashlib
import json
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from bedkeeper.api.adapter.v1.adapter_service_pb2 import CallToolRequest, Gateway
from bedkeeper.contract.timestamps import to_duration
from bedkeeper.errors import OutcomeUnknown, Unavailable
from bedkeeper_common.callers import Caller
from bedkeeper_definitions.model import LEASE_VALUE, Call, Definition
from bedkeeper_dispatch.dependencies import Collaborators
from bedkeeper_dispatch.rules.replies import Reply, quote, read_reply

# For the adapter to open and close its session in.
_MARGIN = timedelta(seconds=30)


async def digest_only(reply: bytes) -> str:
    """For a reply that no conclusion about a job rests on."""
    return hashlib.sha256(reply).hexdigest()


@dataclass(frozen=True)
class Link:
    others: Collaborators
    definition: Definition
    caller: Caller
    actor: str
    # Stores a raw reply, and gives its digest.
    keep: Callable[[bytes], Awaitable[str]]

    async def call(
        self, call: Call, values: Mapping[str, Any], *, version: str = "", only_there: bool = False
    ) -> Reply:
        """Once. It raises only for trouble on this side of the gateway, where `Unavailable` means not sent."""
        definition = self.definition
        bound = {name: values[source] for name, source in call.bindings(version).items() if source in values}
        request = CallToolRequest(
            gateway=Gateway(
                target=definition.target,
                credential=definition.credential,
                ca=definition.ca,
                insecure=definition.insecure,
                actor_header=definition.actor.header,
                actor_pattern=definition.actor.pattern.pattern,
                refused_tools=definition.refused_tools,
            ),
            actor=self.actor,
            tool=call.tool,
            arguments=json.dumps(call.arguments | bound).encode(),
            required_version=version if only_there else None,
            timeout=to_duration(call.timeout),
        )
        answer = await self.others.adapter.change(
            self.others.adapter_api.CallTool, request, self.caller, timeout=call.timeout + _MARGIN
        )
        if not answer.HasField("reply"):
            trouble = quote(answer.not_sent or answer.may_have_been_sent)
            return Reply(version=answer.version, trouble=trouble, is_certainly_unsent=answer.HasField("not_sent"))
        try:
            evidence = await self.keep(answer.reply)
        except Unavailable as error:
            raise OutcomeUnknown("A gateway's reply could not be stored.") from error
        return read_reply(answer.reply, definition, evidence=evidence, version=answer.version)

    def lease_values(self, acquired: Reply) -> dict[str, Any] | None:
        values = {LEASE_VALUE + name: acquired.at(pointer) for name, pointer in self.definition.lease.values.items()}
        return values if acquired.is_ok and None not in values.values() else None
