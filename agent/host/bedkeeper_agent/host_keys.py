"""The host key that is pinned for each SSH endpoint."""

import hashlib
from pathlib import Path

from pydantic import BaseModel, ValidationError

from bedkeeper_common.durable_files import write_durably


class HostKeyPin(BaseModel):
    host: str
    port: int
    key: str
    # The paths of the devices that an admin has connected at this endpoint, and the names of their secrets.
    devices: frozenset[str] = frozenset()
    secrets: frozenset[str] = frozenset()


class HostKeyPins:
    def __init__(self, state: Path) -> None:
        self._folder = state / "host-keys"

    def get(self, host: str, port: int) -> HostKeyPin | None:
        """A damaged pin is no pin, so nothing logs in until an admin connects again."""
        try:
            return HostKeyPin.model_validate_json(self._file(host, port).read_bytes())
        except (FileNotFoundError, ValidationError):
            return None

    def put(self, pin: HostKeyPin) -> None:
        self._folder.mkdir(0o700, exist_ok=True)
        write_durably(self._file(pin.host, pin.port), pin.model_dump_json(indent=2))

    def _file(self, host: str, port: int) -> Path:
        # A host's name may be longer than a file's.
        return self._folder / f"{hashlib.sha256(f'{host} {port}'.encode()).hexdigest()[:32]}.json"
