"""Gives a hub the demo beds, and bed-a a gateway with simulated devices, certified as any other would be."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.resources import files
from string import Template

from bedkeeper_common.durable_files import write_durably
from bedkeeper_common.ports import LOOPBACK, Ports
from bedkeeper_launcher.hub import Hub
from bedkeeper_launcher.processes import ServiceProcess
from bedkeeper_simulation.bed import SimulatedBed
from bedkeeper_simulation.devices import Device

BED = "bed-a"


def has_own_manifest(hub: Hub) -> bool:
    """One that the demo did not publish, and so never replaces."""
    with hub.admin_client() as lab:
        digests = [version.digest for version in lab.documents.current() if version.name == "beds"]
    published = hub.state.demo_manifests
    return bool(digests) and not (published.exists() and digests[0] in published.read_text().split())


def publish_demo_beds(hub: Hub, resources: Mapping[str, str]) -> None:
    manifest = Template((files(__package__) / "lab.yaml").read_text()).substitute(resources).encode()
    with hub.state.demo_manifests.open("a") as digests:
        print(hashlib.sha256(manifest).hexdigest(), file=digests)
    with hub.admin_client() as lab:
        lab.documents.put("beds", manifest)


@contextmanager
def demo_gateway(hub: Hub) -> Iterator[str]:
    """Its URL. The hub keeps its processes running from now on."""
    bed = SimulatedBed(hub.state.demo_bed)
    with Ports() as ports:
        port = bed.write(BED, ports, hidden=[hub.state.path])
        write_durably(hub.plan.secrets / f"{BED}-gateway", bed.run_key.read_text())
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
        started[0].await_port(LOOPBACK, Device.read(bed.device("lb0")).port)
        started[1].await_port(LOOPBACK, port)
        yield f"http://{LOOPBACK}:{port}/mcp"


def connect_demo_gateway(hub: Hub, url: str) -> None:
    with hub.admin_client() as lab:
        # With no observation, so that the lab starts as its manifest declares it.
        lab.gateways.connect(BED, url, approve=["install-build"], observe=False)
