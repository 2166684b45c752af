"""One MCP session over streamable HTTP.

The SDK's client is not used: it posts a request again after a redirect, gives no raw reply, and cannot say whether a
failed request was sent.
"""

import asyncio
import json
from contextlib import suppress
from datetime import timedelta
from itertools import count
from typing import Any

import httpx2

from bedkeeper_gateway_adapter.secrets import NotSent

_PROTOCOL = "2025-06-18"
_LARGEST_REPLY = 60 * 1024 * 1024
_MOST_PAGES = 100
_CLOSE_TIMEOUT = timedelta(seconds=2)


class NoReply(Exception):
    """The request may have been acted on."""


class Session:
    def __init__(self, http: httpx2.AsyncClient, url: str) -> None:
        self.version = ""
        self._http = http
        self._url = url
        self._ids = count(1)

    async def open(self, *, is_agents: bool) -> set[str] | None:
        """Gives the names of all the tools. An agent is asked only for its version.

        It keeps no session, gives the hub no admin's tool, and itself refuses a tool that it lacks.
        """
        me = {"name": "bedkeeper", "version": "1"}
        hello = await self._result("initialize", protocolVersion=_PROTOCOL, capabilities={}, clientInfo=me)
        try:
            self.version = str(hello["serverInfo"]["version"])[:100].encode(errors="replace").decode()
            self._http.headers["MCP-Protocol-Version"] = hello["protocolVersion"]
            if is_agents:
                return None
            await self._post(b'{"jsonrpc": "2.0", "method": "notifications/initialized"}', None)
            names: set[str] = set()
            cursor: dict[str, Any] = {}
            for _ in range(_MOST_PAGES):
                page = await self._result("tools/list", **cursor)
                names |= {str(tool["name"]) for tool in page["tools"]}
                if page.get("nextCursor") is None:
                    return names
                cursor = {"cursor": page["nextCursor"]}
        except (LookupError, TypeError, ValueError) as error:
            raise NoReply("its answer is not MCP") from error
        raise NoReply(f"it lists more than {_MOST_PAGES} pages of tools")

    async def call(self, tool: str, arguments: bytes) -> bytes:
        # Joined as bytes, since the arguments may hold a bundle.
        return await self._request(
            "tools/call", b'{"name": %b, "arguments": %b}' % (json.dumps(tool).encode(), arguments)
        )

    async def close(self) -> None:
        if "Mcp-Session-Id" in self._http.headers:
            with suppress(httpx2.HTTPError, TimeoutError):
                async with asyncio.timeout(_CLOSE_TIMEOUT.total_seconds()), self._http.stream("DELETE", self._url):
                    pass

    async def _result(self, method: str, **params: Any) -> Any:
        reply = json.loads(await self._request(method, json.dumps(params).encode()))
        if not isinstance(reply.get("result"), dict):
            raise NoReply(f"it refused {method}")
        return reply["result"]

    async def _request(self, method: str, params: bytes) -> bytes:
        number = next(self._ids)
        head = b'{"jsonrpc": "2.0", "id": %d, "method": "%b", "params": ' % (number, method.encode())
        return await self._post(head + params + b"}", number)

    async def _post(self, body: bytes, number: int | None) -> bytes:
        try:
            async with self._http.stream("POST", self._url, content=body) as response:
                if not response.is_success:
                    raise NoReply(describe_status(response))
                if session_id := response.headers.get("Mcp-Session-Id"):
                    self._http.headers["Mcp-Session-Id"] = session_id
                return b"" if number is None else await _reply_in(response, number)
        except (httpx2.ConnectError, httpx2.ConnectTimeout) as error:
            raise NotSent(f"Cannot connect to the gateway: {str(error) or 'no answer'}.") from error
        except httpx2.HTTPError as error:
            raise NoReply(f"the connection broke ({type(error).__name__})") from error


def describe_status(response: httpx2.Response) -> str:
    hint = ", so check its run key" if response.status_code == 401 else ""
    return f"it answered with HTTP {response.status_code}{', a redirect' if response.is_redirect else hint}"


async def _reply_in(response: httpx2.Response, number: int) -> bytes:
    if response.headers.get("Content-Encoding", "identity") != "identity":
        raise NoReply("its reply is compressed, which was not asked for")
    if response.headers.get("Content-Type", "").startswith("text/event-stream"):
        async for event in httpx2.EventSource(response, max_event_size=_LARGEST_REPLY):
            if _is_reply_to(data := event.data.encode(), number):
                return data
        raise NoReply("its stream ended with no reply")
    body = bytearray()
    async for chunk in response.aiter_raw():
        body += chunk
        if len(body) > _LARGEST_REPLY:
            raise NoReply(f"its reply is over {_LARGEST_REPLY // 2**20} MiB")
    if not _is_reply_to(reply := bytes(body), number):
        raise NoReply("its reply is not a JSON-RPC response to the request")
    return reply


def _is_reply_to(content: bytes, number: int) -> bool:
    try:
        message = json.loads(content)
    except (ValueError, RecursionError):
        return False
    return isinstance(message, dict) and message.get("id") == number and "method" not in message
