"""Makes calls: finds the service, sends the token and the trace, retries safely, and raises typed errors."""

from __future__ import annotations

import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, Protocol, TypeVar
from uuid import uuid4

import grpc
from google.protobuf.message import Message
from opentelemetry import trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from bedkeeper.api.agent.v1.connection_service_pb2_grpc import ConnectionServiceStub
from bedkeeper.api.agent.v1.login_service_pb2_grpc import LoginServiceStub
from bedkeeper.api.agent.v1.power_service_pb2_grpc import PowerServiceStub
from bedkeeper.api.broker.v1.broker_service_pb2_grpc import BrokerServiceStub
from bedkeeper.api.dispatch.v1.dispatch_service_pb2_grpc import DispatchServiceStub
from bedkeeper.api.identity.v1.agent_service_pb2 import IssueTicketRequest, IssueTicketResponse
from bedkeeper.api.identity.v1.agent_service_pb2_grpc import AgentServiceStub
from bedkeeper.api.identity.v1.identity_service_pb2_grpc import IdentityServiceStub
from bedkeeper.api.identity.v1.sign_in_service_pb2_grpc import SignInServiceStub
from bedkeeper.api.inventory.v1.document_service_pb2_grpc import DocumentServiceStub
from bedkeeper.api.inventory.v1.instrument_service_pb2 import LocateInstrumentRequest, LocateInstrumentResponse
from bedkeeper.api.inventory.v1.instrument_service_pb2_grpc import InstrumentServiceStub
from bedkeeper.api.leases.v1.lease_service_pb2_grpc import LeaseServiceStub
from bedkeeper.api.orchestrator.v1.notice_service_pb2_grpc import NoticeServiceStub
from bedkeeper.api.orchestrator.v1.orchestrator_service_pb2 import GetEndpointsRequest, GetEndpointsResponse
from bedkeeper.api.orchestrator.v1.orchestrator_service_pb2_grpc import OrchestratorServiceStub
from bedkeeper.contract.addresses import address_of
from bedkeeper.contract.brokers import LONE_BROKER
from bedkeeper.contract.limits import LONGEST_SITTING_OUT
from bedkeeper.contract.statuses import AFTER_LOST_ANSWER, from_rpc_error
from bedkeeper.errors import BedkeeperError, InvalidArgument, Refused, Unauthenticated, Unavailable
from bedkeeper.transport.cancellation import call_unary
from bedkeeper.transport.channels import agent_channel
from bedkeeper.transport.forks import is_forked_child, open_grpc, refuse_in_forked_child
from bedkeeper.transport.retries import Retries
from bedkeeper.transport.stream_spreading import StreamSpreader
from bedkeeper.transport.target import Target
from bedkeeper.transport.tickets import Tickets
from bedkeeper.transport.tracing import tracer

CALL_TIMEOUT = timedelta(seconds=60)
# For a request for a bed, which may sit out its cleaning.
BOOKING_TIMEOUT = CALL_TIMEOUT + LONGEST_SITTING_OUT
# Names a file that an enclosing `exec` keeps for as long as it waits for the hub to restart.
RESTART_FILE = "BEDKEEPER_RESTART_FILE"
# How long after the lease service the others may take to come back.
_SERVICES_START_WITHIN = timedelta(seconds=30)
# A lab that has never answered this client is more likely mistyped than restarting.
_FIRST_CONTACT = timedelta(seconds=3)
_TICKET_TIMEOUT = timedelta(seconds=10)
# By the name of the file that defines a request, less "_service.proto".
_STUBS: dict[str, Any] = {
    "agent": AgentServiceStub,
    "connection": ConnectionServiceStub,
    "dispatch": DispatchServiceStub,
    "identity": IdentityServiceStub,
    "sign_in": SignInServiceStub,
    "document": DocumentServiceStub,
    "instrument": InstrumentServiceStub,
    "broker": BrokerServiceStub,
    "notice": NoticeServiceStub,
    "login": LoginServiceStub,
    "power": PowerServiceStub,
    "lease": LeaseServiceStub,
    "orchestrator": OrchestratorServiceStub,
}

_Response = TypeVar("_Response", bound=Message)


class _Page(Protocol):
    next_page_token: str


_PageResponse = TypeVar("_PageResponse", bound=_Page)


def new_request_id() -> str:
    return str(uuid4())


