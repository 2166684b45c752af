"""A folder with all that one simulated bed needs: its devices, a gateway's configuration and a run key."""

import asyncio
import json
import secrets
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from bedkeeper.cli.output import warn
from bedkeeper_common.durable_files import write_durably
from bedkeeper_common.launch_error import LaunchError
from bedkeeper_common.ports import LOOPBACK, Ports
from bedkeeper_gateway.config import read_config
from bedkeeper_gateway.server import auth
from bedkeeper_gateway.server.host_checks import can_isolate
from bedkeeper_simulation import devices

# The devices of bed-a in the demo manifest: each with its type, its build if it has a login, and its addresses.
BED_A = {
    "lb0": ("load-balancer", "Edge_10_6_2", ["192.0.2.10/26", "192.0.2.74/26", "2001:db8:a::10/64"]),
    "client0": ("client", "", ["192.0.2.20/26", "2001:db8:a::20/64"]),
    "server0": ("server", "", ["192.0.2.90/26"]),
}


@dataclass(frozen=True)
class SimulatedBed:
    folder: Path

    @property
    def config(self) -> Path:
        return self.folder / "gateway.toml"

    @property
    def run_key(self) -> Path:
        return self.folder / "run-key"

    def device(self, name: str) -> Path:
        return self.folder / f"{name}.json"

    def write(
        self,
        name: str,
        ports: Ports,
        wanted: Mapping[str, tuple[str, str, Sequence[str]]] = BED_A,
        hidden: Sequence[Path] = (),
    ) -> int:
        """Gives the gateway's port. A bed that is there already keeps its key, its builds and, if it can, its ports."""
        self.folder.mkdir(mode=0o711, parents=True, exist_ok=True)
        port = ports.remembered(self.folder / "port")
        lines = [f"bed = {json.dumps(name)}", f'listen = "{LOOPBACK}:{port}"', r"forbidden = ['\breboot\b']"]
        # Whatever else is installed beside it, the runner's pytest loads only the `bed` fixture.
        lines += [
            "",
            "[runner.env]",
            'PYTEST_DISABLE_PLUGIN_AUTOLOAD = "1"',
            'PYTEST_PLUGINS = "bedkeeper.pytest_plugin"',
        ]
        for device, (kind, build, addresses) in wanted.items():
            lines += ["", "[[devices]]", f'name = "{device}"', f'type = "{kind}"']
            lines += [f"ipv{n} = {json.dumps([a for a in addresses if (':' in a) == (n == 6)])}" for n in (4, 6)]
            lines += self._login(device, build, addresses, ports) if build else []
        upgradable = json.dumps([device for device, (_, build, _) in wanted.items() if build])
        lines += ["", "[changes.install-build]", f"devices = {upgradable}", 'commands = ["install $build"]']
        lines += [r"parameters = { build = '[\w.-]+' }", ""]
        isolation = [f"isolation.hidden = {json.dumps([*map(str, hidden)], ensure_ascii=False)}"] if hidden else []
        write_durably(self.config, "\n".join([*isolation, *lines]))
        if not can_isolate(read_config(self.config)):
            warn(f"This host cannot isolate jobs, so those of the simulated {name} can read and change all your files.")
            write_durably(self.config, "\n".join(['isolation.method = "none"', *lines]))
        if not self.run_key.exists():
            write_durably(self.run_key, auth.new_key(self.folder / "keys.toml", auth.RUN))
        return port

    async def serve_devices(self) -> None:
        async with devices.serving(sorted(self.folder.glob("*.json"))):
            await asyncio.Event().wait()

    def _login(self, name: str, build: str, addresses: Sequence[str], ports: Ports) -> list[str]:
        path = self.device(name)
        if not path.exists():
            devices.Device(0, secrets.token_urlsafe(12), devices.new_host_key(), build, list(addresses)).save(path)
        devices.edit(path, port=ports.any(LOOPBACK, devices.Device.read(path).port))
        device = devices.Device.read(path)
        return [
            'address_command = "show ip address"',
            'init = ["clear sessions"]',
            "[devices.ssh]",
            f'host = "{LOOPBACK}"',
            f"port = {device.port}",
            f'username = "{devices.USERNAME}"',
            f'password = "{device.password}"',
            f'host_key = "{device.public_key}"',
        ]


def simulate_bed(folder: Path, *, is_written: bool) -> None:
    bed = SimulatedBed(folder)
    with Ports() as ports, suppress(KeyboardInterrupt):
        if not is_written:
            if bed.config.exists() and not bed.run_key.exists():
                raise LaunchError(f"{bed.config} is not a simulated bed's, and would be replaced. Name a new folder.")
            try:
                port = bed.write("bed-a", ports)
            except OSError as error:
                raise LaunchError(f"Cannot write to {folder}: {error.strerror}.") from error
            print(
                "The simulated devices run until Ctrl-C. In another terminal:\n"
                f"  bedkeeperd gateway serve --config {shlex.quote(str(bed.config))}\n"
                f"Its URL is http://{LOOPBACK}:{port}/mcp, and its run key is in {bed.run_key}",
                flush=True,
            )
        asyncio.run(bed.serve_devices())
