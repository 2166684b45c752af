"""What each part of a running agent is built from."""

from dataclasses import dataclass

from bedkeeper.api.identity.v1.agent_service_pb2 import AgentEndpoint
from bedkeeper_agent.state import StateFolder
from bedkeeper_common.auth import Authenticator
from bedkeeper_common.peers import Peer
from bedkeeper_common.settings import ServerSettings


@dataclass(frozen=True)
class LabHost:
    name: str
    state: StateFolder
    # The address to bind. The three ports are the endpoint's, and are reserved.
    listen: str
    # What others are told.
    endpoint: AgentEndpoint
    # With the agent's own certificate.
    settings: ServerSettings
    # It takes only tickets for this agent.
    authenticator: Authenticator
    # Calls carry the agent's current token.
    orchestrator: Peer
