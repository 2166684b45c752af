"""Serves a gateway that runs alone, behind its keys."""

import sqlite3

import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from bedkeeper.errors import InvalidArgument, Unavailable
from bedkeeper.transport.tracing import start_tracing
from bedkeeper_common import logs
from bedkeeper_common.durable_files import try_lock
from bedkeeper_common.http import listen_on
from bedkeeper_gateway import VERSION
from bedkeeper_gateway.config import Config
from bedkeeper_gateway.devices.access import ConfiguredAccess
from bedkeeper_gateway.journal.database import Database
from bedkeeper_gateway.server import auth
from bedkeeper_gateway.server.host_checks import tls_problem
from bedkeeper_gateway.server.mcp_endpoint import McpEndpoint, error_response
from bedkeeper_gateway.server.tools import GatewayState, Tools
from bedkeeper_gateway.state_directory import StateDirectory

_SHUTDOWN_GRACE_S = 10


def serve(config: Config) -> None:
    """Until SIGINT or SIGTERM. Runs go on after that."""
    logs.configure("gateway")
    start_tracing("bedkeeper-gateway")
    if problem := tls_problem(config):
        raise InvalidArgument(problem)
    state_dir = StateDirectory(config.state)
    database = Database(state_dir)
    try:
        state_dir.create()
        if (lock := try_lock(state_dir.server_lock)) is None:
            raise Unavailable(f"Another gateway is using {state_dir.state}. Stop it first.")
        database.prepare()
    except (OSError, sqlite3.Error) as error:
        raise Unavailable(f"Cannot use the state in {state_dir.state}: {error}.") from error
    with lock, listen_on(config.listen) as listener:
        settings = uvicorn.Config(
            _app(config, Tools(config, ConfiguredAccess(config), GatewayState(state_dir, database, config.lease_ttl))),
            ssl_certfile=config.tls_cert,
            ssl_keyfile=config.tls_key,
            log_config=None,
            access_log=False,
            server_header=False,
            timeout_graceful_shutdown=_SHUTDOWN_GRACE_S,
        )
        logs.info("serving", port=listener.getsockname()[1], version=VERSION)
        uvicorn.Server(settings).run([listener])


def _app(config: Config, tools: Tools) -> Starlette:
    endpoint = McpEndpoint()
    routes = [
        Route("/healthz", lambda _: JSONResponse({"ok": True})),
        Route("/mcp", _AuthenticatedMcp(config, endpoint, tools)),
    ]
    return Starlette(routes=routes, lifespan=lambda _: endpoint.running())


class _AuthenticatedMcp:
    def __init__(self, config: Config, endpoint: McpEndpoint, tools: Tools) -> None:
        self._keys = config.keys
        self._endpoint = endpoint
        self._tools = tools

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        found = self._role_of(Request(scope))
        if isinstance(found, Response):
            await found(scope, receive, send)
        else:
            await self._endpoint.handle(self._tools, found, scope, receive, send)

    def _role_of(self, request: Request) -> str | Response:
        try:
            digests = auth.read_keys(self._keys)
        except InvalidArgument as error:
            logs.warning("keys_unreadable", problem=error.message)
            return error_response(503, "The gateway cannot read its keys.")
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or (role := auth.role_of(key.strip(), digests)) is None:
            return error_response(401, "Send a valid key as Authorization: Bearer KEY.")
        return role
