"""An agent's state folder, which has one agent at a time. Each part of the agent names its own files in it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from bedkeeper_common.durable_files import try_lock, write_durably
from bedkeeper_common.launch_error import LaunchError

_Record = TypeVar("_Record", bound=BaseModel)


class StateFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        # Who the agent is, and what it knows of its hub.
        self.identity = path / "identity"
        self.membership = self.identity / "membership.json"
        self.addresses = self.identity / "addresses.json"
        self.seed = self.identity / "seed"
        self.token = self.identity / "token"
        self.trust = self.identity / "trust"
        # The certificate, followed by its private key.
        self.tls = self.identity / "tls.pem"
        self.ssh_host_key = self.identity / "ssh_host_key"

    @contextmanager
    def owned(self) -> Iterator[None]:
        """Create it if need be, and keep other agents out. The kernel lets go however this process ends."""
        try:
            self.path.mkdir(0o700, parents=True, exist_ok=True)
            self.identity.mkdir(0o700, exist_ok=True)
            lock = try_lock(self.identity / "agent.lock")
        except OSError as error:
            raise LaunchError(f"Cannot use {self.path}: {error.strerror}. Name another folder with --state.") from error
        if lock is None:
            raise LaunchError(f"Another agent is using {self.path}. Stop it, or give another --state.")
        with lock:
            yield


def read_record(file: Path, kind: type[_Record]) -> _Record | None:
    try:
        return kind.model_validate_json(file.read_bytes())
    except FileNotFoundError:
        return None
    except ValidationError as error:
        raise LaunchError(f"{file} is damaged. Restore it, or delete it and join again with a new code.") from error


def write_record(file: Path, record: BaseModel) -> None:
    write_durably(file, record.model_dump_json(indent=2))
