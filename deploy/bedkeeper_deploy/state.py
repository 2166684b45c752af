"""A lab's state directory, which has one owner at a time."""

import fcntl
import json
import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from bedkeeper_deploy.errors import LaunchError
from bedkeeper_deploy.files import write_private

# PostgreSQL's user must pass through it. Everything inside guards itself.
_PASSABLE = 0o711


class StateDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.admin_env = path / "admin.env"
        self.demo_bed = path / "demo-bed"
        # The digests of the manifests that the demo has published.
        self.demo_manifests = path / "demo-manifests"
        self._ports = path / "ports.json"

    def log(self, name: str) -> Path:
        return self.path / "logs" / f"{name}.log"

    @contextmanager
    def owned(self) -> Iterator[None]:
        """Create it if need be, and keep other launchers out. The kernel lets go however this process ends."""
        try:
            for folder in [*reversed(self.path.parents), self.path]:
                if not folder.exists():
                    folder.mkdir()
                    folder.chmod(folder.stat().st_mode | _PASSABLE)
            for private in ("logs", "secrets"):
                (self.path / private).mkdir(mode=0o700, exist_ok=True)
            lock = (self.path / "owner.lock").open("a")
        except OSError as error:
            raise LaunchError(f"Cannot use {self.path}: {error.strerror}. Name another folder with --state.") from error
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError as error:
                raise LaunchError(
                    f"Another bedkeeperd is using {self.path}. Stop it, or give another --state."
                ) from error
            yield

    def last_ports(self) -> dict[str, int]:
        with suppress(OSError, ValueError):
            return dict(json.loads(self._ports.read_bytes()))
        return {}

    def save_ports(self, ports: Mapping[str, int]) -> None:
        write_private(self._ports, json.dumps(ports))

    def save_admin_env(self, settings: Mapping[str, str]) -> None:
        write_private(self.admin_env, "".join(f"export {name}={shlex.quote(v)}\n" for name, v in settings.items() if v))
