"""MCP over HTTP, behind the keys."""

import json
import sqlite3
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import uvicorn
from mcp import types
from mcp.server.context import ServerRequestContext
from mcp.server.lowlevel import Server
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from mcp.server.transport_security import TransportSecuritySettings
from starlette.applications import Starlette
from starlette.datastructures import MutableHeaders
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
from bedkeeper_gateway.journal.database import Database
from bedkeeper_gateway.server import auth
from bedkeeper_gateway.server.host_checks import tls_problem
from bedkeeper_gateway.server.tools import Tools
from bedkeeper_gateway.state_directory import StateDirectory

_LARGEST_REQUEST = 64 * 1024 * 1024
_SHUTDOWN_GRACE_S = 10

_Context = ServerRequestContext[Any, Request]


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
            _app(config, Tools(config, state_dir, database)),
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
    sessions = StreamableHTTPSessionManager(
        _mcp_server(tools),
        json_response=True,
        stateless=True,
        # The key is the guard, so any name may lead here. A browser, which sends an Origin, is turned away.
        security_settings=TransportSecuritySettings(validate_host=False),
        max_request_body_size=_LARGEST_REQUEST,
    )

    @asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        async with sessions.run():
            yield

    routes = [
        Route("/healthz", lambda _: JSONResponse({"ok": True})),
        Route("/mcp", _AuthenticatedMcp(config, sessions)),
    ]
    return Starlette(routes=routes, lifespan=lifespan)


class _AuthenticatedMcp:
    def __init__(self, config: Config, sessions: StreamableHTTPSessionManager) -> None:
        self._keys = config.keys
        self._sessions = sessions

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        found = self._identify(Request(scope))
        if isinstance(found, Response):
            await found(scope, receive, send)
            return
        scope["caller"] = found
        # In HTTP no Accept header accepts anything, and the SDK takes it for nothing.
        MutableHeaders(scope=scope).setdefault("accept", "application/json, text/event-stream")
        await self._sessions.handle_request(scope, receive, send)

    def _identify(self, request: Request) -> auth.Caller | Response:
        try:
            digests = auth.read_keys(self._keys)
        except InvalidArgument as error:
            logs.warning("keys_unreadable", problem=error.message)
            return _error_response(503, "The gateway cannot read its keys.")
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or (role := auth.role_of(key.strip(), digests)) is None:
            return _error_response(
                401, "Send a valid key as Authorization: Bearer KEY.", {"WWW-Authenticate": "Bearer"}
            )
        actors = request.headers.getlist(auth.ACTOR_HEADER)
        if len(actors) > 1 or not all(map(auth.ACTOR.fullmatch, actors)):
            return _error_response(400, f"{auth.ACTOR_HEADER} is sent once at most, and matches {auth.ACTOR.pattern}")
        return auth.Caller(role, *actors)


def _error_response(status: int, error: str, headers: dict[str, str] | None = None) -> Response:
    logs.warning("turned_away", status=status)
    return JSONResponse({"ok": False, "error": error}, status, headers)


def _mcp_server(tools: Tools) -> Server[Any]:
    async def list_tools(context: _Context, _: object) -> types.ListToolsResult:
        assert context.request is not None
        listed = [
            types.Tool(
                name=name,
                description=tool.purpose,
                input_schema=tool.schema,
                annotations=types.ToolAnnotations(read_only_hint=tool.is_read_only),
            )
            for name, tool in tools.available_to(context.request.scope["caller"]).items()
        ]
        return types.ListToolsResult(tools=listed)

    async def call_tool(context: _Context, call: types.CallToolRequestParams) -> types.CallToolResult:
        assert context.request is not None
        trace_id = context.request.headers.get("traceparent", "")[3:35]
        answer = await tools.call(context.request.scope["caller"], call.name, call.arguments or {}, trace_id)
        text = types.TextContent(text=json.dumps(answer))
        return types.CallToolResult(content=[text], structured_content=answer, is_error=not answer["ok"])

    return Server("bedkeeper-gateway", version=VERSION, on_list_tools=list_tools, on_call_tool=call_tool)
