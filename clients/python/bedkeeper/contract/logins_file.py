"""The file that BEDKEEPER_LOGINS names, which is the same under `exec`, with the fixture and in a job."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from pathlib import Path

from bedkeeper.api.agent.v1.login_service_pb2 import Login
from bedkeeper.errors import InvalidArgument

VARIABLE = "BEDKEEPER_LOGINS"
FIELDS = ("host", "port", "username", "password", "host_key")


def fields_of(login: Login) -> dict[str, str | int]:
    return {name: getattr(login, name) for name in FIELDS}


def write_logins(path: Path, logins: Mapping[str, Login]) -> None:
    """The keys go into a folder beside the file, whose name is the file's and ".keys"."""
    entries = {}
    for index, (name, login) in enumerate(sorted(logins.items())):
        key = path.with_name(f"{path.name}.keys") / str(index)
        key.parent.mkdir(0o700, exist_ok=True)
        write_privately(key, login.private_key)
        entries[name] = fields_of(login) | {"private_key": str(key)}
    write_privately(path, json.dumps(entries, indent=2))


def read_logins() -> Mapping[str, Login]:
    """Empty if the variable is not set. A gateway that runs alone leaves out what a device does not have."""
    if not (path := os.getenv(VARIABLE)):
        return {}
    try:
        entries = json.loads(Path(path).read_bytes())
        return {name: Login(**{field: entry.get(field) for field in FIELDS}) for name, entry in entries.items()}
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise InvalidArgument(f"Cannot read the logins file {path}: {error}.") from error


def write_privately(path: Path, text: str) -> None:
    with open(path, "w", encoding="utf-8", newline="", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(text)
