"""Keeps a ticket for each agent that a client calls."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from bedkeeper.api.identity.v1.agent_service_pb2 import IssueTicketResponse
from bedkeeper.errors import Unavailable


@dataclass
class _Ticket:
    issued: IssueTicketResponse
    # By the monotonic clock, so that the client's own need not agree with the hub's.
    renew_at: float
    expires_at: float


class Tickets:
    """Renews a ticket at half its life, and uses the other half while identity is down. Safe across threads."""

    def __init__(
        self, issue: Callable[[str], IssueTicketResponse], clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._issue = issue
        self._clock = clock
        self._held: dict[str, _Ticket] = {}

    def get(self, agent: str) -> IssueTicketResponse:
        held, now = self._held.get(agent), self._clock()
        if held and now < held.renew_at:
            return held.issued
        try:
            issued = self._issue(agent)
        except Unavailable:
            if held and self._clock() < held.expires_at:
                return held.issued
            raise
        lifetime = issued.lifetime.ToTimedelta().total_seconds()
        self._held[agent] = _Ticket(issued, now + lifetime / 2, now + lifetime)
        return issued

    def renew_soon(self, agent: str) -> None:
        if held := self._held.get(agent):
            held.renew_at = self._clock()
