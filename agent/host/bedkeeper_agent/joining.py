"""Turns a join code into an agent's membership of a lab."""

import asyncio
import hashlib
import hmac
import secrets
import time
from datetime import timedelta
from importlib.metadata import version
from pathlib import Path

import grpc
from pydantic import BaseModel, Field

from bedkeeper.api.identity.v1 import agent_service_pb2 as api
from bedkeeper.api.identity.v1.agent_service_pb2_grpc import AgentServiceStub
from bedkeeper.contract.addresses import is_loopback
from bedkeeper.contract.agents import SECRET_BYTES
from bedkeeper.contract.statuses import from_rpc_error
from bedkeeper.errors import OutcomeUnknown, Unavailable
from bedkeeper.transport.channels import Transport
from bedkeeper_agent.state import StateFolder, write_record
from bedkeeper_common.durable_files import write_durably
from bedkeeper_common.launch_error import LaunchError

VERSION = version("bedkeeper")
_TRY_FOR = timedelta(seconds=3)
_CALL_TIMEOUT = timedelta(seconds=10)
_PAUSE = timedelta(milliseconds=250)


class Membership(BaseModel, frozen=True):
    name: str
    agent_id: str
    # In hex. Whoever has it is this agent.
    secret: str = Field(repr=False)
    orchestrator_address: str
    # A file beside this record, or empty.
    ca_file: str
    insecure: bool

    def transport(self, state: StateFolder) -> Transport:
        return Transport(state.identity / self.ca_file if self.ca_file else None, self.insecure)


async def join_lab(
    state: StateFolder, code: api.JoinCode, endpoint: api.AgentEndpoint, current: Membership | None
) -> Membership:
    """Safe to repeat after any failure. The folder's current membership is kept unless the hub takes the code."""
    secret = _secret_for(state, code)
    if current and current.secret == secret.hex():
        return current
    if current and current.name != code.name and state.token.exists():
        raise LaunchError(
            f"{state.path} belongs to the agent {current.name}, and the code is for {code.name}. "
            "Give another --state: each agent has its own."
        )
    ca = _save_ca(state, code.ca) if code.ca else None
    request = api.JoinAgentRequest(code_secret=code.secret, agent_secret=secret, endpoint=endpoint, version=VERSION)
    agent = (await _send(code.orchestrator_address, Transport(ca, code.insecure), request)).agent
    membership = Membership(
        name=agent.name,
        agent_id=agent.agent_id,
        secret=secret.hex(),
        orchestrator_address=code.orchestrator_address,
        ca_file=ca.name if ca else "",
        insecure=code.insecure,
    )
    for stale in (state.token, state.trust):
        stale.unlink(missing_ok=True)
    write_record(state.membership, membership)
    return membership


def _secret_for(state: StateFolder, code: api.JoinCode) -> bytes:
    """The same for each try with this code from this folder, which is how the hub knows a repeat from another host."""
    if not state.seed.exists():
        write_durably(state.seed, secrets.token_bytes(SECRET_BYTES))
    return hmac.digest(state.seed.read_bytes(), code.secret, "sha256")


def _save_ca(state: StateFolder, certificates: str) -> Path:
    file = state.identity / f"hub-ca-{hashlib.sha256(certificates.encode()).hexdigest()[:16]}.pem"
    write_durably(file, certificates)
    return file


async def _send(address: str, transport: Transport, request: api.JoinAgentRequest) -> api.JoinAgentResponse:
    give_up_at = time.monotonic() + _TRY_FOR.total_seconds()
    async with transport.aio_channel(address) as channel:
        while True:
            try:
                return await AgentServiceStub(channel).JoinAgent(request, timeout=_CALL_TIMEOUT.total_seconds())
            except grpc.aio.AioRpcError as failure:
                error = from_rpc_error(failure, peer=f"the hub at {address}", changes=True)
                if not isinstance(error, Unavailable | OutcomeUnknown):
                    raise error from failure
                if time.monotonic() >= give_up_at:
                    raise LaunchError(_unreachable(address, failure.details() or "")) from failure
            await asyncio.sleep(_PAUSE.total_seconds())


def _unreachable(address: str, cause: str) -> str:
    advice = (
        "That is a loopback address, so the code works only on the hub's own machine, while the hub runs. For another "
        "host, start the hub with `bedkeeperd up --listen 0.0.0.0 --advertise HOST --tls-cert FILE --tls-key FILE`, "
        "source its new admin.env, and get a new code with `bedkeeper agent add`."
        if is_loopback(address)
        else "Check that the hub runs, that no firewall is in the way, and that its certificate is for that name."
    )
    return f"No answer from the hub at {address}: {cause}\n{advice}\nIt is safe to run this command again."
