"""Logs in to a device of the manifest, with the agent's secrets and the host key that an admin has pinned.

Every failure is a DeviceUnavailable whose words are for the user. Nothing here asks who holds the device.
"""

import asyncio
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import asyncssh

from bedkeeper.api.inventory.v1.assignment_pb2 import AssignedDevice, SshLogin
from bedkeeper.contract import keys
from bedkeeper.errors import DeviceUnavailable, InvalidArgument, NotFound
from bedkeeper_agent.host_keys import HostKeyPin, HostKeyPins
from bedkeeper_agent.secret_store import SecretStore, is_private_key
from bedkeeper_gateway.devices.login import DeviceLogin, connect, import_key, read_host_key
from bedkeeper_gateway.server.refusals import Refusal


@dataclass(frozen=True)
class PinnedKey:
    key: str
    fingerprint: str
    # It was not pinned before this call.
    is_new: bool


class DeviceLogins:
    def __init__(self, state: Path) -> None:
        self._secrets = SecretStore(state)
        self._pins = HostKeyPins(state)

    async def connect(self, device: AssignedDevice, **options: Any) -> asyncssh.SSHClientConnection:
        """The options go to asyncssh."""
        login = await asyncio.to_thread(self.login, device)
        with _as_unavailable():
            return await connect(device.facts.name, login, **options)

    def login(self, device: AssignedDevice) -> DeviceLogin:
        """With the secrets and the pin as they are now."""
        ssh = _ssh_of(device)
        if not (pin := self._pin_of(device)):
            raise DeviceUnavailable(
                f"{device.facts.name} has no pinned host key at its present address, so no login was tried. "
                f"An admin pins it with `{_connect_command(device)}`."
            )
        login = DeviceLogin(
            host=ssh.host,
            port=ssh.port,
            username=ssh.user,
            host_key=pin.key,
            host_key_advice=_host_key_advice(device),
            old_algorithms=ssh.old_algorithms,
            platform=device.platform,
            error_pattern=device.error_pattern or None,
        )
        with _as_unavailable():
            self._add_secrets(login, ssh)
        return login

    def is_pinned(self, device: AssignedDevice) -> bool:
        return device.HasField("ssh") and self._pin_of(device) is not None

    async def pin_host_key(self, device: AssignedDevice, *, accept_changed: bool = False) -> PinnedKey:
        """Only for an admin's `bed connect`. It needs no secret, and sends none."""
        ssh, name = _ssh_of(device), device.facts.name
        known = self._pins.get(ssh.host, ssh.port)
        with _as_unavailable():
            shown = await read_host_key(
                name, ssh.host, ssh.port, allows_old=ssh.old_algorithms, known=known.key if known else ""
            )
        key, fingerprint = shown.export_public_key().decode().strip(), shown.get_fingerprint()
        # Read again, and written with no pause between, as another call may have pinned one meanwhile.
        old = self._pins.get(ssh.host, ssh.port)
        kept = old if old and old.key == key else None
        if old and not kept and not accept_changed:
            raise DeviceUnavailable(
                f"The host key of {name} has changed from {asyncssh.import_public_key(old.key).get_fingerprint()} "
                f"to {fingerprint}, so no login was tried. {_host_key_advice(device)}"
            )
        pin = kept or HostKeyPin(host=ssh.host, port=ssh.port, key=key)
        pin.devices |= {device.path}
        pin.secrets |= _secret_names(ssh)
        self._pins.put(pin)
        return PinnedKey(key, fingerprint, is_new=not kept)

    def _pin_of(self, device: AssignedDevice) -> HostKeyPin | None:
        """Another device's pin will not do: a slip in the manifest would send this one's password to that device."""
        pin = self._pins.get(device.ssh.host, device.ssh.port)
        return pin if pin and (device.path in pin.devices or _secret_names(device.ssh) <= pin.secrets) else None

    def _add_secrets(self, login: DeviceLogin, ssh: SshLogin) -> None:
        def password(name: str) -> str | None:
            return self._secrets.password(name) if name else None

        login["enable_password"] = password(ssh.enable_secret)
        if not is_private_key(secret := self._secrets.get(ssh.secret)):
            login["password"] = secret
            return
        login["private_key"], login["password"] = secret, password(ssh.password_secret)
        login["passphrase"] = passphrase = password(ssh.passphrase_secret)
        try:
            import_key(secret, passphrase)
        except ValueError:
            raise DeviceUnavailable(
                f"The secret {ssh.passphrase_secret} does not open the key {ssh.secret}."
                if passphrase
                else f"The key {ssh.secret} has a passphrase. Store it as a secret, and name that as passphrase_secret."
            ) from None


def _ssh_of(device: AssignedDevice) -> SshLogin:
    if not device.HasField("ssh"):
        raise DeviceUnavailable(f"The manifest gives this agent no ssh for {device.facts.name}.")
    return device.ssh


def _secret_names(ssh: SshLogin) -> frozenset[str]:
    return frozenset(filter(None, (ssh.secret, ssh.password_secret, ssh.enable_secret)))


def _connect_command(device: AssignedDevice) -> str:
    """A shared device is connected through any bed that uses it."""
    return f"bedkeeper bed connect {'BED' if device.facts.shared else shlex.quote(keys.bed_of(device.path))}"


def _host_key_advice(device: AssignedDevice) -> str:
    accept = f"{_connect_command(device)} --accept-host-key {shlex.quote(device.facts.name)}"
    return f"If it was reinstalled or replaced, an admin accepts its new key with `{accept}`."


@contextmanager
def _as_unavailable() -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        raise DeviceUnavailable(str(refusal)) from refusal
    except (NotFound, InvalidArgument) as error:
        raise DeviceUnavailable(error.message) from error
