"""The tickets with which a hub service calls agents."""

import time

from cachetools import TLRUCache

from bedkeeper.api.identity.v1.agent_service_pb2 import IssueTicketRequest, IssueTicketResponse
from bedkeeper.api.identity.v1.agent_service_pb2_grpc import AgentServiceStub
from bedkeeper_common.callers import Caller
from bedkeeper_common.peers import Peer

_MAX_TICKETS = 4096


class AgentTickets:
    """Keeps each ticket for half its life."""

    def __init__(self, identity: Peer) -> None:
        self._identity = identity
        self._stub = AgentServiceStub(identity.channel)
        self._held: TLRUCache[tuple[str, bytes], IssueTicketResponse] = TLRUCache(
            _MAX_TICKETS, lambda _, issued, now: now + issued.lifetime.seconds / 2, time.monotonic
        )

    async def get(self, agent: str, acting_for: Caller | None = None) -> IssueTicketResponse:
        """The ticket, with the agent's endpoint. It names this service, and the user if one is given."""
        key = agent, acting_for.user.SerializeToString() if acting_for else b""
        if (issued := self._held.get(key)) is None:
            issued = await self._identity.read(self._stub.IssueTicket, IssueTicketRequest(agent=agent), acting_for)
            self._held[key] = issued
        return issued

    def forget(self, agent: str) -> None:
        """After a failed call: the agent may have moved, or another host may have its name."""
        for key in [key for key in self._held if key[0] == agent]:
            self._held.pop(key, None)
