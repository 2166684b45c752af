"""How a bed's gateway reaches its devices: with the agent's secrets, which its jobs never get."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from bedkeeper.api.inventory.v1.assignment_pb2 import AssignedBed, AssignedDevice
from bedkeeper.api.inventory.v1.bed_pb2 import ACCESS_EXCLUSIVE
from bedkeeper.errors import DeviceUnavailable, NotFound
from bedkeeper_agent.device_logins import DeviceLogins
from bedkeeper_agent.gateways.job_logins import JobLogins
from bedkeeper_agent.secret_store import SecretStore, is_private_key
from bedkeeper_gateway.devices.login import DeviceLogin, key_lines
from bedkeeper_gateway.server.refusals import Refusal, Stage
from bedkeeper_gateway.state_directory import TaskFiles


@dataclass(frozen=True)
class AgentAccess:
    bed: AssignedBed
    # Why nothing new may be started on it. Usually empty.
    why_unserved: str
    # The secrets that its devices may print. None stands for all of the agent's.
    secret_names: frozenset[str] | None
    store: SecretStore
    device_logins: DeviceLogins
    job_logins: JobLogins

    @property
    def reachable(self) -> list[str]:
        return [each.facts.name for each in self.bed.devices if each.HasField("ssh")]

    def login(self, device: str) -> DeviceLogin:
        try:
            return self.device_logins.login(self._device(device))
        except DeviceUnavailable as error:
            raise Refusal(Stage.STAGING, error.message) from error

    def secrets(self) -> Iterator[str]:
        for name in self.store.names() if self.secret_names is None else self.secret_names:
            with suppress(NotFound):
                yield from key_lines(secret) if is_private_key(secret := self.store.get(name)) else [secret]
        yield from self.job_logins.secrets()

    def require_served(self) -> None:
        if self.why_unserved:
            raise Refusal(Stage.PRECHECK, self.why_unserved)

    def require_probe_allowed(self, device: str, command: str) -> None:
        """Publishing a probe approves it, whatever it looks like."""
        found = self._device(device)
        if not command or command not in (found.build_probe.command, found.address_probe.command):
            raise Refusal(Stage.PRECHECK, f"The manifest no longer gives {device} this probe. Try again.")

    def give_logins(self, files: TaskFiles, subject: str, context: Mapping[str, Any]) -> None:
        leased = {each.get("name") for each in context.get("devices", ())}
        held = [
            each for each in self.bed.devices if each.facts.name in leased and each.facts.access == ACCESS_EXCLUSIVE
        ]
        for name in (each.facts.name for each in held if each.HasField("ssh")):
            self.login(name)  # A missing pin or secret refuses the job, and does not show as its tests' failure.
        if any(each.HasField("ssh") for each in held):
            # The subject is "run:OWNER/JOB".
            owner = subject.partition(":")[2].rpartition("/")[0]
            self.job_logins.give(files, str(context.get("lease_id")), owner, self.bed.name)
        else:
            files.logins.write_text("{}")

    def _device(self, name: str) -> AssignedDevice:
        return next(each for each in self.bed.devices if each.facts.name == name)


def secret_names_of(bed: AssignedBed) -> frozenset[str]:
    logins = [device.ssh for device in bed.devices]
    named = (name for s in logins for name in (s.secret, s.passphrase_secret, s.password_secret, s.enable_secret))
    return frozenset(filter(None, named))
