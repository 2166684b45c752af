"""The broker inside the agent, for the instruments whose `connection.broker` names the agent."""

from contextlib import AsyncExitStack

from bedkeeper_agent.lab_host import LabHost
from bedkeeper_broker import running
from bedkeeper_broker.rpc import BrokerServicer
from bedkeeper_common import server


class _Settings(running.BrokerSettings):
    # Off where a broker of the same name runs alone.
    run_broker: bool = True


async def start_broker(stack: AsyncExitStack, host: LabHost) -> BrokerServicer | None:
    if not (settings := server.read_settings(_Settings)).run_broker:
        return None
    return await running.start(stack, settings, host.orchestrator, name=host.name, state=host.state.path / "broker")
