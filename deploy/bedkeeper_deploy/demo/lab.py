"""Gives a hub the demo beds, and bed-a a gateway with simulated devices, certified as any other would be."""

import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from importlib.resources import files

from bedkeeper_deploy.errors import LaunchError
from bedkeeper_deploy.files import write_private
from bedkeeper_deploy.hub import Hub
from bedkeeper_deploy.ports import LOOPBACK, Ports
from bedkeeper_deploy.processes import ServiceProcess
from bedkeeper_deploy.simulation.bed import SimulatedBed
from bedkeeper_deploy.simulation.devices import Device

BED = "bed-a"
_START_TIMEOUT = timedelta(seconds=60)
_POLL = timedelta(milliseconds=50)


def publish_demo_beds(hub: Hub) -> bool:
    """False if the lab has another manifest, which is never replaced."""
    manifest = (files(__package__) / "lab.yaml").read_bytes()
    with hub.admin_client() as lab:
        if any(version.name == "beds" for version in lab.documents.current()):
            return lab.documents.get("beds").content == manifest
        lab.documents.put("beds", manifest)
    return True


@contextmanager
def demo_gateway(hub: Hub) -> Iterator[str]:
    """Its URL. The hub keeps its processes running from now on."""
    bed = SimulatedBed(hub.state.demo_bed)
    with Ports() as ports:
        port = bed.write(BED, ports)
        write_private(hub.plan.secrets / f"{BED}-gateway", bed.run_key.read_text())
        started = [
            ServiceProcess(name, {}, hub.state.log(name), ("gateway", *arguments))
            for name, arguments in (
                ("demo-devices", ("simulate", str(bed.folder), "--keep")),
                ("demo-gateway", ("serve", "--config", str(bed.config))),
            )
        ]
        for process in started:
            hub.processes.append(process)
            process.start()
        _await_port(started[0], Device.read(bed.device("lb0")).port)
        _await_port(started[1], port)
        yield f"http://{LOOPBACK}:{port}/mcp"


def connect_demo_gateway(hub: Hub, url: str) -> None:
    with hub.admin_client() as lab:
        # With no observation, so that the lab starts as its manifest declares it.
        lab.gateways.connect(BED, url, approve=["install-build"], observe=False)


def _await_port(process: ServiceProcess, port: int) -> None:
    deadline = time.monotonic() + _START_TIMEOUT.total_seconds()
    while process.running and time.monotonic() < deadline:
        with socket.socket() as probe:
            if probe.connect_ex((LOOPBACK, port)) == 0:
                return
        time.sleep(_POLL.total_seconds())
    raise LaunchError(f"{process.name} did not start. {process.log} ends with:\n{process.last_words()}")
