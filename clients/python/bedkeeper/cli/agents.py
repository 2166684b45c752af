"""`agent ...`."""

from typing import Annotated, Optional

import typer

from bedkeeper.api.identity.v1 import agent_service_pb2 as api
from bedkeeper.cli.options import Json, connected, group
from bedkeeper.cli.output import print_json, say, table, warn, when
from bedkeeper.contract.addresses import address_of, is_loopback
from bedkeeper.contract.enums import word_for
from bedkeeper.contract.json_form import json_form

app = group("Manage the agents of the lab's hosts. For admins.")

Name = Annotated[str, typer.Argument(metavar="NAME")]


@app.command()
def add(
    name: Name,
    lifetime: Annotated[
        Optional[str], typer.Option("--for", metavar="DURATION", help="The code's life. [default: 1d]")
    ] = None,
    as_json: Json = False,
) -> None:
    """Print a one-time code, with which a lab host joins under this name."""
    with connected() as lab:
        invitation = lab.agents.add(name, lifetime=lifetime)
    agent = invitation.agent
    if as_json:
        print_json(json_form(agent) | {"join_code": invitation.join_code})
        return
    say(invitation.join_code)
    warn(f"This code works once, until {when(agent.code_expires_at)}. On the lab host, run:")
    warn("  bedkeeperd agent run --state DIR --join CODE")
    if agent.state != api.AGENT_STATE_INVITED:
        warn(f"{agent.name} is at {_address(agent)} now, and {_state(agent)}. That agent ends when the code is used.")
    if is_loopback(local := invitation.hub_address):
        warn(
            f"The code names the hub as {local}, so it works only on this machine. For another host, start the hub "
            "with --listen, --advertise, --tls-cert and --tls-key, source its new admin.env, and add the agent again."
        )


@app.command("list")
def list_agents(as_json: Json = False) -> None:
    """List the agents, and whether each is present."""
    with connected() as lab:
        agents = list(lab.agents.all())
    if as_json:
        print_json({"agents": [json_form(agent) | {"address": _address(agent)} for agent in agents]})
        return
    rows = [
        (
            agent.name,
            _state(agent),
            _address(agent),
            agent.version,
            when(agent.last_seen_at) if agent.HasField("last_seen_at") else "",
            when(agent.code_expires_at) if agent.HasField("code_expires_at") else "",
        )
        for agent in agents
    ]
    headers = ("agent", "state", "address", "version", "last seen", "unused code until")
    table(headers, rows, if_empty="No agents. An admin adds one with `bedkeeper agent add NAME`.")


@app.command()
def remove(name: Name, as_json: Json = False) -> None:
    """End an agent's identity, and any unused code for its name."""
    with connected() as lab:
        agent = lab.agents.remove(name)
    if as_json:
        print_json(agent)
    elif agent.state == api.AGENT_STATE_INVITED:
        say(f"Removed {agent.name}. Its code no longer works.")
    else:
        say(f"Removed {agent.name}. It stops when it next hears from the hub. Its devices' secrets stay on its host.")


def _state(agent: api.Agent) -> str:
    return word_for(api.AgentState, agent.state)


def _address(agent: api.Agent) -> str:
    return address_of(agent.endpoint.host, agent.endpoint.grpc_port) if agent.HasField("endpoint") else ""
