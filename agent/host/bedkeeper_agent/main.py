"""Wires the agent together, and runs it until it is stopped or the hub ends it."""

import asyncio
import gc
import signal
from contextlib import AsyncExitStack
from pathlib import Path

import uvloop
from google.protobuf.descriptor import ServiceDescriptor

from bedkeeper.api.agent.v1 import login_service_pb2, power_service_pb2
from bedkeeper.api.agent.v1.connection_service_pb2 import DESCRIPTOR as CONNECTION_API
from bedkeeper.api.broker.v1.broker_service_pb2 import DESCRIPTOR as BROKER_API
from bedkeeper.api.identity.v1.agent_service_pb2 import AgentEndpoint, JoinCode
from bedkeeper.contract.addresses import address_of
from bedkeeper.contract.agents import parse_join_code
from bedkeeper_agent import own_keys
from bedkeeper_agent.addresses import AddressOptions, reserve_addresses
from bedkeeper_agent.broker import start_broker
from bedkeeper_agent.connecting import ConnectionServicer
from bedkeeper_agent.consoles.sessions import running_consoles
from bedkeeper_agent.fitness.worker import keeping_beds_fit
from bedkeeper_agent.gateways.serving import serving_gateways
from bedkeeper_agent.guard import running_guard
from bedkeeper_agent.hub import Hub
from bedkeeper_agent.hub_presence import AgentEnded, HubPresence
from bedkeeper_agent.joining import Membership, join_lab
from bedkeeper_agent.lab_host import LabHost
from bedkeeper_agent.logins.rpc import LoginServicer
from bedkeeper_agent.logins.wiring import serving_logins
from bedkeeper_agent.power.service import serving_power
from bedkeeper_agent.state import StateFolder, read_record, write_record
from bedkeeper_common import logs, server, telemetry
from bedkeeper_common.launch_error import LaunchError
from bedkeeper_common.ports import Ports
from bedkeeper_common.settings import ServerSettings
from bedkeeper_common.tasks import background


async def assemble(stack: AsyncExitStack, host: LabHost) -> server.App:
    """Start the agent's parts. None may wait for the hub, which may be down."""
    hub = Hub(host.name, host.orchestrator)
    await stack.enter_async_context(background(hub.follow_forever()))
    guard = await stack.enter_async_context(running_guard(hub, host.authenticator, host.state.path))
    fitness = await stack.enter_async_context(keeping_beds_fit(hub, guard.watch_changes(), host.state.path))
    servicers: dict[ServiceDescriptor, object] = {}
    consoles = await stack.enter_async_context(running_consoles(hub, guard, host.state.path))
    logins, record = await stack.enter_async_context(serving_logins(host, hub, guard, console=consoles.attach))
    servicers[login_service_pb2.DESCRIPTOR.services_by_name["LoginService"]] = LoginServicer(logins, record)
    if broker := await start_broker(stack, host):
        servicers[BROKER_API.services_by_name["BrokerService"]] = broker
    await stack.enter_async_context(serving_gateways(host, hub, logins))
    servicers[CONNECTION_API.services_by_name["ConnectionService"]] = ConnectionServicer(host.state.path, hub, fitness)
    power = serving_power(hub, guard, record, host.state.path, broker.Execute if broker else None)
    servicers[power_service_pb2.DESCRIPTOR.services_by_name["PowerService"]] = await stack.enter_async_context(power)
    return server.App(servicers, host.authenticator)


def run_agent(folder: Path, join_code: str | None, options: AddressOptions) -> None:
    state = StateFolder(folder)
    code = None if join_code is None else parse_join_code(join_code)
    try:
        if code is None and not state.membership.exists():
            raise _not_joined(state)
        with state.owned():
            uvloop.run(_serve(state, code, options))
    except OSError as error:
        raise LaunchError(f"The agent cannot use {error.filename or folder}: {error.strerror}.") from error


async def _serve(state: StateFolder, code: JoinCode | None, options: AddressOptions) -> None:
    async with AsyncExitStack() as stack:
        interceptors = stack.enter_context(telemetry.instrumented("agent", has_database=False))
        with telemetry.untraced():
            host, presence = await _connect(stack, state, code, options)
            app = await assemble(stack, host)
        await stack.enter_async_context(server.serving(app, host.settings, interceptors))
        stop = asyncio.Event()
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(signal_number, stop.set)
        presence.ended.add_done_callback(lambda _: stop.set())
        await presence.stay_present(stack)
        gc.freeze()
        at = host.endpoint
        logs.info("serving", agent=host.name, host=at.host, port=at.grpc_port, https=at.https_port, ssh=at.ssh_port)
        await stop.wait()
    if presence.ended.done():
        raise AgentEnded(presence.ended.result())
    logs.info("stopped")


async def _connect(
    stack: AsyncExitStack, state: StateFolder, code: JoinCode | None, options: AddressOptions
) -> tuple[LabHost, HubPresence]:
    """What can fail on this machine is tried before the code is spent."""
    membership = read_record(state.membership, Membership)
    if (hub := code or membership) is None:
        raise _not_joined(state)
    addresses = reserve_addresses(stack.enter_context(Ports()), state, options, hub.orchestrator_address)
    grpc_port, https_port, ssh_port = addresses.ports
    endpoint = AgentEndpoint(
        host=addresses.advertise,
        grpc_port=grpc_port,
        https_port=https_port,
        ssh_port=ssh_port,
        certificate=own_keys.certificate(state),
        ssh_host_key=own_keys.ssh_host_key(state),
    )
    settings = server.read_settings(
        ServerSettings, listen=address_of(addresses.listen, grpc_port), tls_cert=state.tls, tls_key=state.tls
    )
    if code:
        membership = await join_lab(state, code, endpoint, membership)
    assert membership is not None
    write_record(state.addresses, addresses)
    presence = HubPresence(state, membership, endpoint)
    await presence.open(stack)
    host = LabHost(
        membership.name, state, addresses.listen, endpoint, settings, presence.authenticator, presence.orchestrator
    )
    return host, presence


def _not_joined(state: StateFolder) -> LaunchError:
    return LaunchError(
        f"No agent has joined from {state.path}. Check --state, or give --join with a code from `bedkeeper agent add`."
    )
