"""MCP over HTTP, for a caller who has been authenticated. One endpoint serves any number of gateways."""

import json
from contextlib import AbstractAsyncContextManager
from typing import Any, Protocol

from mcp import types
from mcp.server.context import ServerRequestContext
from mcp.server.lowlevel import Server
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from mcp.server.transport_security import TransportSecuritySettings
from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from bedkeeper_common import logs, telemetry
from bedkeeper_gateway import VERSION
from bedkeeper_gateway.server import auth
from bedkeeper_gateway.server.refusals import Answer
from bedkeeper_gateway.server.tools import Tool

_LARGEST_REQUEST = 64 * 1024 * 1024

_Context = ServerRequestContext[Any, Request]


class Gateway(Protocol):
    def available_to(self, caller: auth.Caller) -> dict[str, Tool]: ...
    async def call(self, caller: auth.Caller, name: str, given: dict[str, Any], trace_id: str) -> Answer: ...
    async def download(self, caller: auth.Caller, request: Request) -> Response: ...


class McpEndpoint:
    def __init__(self) -> None:
        self._sessions = StreamableHTTPSessionManager(
            _mcp_server(),
            json_response=True,
            stateless=True,
            # The key is the guard, so any name may lead here. A browser, which sends an Origin, is turned away.
            security_settings=TransportSecuritySettings(validate_host=False),
            max_request_body_size=_LARGEST_REQUEST,
        )

    def running(self) -> AbstractAsyncContextManager[None]:
        return self._sessions.run()

    async def handle(self, gateway: Gateway, role: str, scope: Scope, receive: Receive, send: Send) -> None:
        actors = Request(scope).headers.getlist(auth.ACTOR_HEADER)
        if len(actors) > 1 or not all(map(auth.ACTOR.fullmatch, actors)):
            problem = f"{auth.ACTOR_HEADER} is sent once at most, and matches {auth.ACTOR.pattern}"
            await error_response(400, problem)(scope, receive, send)
            return
        caller, request = auth.Caller(role, *actors), Request(scope)
        if request.method in ("GET", "DELETE") and "task_id" in request.query_params:
            await (await gateway.download(caller, request))(scope, receive, send)
            return
        scope["gateway"] = gateway, caller
        # In HTTP no Accept header accepts anything, and the SDK takes it for nothing.
        MutableHeaders(scope=scope).setdefault("accept", "application/json, text/event-stream")
        with telemetry.continuing(request.headers):
            await self._sessions.handle_request(scope, receive, send)


def error_response(status: int, error: str) -> Response:
    logs.warning("turned_away", status=status)
    return JSONResponse({"ok": False, "error": error}, status, {"WWW-Authenticate": "Bearer"} if status == 401 else {})


def _mcp_server() -> Server[Any]:
    async def list_tools(context: _Context, _: object) -> types.ListToolsResult:
        assert context.request is not None
        tools, caller = context.request.scope["gateway"]
        listed = [
            types.Tool(
                name=name,
                description=tool.purpose,
                input_schema=tool.schema,
                annotations=types.ToolAnnotations(read_only_hint=tool.is_read_only),
            )
            for name, tool in tools.available_to(caller).items()
        ]
        return types.ListToolsResult(tools=listed)

    async def call_tool(context: _Context, call: types.CallToolRequestParams) -> types.CallToolResult:
        assert context.request is not None
        tools, caller = context.request.scope["gateway"]
        trace_id = context.request.headers.get("traceparent", "")[3:35]
        answer = await tools.call(caller, call.name, call.arguments or {}, trace_id)
        text = types.TextContent(text=json.dumps(answer))
        return types.CallToolResult(content=[text], structured_content=answer, is_error=not answer["ok"])

    return Server("bedkeeper-gateway", version=VERSION, on_list_tools=list_tools, on_call_tool=call_tool)
