"""Serves each bed's gateway at /beds/NAME/mcp, to the hub's gateway adapter alone."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from bedkeeper.contract.addresses import address_of
from bedkeeper.errors import BedkeeperError, Unauthenticated
from bedkeeper_agent.gateways.bed_gateways import BedGateway, BedGateways
from bedkeeper_agent.hub import Hub
from bedkeeper_agent.lab_host import LabHost
from bedkeeper_agent.logins.issuing import Logins
from bedkeeper_common.auth import Authenticator
from bedkeeper_common.callers import Service
from bedkeeper_common.http import serving_http
from bedkeeper_common.tasks import background
from bedkeeper_gateway.server.auth import RUN
from bedkeeper_gateway.server.mcp_endpoint import McpEndpoint, error_response


class _TicketedMcp:
    def __init__(self, authenticator: Authenticator, gateways: BedGateways, endpoint: McpEndpoint) -> None:
        self._authenticator = authenticator
        self._gateways = gateways
        self._endpoint = endpoint

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        found = await self._gateway_for(Request(scope))
        if isinstance(found, Response):
            await found(scope, receive, send)
        else:
            await self._endpoint.handle(found, RUN, scope, receive, send)

    async def _gateway_for(self, request: Request) -> BedGateway | Response:
        try:
            caller = await self._authenticator.authenticate({"authorization": request.headers.get("authorization", "")})
        except BedkeeperError as error:
            return error_response(401 if isinstance(error, Unauthenticated) else 503, error.message)
        # A user's ticket would run a job with no pin, and no record in the hub.
        if caller.service is not Service.GATEWAY_ADAPTER:
            return error_response(403, "Only the hub calls a gateway. Use `bedkeeper job submit`.")
        return await self._gateways.find(request.path_params["bed"]) or error_response(404, "No such bed is served.")


@asynccontextmanager
async def serving_gateways(host: LabHost, hub: Hub, logins: Logins) -> AsyncIterator[None]:
    """Running jobs go on after the block."""
    gateways, endpoint, is_running = BedGateways(host.state.path, hub, logins), McpEndpoint(), asyncio.Event()

    async def run_endpoint() -> None:
        """In a task of its own, or it would wrap the agent's errors in an exception group."""
        async with endpoint.running():
            is_running.set()
            await asyncio.Event().wait()

    async with AsyncExitStack() as stack:
        for loop in (run_endpoint, gateways.end_job_logins_forever, gateways.delete_old_tasks_forever):
            await stack.enter_async_context(background(loop()))
        await is_running.wait()
        app = Starlette(routes=[Route("/beds/{bed:path}/mcp", _TicketedMcp(host.authenticator, gateways, endpoint))])
        await stack.enter_async_context(
            serving_http(app, address_of(host.listen, host.endpoint.https_port), host.settings)
        )
        yield
