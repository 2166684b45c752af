"""The demo's agent, which joins the lab as any other does."""

import json

from bedkeeper.errors import NotFound
from bedkeeper_agent.gateways.configuration import host_settings_file
from bedkeeper_agent.joining import Membership
from bedkeeper_agent.secret_store import SecretStore
from bedkeeper_agent.state import StateFolder, read_record
from bedkeeper_common.durable_files import write_durably
from bedkeeper_gateway.config import read_config
from bedkeeper_launcher.hub import Hub
from bedkeeper_launcher.processes import ServiceProcess
from bedkeeper_simulation.bed import SimulatedBed
from bedkeeper_simulation.devices import Device

AGENT = "rack-1"


def is_name_taken(hub: Hub) -> bool:
    """Whether another host has joined under the demo agent's name, which must then stay that host's."""
    own = read_record(StateFolder(hub.state.demo_agent).membership, Membership)
    with hub.admin_client() as lab:
        try:
            found = lab.agents.get(AGENT)
        except NotFound:
            return False
    return bool(found.endpoint.certificate) and not (own and own.agent_id == found.agent_id)


def start_demo_agent(hub: Hub, bed: SimulatedBed) -> None:
    """The hub keeps it running from now on."""
    _prepare_state(hub, bed)
    # At every start, since the hub may have another address or certificate than last time.
    with hub.admin_client() as lab:
        code = lab.agents.add(AGENT).join_code
    own = {"JOIN_CODE": code, "RUN_BROKER": "true", "BROKER_LOCKS": str(hub.state.demo_instruments)}
    # The launcher's shell may have these for another lab.
    unset = dict.fromkeys(("METRICS_LISTEN", "HEALTH_LISTEN", "TOKEN", "DATABASE_URL"), "")
    settings = {f"BEDKEEPER_{name}": value for name, value in (own | unset).items()} | {"OTEL_SERVICE_NAME": ""}
    where = ("--listen", hub.plan.listen, "--advertise", hub.plan.advertise, "--port", "0")
    arguments = ("agent", "run", "--state", str(hub.state.demo_agent), *where)
    process = ServiceProcess("demo-agent", settings, hub.state.log("demo-agent"), arguments)
    hub.processes.append(process)
    process.start()
    process.await_event("serving")


def _prepare_state(hub: Hub, bed: SimulatedBed) -> None:
    folder = hub.state.demo_agent
    folder.mkdir(0o700, exist_ok=True)
    SecretStore(folder).put("demo-password", Device.read(bed.device("lb0")).password)
    # The broker's journal stays with the instruments that it is about.
    if not (journal := folder / "broker").is_symlink():
        journal.symlink_to(f"../{hub.state.demo_instruments.name}")
    # The simulated bed has opted out of isolation if this host cannot isolate, and has said so.
    isolation = {"method": read_config(bed.config).isolation.method, "hidden": [str(hub.state.path)]}
    lines = (f"isolation.{name} = {json.dumps(value, ensure_ascii=False)}\n" for name, value in isolation.items())
    write_durably(host_settings_file(folder), "".join(lines))
