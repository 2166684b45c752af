"""Agents that have joined an in-process hub, for tests that need only an agent's identity."""

import hashlib
import secrets
import tempfile
from functools import cache
from pathlib import Path

from bedkeeper.api.identity.v1.agent_service_pb2 import AgentEndpoint
from bedkeeper_agent import own_keys
from bedkeeper_agent.state import StateFolder


@cache
def _keys():
    with tempfile.TemporaryDirectory() as folder, (state := StateFolder(Path(folder))).owned():
        return {"certificate": own_keys.certificate(state), "ssh_host_key": own_keys.ssh_host_key(state)}


def an_endpoint(**fields):
    return AgentEndpoint(**{"host": "127.0.0.1", "grpc_port": 1, "https_port": 2, "ssh_port": 3} | _keys() | fields)


async def invite(hub, name, **fields):
    """The secret of a new join code."""
    code = secrets.token_bytes(32)
    await hub.admin.agents.AddAgent(name=name, code_digest=hashlib.sha256(code).digest(), **fields)
    return code


async def announce(hub, secret, endpoint=None):
    """The agent's current token."""
    nobody = hub.with_token("").agents
    return (await nobody.AnnounceAgent(agent_secret=secret, endpoint=endpoint or an_endpoint(), is_serving=True)).token


async def join(hub, name, endpoint=None):
    """An Actor with the agent's token, and with `.secret` and `.agent_id`."""
    code, secret, endpoint = await invite(hub, name), secrets.token_bytes(32), endpoint or an_endpoint()
    joined = await hub.with_token("").agents.JoinAgent(code_secret=code, agent_secret=secret, endpoint=endpoint)
    actor = hub.with_token(await announce(hub, secret, endpoint))
    actor.secret, actor.agent_id = secret, joined.agent.agent_id
    return actor
