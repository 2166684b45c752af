"""Agents' identities for a hub that runs in the test's own event loop."""

import hashlib
import secrets

from bedkeeper.api.identity.v1.agent_service_pb2 import AgentEndpoint
from bedkeeper_agent import own_keys
from bedkeeper_agent.state import StateFolder
from tests.support.booking import bed, device


def served_bed(name, agent, *more):
    """Its lb0 has a console, which nothing opens."""
    return bed(name, device("lb0", console=f"/dev/tty-{name}"), *more, agent=agent)


async def joined(hub, name, folder):
    """An actor with the token of an agent that has just joined. Nothing listens at its endpoint."""
    state, code, secret = StateFolder(folder / name), secrets.token_bytes(32), secrets.token_bytes(32)
    with state.owned():
        keys = {"certificate": own_keys.certificate(state), "ssh_host_key": own_keys.ssh_host_key(state)}
    endpoint = AgentEndpoint(host="127.0.0.1", grpc_port=1, https_port=2, ssh_port=3, **keys)
    await hub.admin.agents.AddAgent(name=name, code_digest=hashlib.sha256(code).digest())
    agents = hub.with_token("").agents
    await agents.JoinAgent(code_secret=code, agent_secret=secret, endpoint=endpoint)
    return hub.with_token((await agents.AnnounceAgent(agent_secret=secret, endpoint=endpoint, is_serving=True)).token)
