"""A lab's state directory, which has one owner at a time."""

import errno
import fcntl
import json
import os
import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from bedkeeper.errors import BedkeeperError
from bedkeeper_common.durable_files import write_durably
from bedkeeper_common.launch_error import LaunchError

# PostgreSQL's user must pass through it. Everything inside guards itself.
_PASSABLE = 0o711
# A new cluster takes about 40 MB, and PostgreSQL stops if it has no room for the next 16 MB of its write-ahead log.
_LEAST_FREE_BYTES = 48_000_000


class StateDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.admin_env = path / "admin.env"
        self.demo_bed = path / "demo-bed"
        self.demo_agent = path / "demo-agent"
        self.demo_instruments = path / "demo-instruments"
        # The digests of the manifests that the demo has published.
        self.demo_manifests = path / "demo-manifests"
        self.logs = path / "logs"
        self.ports = path / "ports.json"
        # It exists while a restore may have put back the database without the files.
        self.unfinished_restore = path / "unfinished-restore"
        self._folders = path / "folders.json"
        self._lock = path / "owner.lock"

    def log(self, name: str) -> Path:
        return self.logs / f"{name}.log"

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
            lock = self._lock.open("a")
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

    def require_own(self) -> None:
        """Refuse to write what the hub's user could not read."""
        if os.access(self._lock, os.F_OK) and (owner := self._lock.stat().st_uid) != os.geteuid():
            raise LaunchError(f"The hub in {self.path} runs as the user with id {owner}. Run this as that user.")

    def require_whole(self) -> None:
        if os.access(self.unfinished_restore, os.F_OK):
            raise LaunchError(
                f"A restore into {self.path} was interrupted. Run `bedkeeperd restore FILE --replace` to finish it."
            )

    def full_disk(self) -> str:
        """A sentence that says so, or nothing. PostgreSQL and the services cannot, as their logs are on it."""
        disk = os.statvfs(next(folder for folder in (self.path, *self.path.parents) if os.access(folder, os.F_OK)))
        if disk.f_files and not disk.f_favail:
            return f"The disk that holds {self.path} is full: it has no free inodes. Make room on it."
        if disk.f_blocks and (free := disk.f_bavail * disk.f_frsize) < _LEAST_FREE_BYTES:
            return f"The disk that holds {self.path} is full: it has {free // 1_000_000} MB free. Make room on it."
        return ""

    @contextmanager
    def explaining_full_disk(self) -> Iterator[None]:
        try:
            yield
        except (OSError, LaunchError, BedkeeperError) as error:
            if words := self.full_disk():
                raise LaunchError(f"{words}\n{error}") from error
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise LaunchError(f"A disk is full: {error}. Make room on the one that holds {self.path}.") from error
            raise

    def last_ports(self) -> dict[str, int]:
        with suppress(OSError, ValueError):
            return dict(json.loads(self.ports.read_bytes()))
        return {}

    def save_ports(self, ports: Mapping[str, int]) -> None:
        write_durably(self.ports, json.dumps(ports))

    def last_folders(self) -> dict[str, Path]:
        """The folders that the hub was told to use in place of this directory's own, by the names of those."""
        with suppress(FileNotFoundError):
            return {name: Path(path) for name, path in json.loads(self._folders.read_bytes()).items()}
        return {}

    def save_folders(self, folders: Mapping[str, Path]) -> None:
        write_durably(self._folders, json.dumps(folders, default=str))

    def save_admin_env(self, settings: Mapping[str, str]) -> None:
        write_durably(self.admin_env, "".join(f"export {name}={shlex.quote(v)}\n" for name, v in settings.items() if v))
