"""Where a gateway gets its devices' logins: from its configuration if it runs alone, or else from its agent."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

from bedkeeper_common.durable_files import write_durably
from bedkeeper_gateway.config import Config
from bedkeeper_gateway.devices.login import DeviceLogin
from bedkeeper_gateway.devices.probes import require_read_only
from bedkeeper_gateway.devices.ssh import plain_login
from bedkeeper_gateway.state_directory import TaskFiles


class DeviceAccess(Protocol):
    """Its methods may block, and raise `Refusal`."""

    @property
    def reachable(self) -> Sequence[str]:
        """The devices that have a login, in the order of `device_index`."""

    def login(self, device: str) -> DeviceLogin: ...

    def secrets(self) -> Iterable[str]:
        """What no answer may hold."""

    def require_served(self) -> None:
        """Refuses if nothing new may be started on the bed."""

    def require_probe_allowed(self, device: str, command: str) -> None: ...

    def give_logins(self, files: TaskFiles, subject: str, context: Mapping[str, Any]) -> None:
        """Writes the file that a job finds in BEDKEEPER_LOGINS."""


class ConfiguredAccess:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._secrets = [secret for login in config.logins.values() for secret in login.secrets]
        self.reachable = list(config.logins)

    def login(self, device: str) -> DeviceLogin:
        return plain_login(self._config.device(device))

    def secrets(self) -> list[str]:
        return self._secrets

    def require_served(self) -> None:
        """A gateway that runs alone always serves its bed."""

    def require_probe_allowed(self, device: str, command: str) -> None:
        require_read_only(command, self._config.probes.allowed)

    def give_logins(self, files: TaskFiles, subject: str, context: Mapping[str, Any]) -> None:
        config, shared = self._config, {}
        for index, (name, login) in enumerate(config.logins.items() if config.runner.share_logins else ()):
            shared[name] = login.model_dump(include={"host", "port", "username", "host_key"})
            if login.password:
                shared[name]["password"] = login.password.get_secret_value()
            if login.private_key and config.runner.share_keys:
                files.device_keys.mkdir(0o700, exist_ok=True)
                write_durably(copy := files.device_keys / str(index), login.key_text.get_secret_value().encode())
                shared[name]["private_key"] = str(copy)
        files.logins.write_text(json.dumps(shared))
