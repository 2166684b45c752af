"""AdapterService."""

import asyncio
import re
import ssl
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from datetime import timedelta
from functools import lru_cache
from pathlib import Path
from urllib.parse import urlsplit

import httpx2

from bedkeeper.api.adapter.v1 import adapter_service_pb2 as api
from bedkeeper.contract.addresses import address_of, is_loopback
from bedkeeper.errors import BedkeeperError
from bedkeeper_common import telemetry
from bedkeeper_common.callers import Caller, Service, allow
from bedkeeper_common.tickets import AgentTickets
from bedkeeper_gateway_adapter.downloading import download
from bedkeeper_gateway_adapter.secrets import NotSent, Secrets
from bedkeeper_gateway_adapter.session import NoReply, Session

_CONNECT_TIMEOUT = timedelta(seconds=5)
_OPEN_TIMEOUT = timedelta(seconds=15)


class AdapterServicer:
    def __init__(self, secrets: Path | None, tickets: AgentTickets) -> None:
        self._secrets = secrets
        self._tickets = tickets

    @allow(services=(Service.DISPATCH,))
    async def CallTool(self, request: api.CallToolRequest, _: Caller) -> api.CallToolResponse:
        secrets, response = Secrets(self._secrets), api.CallToolResponse()
        try:
            with telemetry.span(f"tools/call {request.tool}"):
                response.reply = secrets.masked(await self._send(request, secrets, response))
        except NotSent as error:
            response.not_sent = secrets.masked(str(error).encode()).decode()
        except NoReply as error:
            response.may_have_been_sent = f"The gateway gave no reply: {error}."
        response.version = secrets.masked(response.version.encode()).decode()
        return response

    @allow(services=(Service.DISPATCH,), is_routine=True)
    async def Download(self, request: api.DownloadRequest, _: Caller) -> AsyncIterator[api.DownloadResponse]:
        secrets = Secrets(self._secrets)
        try:
            async with (
                self._connected(request.gateway, request.actor, secrets) as (http, url),
                aclosing(download(http, url, request)) as answers,
            ):
                async for answer in answers:
                    if answer.refusal:
                        answer.refusal = secrets.masked(answer.refusal.encode()).decode()
                    yield answer
        except NotSent as error:
            yield api.DownloadResponse(failure=secrets.masked(str(error).encode()).decode())

    async def _send(self, request: api.CallToolRequest, secrets: Secrets, response: api.CallToolResponse) -> bytes:
        async with self._connected(request.gateway, request.actor, secrets) as (http, url):
            return await _call(request, Session(http, url), response)

    @asynccontextmanager
    async def _connected(
        self, gateway: api.Gateway, actor: str, secrets: Secrets
    ) -> AsyncIterator[tuple[httpx2.AsyncClient, str]]:
        """A client that has the gateway's key or its agent's ticket, and the gateway's URL."""
        if not (re.fullmatch(gateway.actor_pattern, actor) and re.fullmatch("[!-~]+", actor)):
            raise NotSent(f"The actor {actor!r} does not fit the gateway's pattern, {gateway.actor_pattern}")
        if not gateway.agent:
            url = secrets.resolve(gateway.target)
            async with _client(gateway, url, secrets.resolve(gateway.credential), actor, "") as http:
                yield http, url
            return
        try:
            issued = await self._tickets.get(gateway.agent)
        except BedkeeperError as error:
            raise NotSent(error.message) from error
        at = issued.agent.endpoint
        url = f"https://{address_of(at.host, at.https_port)}{urlsplit(gateway.target).path}"
        try:
            async with _client(gateway, url, issued.ticket, actor, at.certificate) as http:
                yield http, url
        except NotSent as error:
            self._tickets.forget(gateway.agent)
            raise NotSent(f"{error} Its agent is {gateway.agent}: see `bedkeeper agent list`.") from error


async def _call(request: api.CallToolRequest, session: Session, response: api.CallToolResponse) -> bytes:
    try:
        try:
            async with asyncio.timeout(_OPEN_TIMEOUT.total_seconds()):
                tools = await session.open(is_agents=bool(request.gateway.agent))
        except (NoReply, TimeoutError) as error:
            raise NotSent(f"Cannot open a session with the gateway: {str(error) or 'no answer'}.") from error
        response.version = session.version
        _require_usable_gateway(request, tools, session.version)
        try:
            async with asyncio.timeout(request.timeout.ToTimedelta().total_seconds()):
                return await session.call(request.tool, request.arguments)
        except TimeoutError as error:
            raise NoReply("it took too long") from error
    finally:
        await session.close()


def _require_usable_gateway(request: api.CallToolRequest, tools: set[str] | None, version: str) -> None:
    if tools and (refused := tools.intersection(request.gateway.refused_tools)):
        raise NotSent(f"The key exceeds run permission: it can see {', '.join(sorted(refused))}. Use the run key.")
    if request.HasField("required_version") and version != request.required_version:
        raise NotSent(f"The gateway has changed from version {request.required_version} to {version}.")
    if tools is not None and request.tool not in tools:
        raise NotSent(f"The gateway has no tool {request.tool}. Check the executor's definition.")


def _client(gateway: api.Gateway, url: str, key: str, actor: str, pinned: str) -> httpx2.AsyncClient:
    try:
        parsed, tls_context = httpx2.URL(url), _tls_context(pinned or gateway.ca, is_pinned=bool(pinned))
    except (httpx2.InvalidURL, ssl.SSLError, ValueError, TypeError) as error:
        raise NotSent("The definition's target is not a URL, or its ca is not PEM.") from error
    if not parsed.host or (parsed.port or 0) > 65535:
        raise NotSent("The definition's target has no host, or no possible port.")
    if parsed.scheme != "https" and not (gateway.insecure or is_loopback(f"{parsed.host}:0")):
        raise NotSent("The key would cross the network in the clear. Use https, or set insecure inside a tunnel.")
    headers = {
        "Authorization": f"Bearer {key}",
        gateway.actor_header: actor,
        "Accept": "application/json, text/event-stream",
        "Accept-Encoding": "identity",
        "Content-Type": "application/json",
    }
    if traceparent := telemetry.current_traceparent():
        headers["traceparent"] = traceparent
    return httpx2.AsyncClient(
        headers=headers,
        verify=tls_context,
        timeout=httpx2.Timeout(None, connect=_CONNECT_TIMEOUT.total_seconds()),
        # A fresh connection for each request, so that a server's idle timeout never makes a submit uncertain.
        # An agent is known to wait five seconds, so its TLS connection serves both requests of one call.
        limits=httpx2.Limits(max_keepalive_connections=1 if pinned else 0, keepalive_expiry=1),
        follow_redirects=False,
        trust_env=False,
    )


@lru_cache(maxsize=256)
def _tls_context(ca: str, *, is_pinned: bool) -> ssl.SSLContext:
    context = ssl.create_default_context(cadata=ca or None)
    # An agent's certificate is trusted for itself, at whatever address the agent has now.
    context.check_hostname = not is_pinned
    return context