@dataclass(frozen=True)
class Route:
    """Where one try of a call goes, and with which token or ticket."""

    # For messages.
    peer: str
    # Routes with the same key share a channel.
    key: str
    open_channel: Callable[[], grpc.Channel]
    bearer: str = field(repr=False)
    agent: str = ""


class Connection:
    """Safe across threads. It connects at the first call.

    A call with `agent` goes to the agent of that name, and carries a ticket for it in place of the token.
    """

    def __init__(self, target: Target, retry_for: timedelta, endpoints: Mapping[str, str] | None = None) -> None:
        if endpoints and target.remembered:
            raise InvalidArgument("What `bedkeeper login` remembers is for one address. With endpoints, give a token.")
        self.target = target
        self.bearer = target.new_bearer()
        weakref.finalize(self, self.bearer.close)
        self._endpoints = GetEndpointsResponse(**endpoints or {})
        self.retry_for = retry_for
        # By lease id: until when, by the monotonic clock, the hub has said that it may be away for a restart.
        self.restarts: dict[str, float] = {}
        self._closers: set[Callable[[], None]] = set()
        self._lock = threading.Lock()
        self._channels: dict[str, grpc.Channel] = {}
        self._stubs: dict[tuple[str, str], Any] = {}
        self._streams = StreamSpreader()
        # By device, until a call to one fails.
        self._brokers: dict[str, LocateInstrumentResponse] = {}
        self._has_made_contact = False
        self._tickets = Tickets(self._issue_ticket)

    def before_close(self, closer: Callable[[], None]) -> None:
        self._closers.add(closer)

    def forget(self, closer: Callable[[], None]) -> None:
        self._closers.discard(closer)

    def close(self) -> None:
        if is_forked_child():
            return
        for closer in list(self._closers):
            with suppress(BedkeeperError):
                closer()
        self.bearer.close()
        with self._lock:
            for channel in self._channels.values():
                channel.close()
            self._channels.clear()
            self._stubs.clear()

    def call(
        self, request: Message, _: type[_Response], *, timeout: timedelta = CALL_TIMEOUT, agent: str = ""
    ) -> _Response:
        """Call the RPC that takes this request. One with a request_id gets one, and every retry reuses it."""
        changes = "request_id" in request.DESCRIPTOR.fields_by_name
        if changes and not getattr(request, "request_id", ""):
            setattr(request, "request_id", new_request_id())  # noqa: B010 (not every Message has the field)
        with span_of(request):
            self.make_contact()
            answer: _Response = self._retrying(request, self.retry_for, timeout, changes=changes, agent=agent)
            return answer

    def pages(self, request: Any, answer: type[_PageResponse], *, agent: str = "") -> Iterator[_PageResponse]:
        while True:
            page: _PageResponse = self.call(request, answer, agent=agent)  # type: ignore[type-var]
            yield page
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token

    def make_contact(self) -> None:
        """So that a wrong address is a definite "unreachable", and never an unknown outcome."""
        if not self._has_made_contact:
            # The answer is not used: from here, an address that the hub advertises may lead to another lab.
            self._retrying(
                GetEndpointsRequest(), min(self.retry_for, _FIRST_CONTACT), 2 * _FIRST_CONTACT, changes=False
            )
            self._has_made_contact = True

    def once(
        self, request: Message, timeout: timedelta, *, changes: bool = False, after_loss: bool = False, agent: str = ""
    ) -> Any:
        may_replace_token = self.bearer.is_refreshed
        while True:
            try:
                route = self._route(request, agent)
            except Refused as refusal:
                # That a broker or an agent cannot be located says nothing of what it did before.
                is_doubtful = after_loss and not isinstance(refusal, Unauthenticated)
                raise Unavailable(refusal.message) if is_doubtful else refusal from None
            method, metadata = self._method(request, route), _metadata(self.target, route, after_loss)
            try:
                return call_unary(method, request, metadata=metadata, timeout=timeout.total_seconds())
            except grpc.RpcError as failure:
                self._brokers.pop(getattr(request, "device", ""), None)
                error = self.error_of(failure, route, changes=changes)
                if not (may_replace_token and isinstance(error, Unauthenticated)):
                    raise error from failure
            self.bearer.replace(route.bearer)
            may_replace_token = False

    def open(self, request: Message, *, after_loss: bool = False, agent: str = "") -> tuple[Route, Any]:
        """The route and the call of a streaming RPC. It has no deadline: keepalive pings find a dead peer."""
        route = self._route(request, agent)

        def start_on(key: str) -> Any:
            method = self._method(request, replace(route, key=key))
            return open_grpc(lambda: method(request, metadata=_metadata(self.target, route, after_loss)))

        return route, self._streams.start(route.key, start_on)

    def error_of(self, failure: grpc.RpcError, route: Route, *, changes: bool) -> BedkeeperError:
        error = from_rpc_error(failure, peer=route.peer, changes=changes)
        if route.agent and (isinstance(error, Unauthenticated) or not isinstance(error, Refused)):
            # The agent may have moved, or another host may have its name.
            self._tickets.renew_soon(route.agent)
            if isinstance(error, Unauthenticated):
                # The next try asks for a new ticket, and so learns whether the token itself is at fault.
                return Unavailable(f"The ticket was refused by {route.peer}. {error.message}")
        return error

    def _retrying(
        self, request: Message, retry_for: timedelta, timeout: timedelta, *, changes: bool, agent: str = ""
    ) -> Any:
        retries, began = Retries(getattr(request, "request_id", "")), time.monotonic()
        while True:
            try:
                return self.once(request, timeout, changes=changes, after_loss=retries.has_lost_an_answer, agent=agent)
            except BedkeeperError as error:
                if Path(os.getenv(RESTART_FILE, "")).is_file():
                    began, retry_for = time.monotonic(), max(retry_for, _SERVICES_START_WITHIN)
                retries.pause_or_raise(error, max([began + retry_for.total_seconds(), *self.restarts.copy().values()]))

    def _route(self, request: Message, agent: str) -> Route:
        refuse_in_forked_child()
        if request.DESCRIPTOR.full_name.startswith("bedkeeper.api.broker."):
            located = self._locate(request)
            if address := located.address:
                name, open_channel = LONE_BROKER + located.broker, partial(self.target.transport.channel, address)
                peer = f"the broker {located.broker} at {address}"
                return Route(peer, address, open_channel, self._tickets.get(name).ticket, name)
            agent = located.broker
        if agent:
            issued = self._tickets.get(agent)
            endpoint = issued.agent.endpoint
            address = address_of(endpoint.host, endpoint.grpc_port)
            peer, key = f"the agent {issued.agent.name} at {address}", f"{address} {endpoint.certificate}"
            return Route(peer, key, partial(agent_channel, endpoint), issued.ticket, agent)
        address = self._address_for(request)
        return Route(
            f"the lab at {address}", address, partial(self.target.transport.channel, address), self.bearer.token()
        )

    def _issue_ticket(self, agent: str) -> IssueTicketResponse:
        request = IssueTicketRequest(
            agent=agent.removeprefix(LONE_BROKER), is_lone_broker=agent.startswith(LONE_BROKER)
        )
        issued: IssueTicketResponse = self.once(request, _TICKET_TIMEOUT)
        return issued

    def _locate(self, request: Any) -> LocateInstrumentResponse:
        if (located := self._brokers.get(request.device)) is None:
            asked = LocateInstrumentRequest(device=request.device, takes_ticket=True)
            located = self._brokers[request.device] = self.once(asked, CALL_TIMEOUT)
        return located

    def _method(self, request: Message, route: Route) -> Any:
        service = request.DESCRIPTOR.file.name.rpartition("/")[2].removesuffix("_service.proto")
        with self._lock:
            if route.key not in self._channels:
                self._channels[route.key] = route.open_channel()
            if (route.key, service) not in self._stubs:
                self._stubs[route.key, service] = _STUBS[service](self._channels[route.key])
            return getattr(self._stubs[route.key, service], _rpc_name(request))

    def _address_for(self, request: Any) -> str:
        # A request's package is bedkeeper.api.<context>.v1.
        context = request.DESCRIPTOR.full_name.split(".")[2]
        return getattr(self._endpoints, context, "") or self.target.address


def _metadata(target: Target, route: Route, after_loss: bool) -> tuple[tuple[str, str], ...]:
    carrier = {AFTER_LOST_ANSWER: "true"} if after_loss else {}
    TraceContextTextMapPropagator().inject(carrier)
    return (("authorization", f"Bearer {route.bearer}"), *target.acting.items(), *carrier.items())


def _rpc_name(request: Message) -> str:
    return str(request.DESCRIPTOR.name).removesuffix("Request")


def span_of(request: Message) -> AbstractContextManager[trace.Span]:
    # An error's text quotes arguments, which belong in no span.
    return tracer().start_as_current_span(
        _rpc_name(request), kind=trace.SpanKind.CLIENT, record_exception=False, set_status_on_exception=False
    )
