"""`Client.agents`: the agents of the lab's hosts. Mostly for admins."""

from __future__ import annotations

import hashlib
import re
import secrets
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from bedkeeper.api.identity.v1 import agent_service_pb2 as api
from bedkeeper.contract.agents import MAX_CODE_CA_BYTES, SECRET_BYTES, agent_name, format_join_code
from bedkeeper.errors import LimitExceeded
from bedkeeper.resources.options import DurationLike, duration_of
from bedkeeper.transport.connection import Connection

_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----")


@dataclass(frozen=True)
class Invitation:
    join_code: str = field(repr=False)
    # Where the code tells the agent to find the hub.
    hub_address: str
    agent: api.Agent


class Agents:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def add(self, name: str, *, lifetime: DurationLike | None = None) -> Invitation:
        """A one-time code, with which a lab host reaches and trusts the hub as this client does."""
        target = self._connection.target
        code = api.JoinCode(
            name=agent_name(name),
            secret=secrets.token_bytes(SECRET_BYTES),
            orchestrator_address=target.address,
            ca=_certificates_in(target.transport.ca) if target.transport.ca else "",
            insecure=target.transport.insecure,
        )
        request = api.AddAgentRequest(
            name=code.name, code_digest=hashlib.sha256(code.secret).digest(), code_lifetime=duration_of(lifetime)
        )
        agent = self._connection.call(request, api.AddAgentResponse).agent
        return Invitation(format_join_code(code), code.orchestrator_address, agent)

    def get(self, name: str) -> api.Agent:
        return self._connection.call(api.GetAgentRequest(name=name), api.GetAgentResponse).agent

    def all(self, *, only_absent: bool = False) -> Iterator[api.Agent]:
        for page in self._connection.pages(api.ListAgentsRequest(only_absent=only_absent), api.ListAgentsResponse):
            yield from page.agents

    def remove(self, name: str) -> api.Agent:
        return self._connection.call(api.RemoveAgentRequest(name=name), api.RemoveAgentResponse).agent


def _certificates_in(ca: Path) -> str:
    """And nothing else: the file of a self-signed certificate may hold its private key too."""
    certificates = "".join(f"{each}\n" for each in _CERTIFICATE.findall(ca.read_text("ascii", "ignore")))
    if len(certificates) > MAX_CODE_CA_BYTES:
        raise LimitExceeded(
            f"{ca} has more certificates than fit in a join code. Set BEDKEEPER_CA to a file with just the hub's "
            "issuer, or unset it if that is a public authority."
        )
    return certificates
