"""Calls one gateway through the adapter, with the tool and argument names that its definition gives."""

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
from bedkeeper_dispatch.dependencies import Dependencies
from bedkeeper_dispatch.rules.replies import Reply, quote, read_reply

# Time for the adapter to open and close its session.
_MARGIN = timedelta(seconds=30)


async def digest_only(reply: bytes) -> str:
    """Does not store the reply. For replies that no conclusion about a job depends on."""
    return hashlib.sha256(reply).hexdigest()


def gateway_of(definition: Definition) -> Gateway:
    return Gateway(
        target=definition.target,
        credential=definition.credential,
        ca=definition.ca,
        insecure=definition.insecure,
        actor_header=definition.actor.header,
        actor_pattern=definition.actor.pattern.pattern,
        refused_tools=definition.refused_tools,
        agent=definition.agent,
    )


@dataclass(frozen=True)
class GatewayClient:
    deps: Dependencies
    definition: Definition
    caller: Caller
    actor: str
    # Stores a raw reply, and gives its digest.
    store_reply: Callable[[bytes], Awaitable[str]]

    async def call(
        self, call: Call, values: Mapping[str, Any], *, version: str = "", only_on_this_version: bool = False
    ) -> Reply:
        """Calls once. Raises only for a failure inside the hub, where `Unavailable` means that nothing was sent."""
        definition = self.definition
        bound = {name: values[source] for name, source in call.bindings(version).items() if source in values}
        request = CallToolRequest(
            gateway=gateway_of(definition),
            actor=self.actor,
            tool=call.tool,
            arguments=json.dumps(call.arguments | bound).encode(),
            required_version=version if only_on_this_version else None,
            timeout=to_duration(call.timeout),
        )
        answer = await self.deps.adapter.change(
            self.deps.adapter_api.CallTool, request, self.caller, timeout=call.timeout + _MARGIN
        )
        if not answer.HasField("reply"):
            error = quote(answer.not_sent or answer.may_have_been_sent)
            return Reply(version=answer.version, error=error, is_certainly_unsent=answer.HasField("not_sent"))
        try:
            evidence = await self.store_reply(answer.reply)
        except Unavailable as cause:
            raise OutcomeUnknown("A gateway's reply could not be stored.") from cause
        return read_reply(answer.reply, definition, evidence=evidence, version=answer.version)

    def lease_values(self, acquired: Reply) -> dict[str, Any] | None:
        values = {LEASE_VALUE + name: acquired.at(pointer) for name, pointer in self.definition.lease.values.items()}
        return values if acquired.is_ok and None not in values.values() else None
