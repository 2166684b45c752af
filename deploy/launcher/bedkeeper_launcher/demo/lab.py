"""Gives a hub the demo beds, and bed-a simulated devices, which are connected as any others would be."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib.resources import files
from string import Template

from bedkeeper.errors import Refused
from bedkeeper_common.durable_files import write_durably
from bedkeeper_common.ports import LOOPBACK, Ports
from bedkeeper_gateway import VERSION
from bedkeeper_gateway.config import read_config
from bedkeeper_gateway.state_directory import StateDirectory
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


@contextmanager
def demo_devices(hub: Hub) -> Iterator[SimulatedBed]:
    """The hub keeps their process running from now on."""
    bed = SimulatedBed(hub.state.demo_bed)
    with Ports() as ports:
        gateway_port = bed.write(BED, ports, hidden=[hub.state.path])
        _start(hub, "demo-devices", ("simulate", str(bed.folder), "--keep"), _port_of(bed))
        # A folder from 0.1.0 has the journal of a gateway that ran alone. Its jobs and its manifest may still need it.
        if StateDirectory(read_config(bed.config).state).journal.exists():
            write_durably(hub.plan.secrets / f"{BED}-gateway", bed.run_key.read_text())
            _start(hub, "demo-gateway", ("serve", "--config", str(bed.config)), gateway_port)
        yield bed


def publish_demo_beds(hub: Hub, bed: SimulatedBed, resources: Mapping[str, str]) -> None:
    template = Template((files(__package__) / "lab.yaml").read_text())
    manifest = template.substitute(resources, lb0_port=_port_of(bed)).encode()
    with hub.state.demo_manifests.open("a") as digests:
        print(hashlib.sha256(manifest).hexdigest(), file=digests)
    with hub.admin_client() as lab:
        lab.documents.put("beds", manifest)


def connect_demo_bed(hub: Hub, bed: SimulatedBed) -> list[str]:
    """Gives the problems. It is done again only for another release or port, so a restart needs no free bed."""
    done, connected_as = hub.state.demo_agent / "connected", f"{VERSION} {_port_of(bed)}"
    if done.exists() and done.read_text() == connected_as:
        return []
    with hub.admin_client() as lab:
        # With no observation, so that the lab starts as its manifest declares it.
        found = lab.connect_bed(BED, observe=False)
        # Its first job was a use of it. The tour and the quickstart book by build, and need it to be idle longest.
        with suppress(Refused):
            lab.release(lab.book("bed-b", note="setting up the demo"))
    if found.connected:
        write_durably(done, connected_as)
    return [each.message for each in found.problems]


def _port_of(bed: SimulatedBed) -> int:
    return Device.read(bed.device("lb0")).port


def _start(hub: Hub, name: str, arguments: tuple[str, ...], port: int) -> None:
    process = ServiceProcess(name, {}, hub.state.log(name), ("gateway", *arguments))
    hub.processes.append(process)
    process.start()
    process.await_port(LOOPBACK, port)
