"""An agent's standing with its hub: it announces itself, renews its token and follows identity's trust."""

import asyncio
from contextlib import AsyncExitStack, suppress
from datetime import timedelta
from pathlib import Path

import grpc
from google.protobuf.message import DecodeError
from pydantic import SecretStr

from bedkeeper.api.identity.v1.agent_service_pb2 import AgentEndpoint, AnnounceAgentRequest
from bedkeeper.api.identity.v1.agent_service_pb2_grpc import AgentServiceStub
from bedkeeper.api.identity.v1.identity_service_pb2 import GetTrustRequest, Trust
from bedkeeper.api.identity.v1.identity_service_pb2_grpc import IdentityServiceStub
from bedkeeper.contract.agents import ANNOUNCE_PERIOD
from bedkeeper.contract.statuses import from_rpc_error
from bedkeeper.errors import BedkeeperError, Unauthenticated
from bedkeeper_agent.joining import VERSION, Membership
from bedkeeper_agent.state import StateFolder
from bedkeeper_common import logs
from bedkeeper_common.auth import POLL_PERIOD, Authenticator, ServiceTokenRefused
from bedkeeper_common.callers import Service
from bedkeeper_common.durable_files import write_durably
from bedkeeper_common.launch_error import LaunchError
from bedkeeper_common.peers import Peer
from bedkeeper_common.tasks import background

_CALL_TIMEOUT = timedelta(seconds=3)
_IF_REFUSED = "The agent renews it by itself, unless it has been removed."


class AgentEnded(LaunchError):
    """The hub no longer knows this agent. Starting it again would change nothing."""


class HubPresence:
    """It is also the `Credentials` of the agent's calls to the hub."""

    def __init__(self, state: StateFolder, membership: Membership, endpoint: AgentEndpoint) -> None:
        self._state, self._membership, self._endpoint = state, membership, endpoint
        self.transport = membership.transport(state)
        self.service_token = SecretStr(state.token.read_text() if state.token.exists() else "")
        self.orchestrator = Peer(Service.ORCHESTRATOR, membership.orchestrator_address, self, if_refused=_IF_REFUSED)
        self.authenticator = Authenticator(self._fetch_trust, self._stored_trust(), agent_id=membership.agent_id)
        # Its result says why the agent has ended.
        self.ended: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._is_serving = False
        self._is_trust_saved = True
        self._failure = ""
        # Otherwise a late answer could put an older token back, or a late call say that a stopped agent serves.
        self._announcing = asyncio.Lock()

    async def open(self, stack: AsyncExitStack) -> None:
        """An agent that has had a token starts while the hub is down, with the trust that it saw last."""
        await stack.enter_async_context(self.orchestrator)
        await self._announce()
        if self.service_token.get_secret_value():
            await self.authenticator.refresh()  # Tokens revoked while the agent was down must not pass even once.
        if self.ended.done():
            raise AgentEnded(self.ended.result())
        if not self.service_token.get_secret_value():
            raise LaunchError(f"The agent has no token, and needs the hub to get one. {self._failure}")
        await stack.enter_async_context(background(self.authenticator.keep_fresh()))

    async def stay_present(self, stack: AsyncExitStack) -> None:
        """Tell the hub that the agent serves, until `stack` closes."""
        await self._set_serving(True)
        stack.push_async_callback(self._set_serving, False)
        await stack.enter_async_context(background(self._keep_announcing()))

    async def _set_serving(self, is_serving: bool) -> None:
        self._is_serving = is_serving
        if is_serving or not self._failure:  # A stop does not wait for a hub that is down.
            await self._announce()

    async def _keep_announcing(self) -> None:
        while True:
            await asyncio.sleep((POLL_PERIOD if self._failure else ANNOUNCE_PERIOD).total_seconds())
            await self._announce()

    async def _announce(self) -> None:
        async with self._announcing:
            if self.ended.done():
                return
            try:
                token = await self._send_announcement()
            except Unauthenticated as refusal:
                self._end(refusal.message)
            except BedkeeperError as error:
                if not self._failure:
                    logs.warning("hub_unreachable", reason=error.reason, message=error.message)
                self._failure = error.message
            else:
                if self._failure:
                    logs.info("hub_reached")
                self._failure = ""
                if token != self.service_token.get_secret_value():
                    self.service_token = SecretStr(token)
                    _save(self._state.token, token)

    async def _send_announcement(self) -> str:
        request = AnnounceAgentRequest(
            agent_secret=bytes.fromhex(self._membership.secret),
            endpoint=self._endpoint,
            version=VERSION,
            is_serving=self._is_serving,
        )
        stub = AgentServiceStub(self.orchestrator.channel)
        try:
            return (await stub.AnnounceAgent(request, timeout=_CALL_TIMEOUT.total_seconds())).token
        except grpc.RpcError as failure:
            peer = f"the hub at {self._membership.orchestrator_address}"
            raise from_rpc_error(failure, peer=peer, changes=False) from failure

    def _end(self, reason: str) -> None:
        self.ended.set_result(reason)
        # With these it could start again while the hub is down.
        for file in (self._state.token, self._state.trust):
            with suppress(OSError):
                file.unlink()

    async def _fetch_trust(self, known_version: int) -> Trust | None:
        method = IdentityServiceStub(self.orchestrator.channel).GetTrust
        # Until it is saved, a restart while the hub is down would bring revoked tokens back.
        request = GetTrustRequest(known_version=known_version if self._is_trust_saved else 0)
        try:
            response = await self.orchestrator.read(method, request, timeout=_CALL_TIMEOUT)
        except ServiceTokenRefused:
            await self._announce()  # It gets a new token, or learns why it has ended.
            response = await self.orchestrator.read(method, request, timeout=_CALL_TIMEOUT)
        if not response.HasField("trust"):
            return None
        if not self.ended.done():
            self._is_trust_saved = _save(self._state.trust, response.trust.SerializeToString())
        return response.trust

    def _stored_trust(self) -> Trust | None:
        with suppress(FileNotFoundError, DecodeError):
            return Trust.FromString(self._state.trust.read_bytes())
        return None


def _save(file: Path, content: bytes | str) -> bool:
    """On a full disk, a new token or a revocation must take effect all the same."""
    try:
        write_durably(file, content)
    except OSError as error:
        logs.warning("state_not_saved", file=str(file), error=error.strerror)
        return False
    return True
