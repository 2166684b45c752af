"""Opens an SSH connection to a device, with its host key pinned."""

import asyncio
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import lru_cache
from typing import Any, Required, TypedDict

import asyncssh

from bedkeeper_gateway.server.refusals import Refusal, Stage

LOGIN_TIMEOUT = timedelta(seconds=15)
_KEEPALIVE = timedelta(seconds=30)
# Each is offered after the usual ones, so a device that has better uses it.
_OLD_ALGORITHMS = {
    "kex_algs": "+diffie-hellman-group-exchange-sha1,diffie-hellman-group1-sha1",
    "encryption_algs": "+aes256-cbc,aes192-cbc,aes128-cbc,3des-cbc",
    "mac_algs": "+hmac-sha1-96,hmac-md5,hmac-md5-96",
}
_HOST_KEY_ALGORITHMS = (
    *("ssh-ed25519", "ecdsa-sha2-nistp256", "ecdsa-sha2-nistp384", "ecdsa-sha2-nistp521"),
    *("rsa-sha2-512", "rsa-sha2-256", "ssh-rsa"),
)
# Nothing of this user's own SSH set-up applies.
_NO_USER_SETTINGS = {"config": None, "agent_path": None, "gss_host": None, "x509_trusted_certs": None}


class DeviceLogin(TypedDict, total=False):
    """All that it takes to command a device, secrets included, in a form that JSON can carry to a change's process."""

    host: Required[str]
    port: Required[int]
    username: Required[str]
    host_key: Required[str]
    # What to tell someone who finds that the device has another host key.
    host_key_advice: str
    # It also answers keyboard-interactive.
    password: str | None
    private_key: str | None
    passphrase: str | None
    enable_password: str | None
    old_algorithms: bool
    platform: str
    error_pattern: str | None


def secrets_in(login: DeviceLogin) -> list[str]:
    """What no answer may hold."""
    passwords = (login.get("password"), login.get("passphrase"), login.get("enable_password"))
    return [*filter(None, passwords), *key_lines(login.get("private_key") or "")]


def key_lines(private_key: str) -> list[str]:
    """A key is masked line by line, since logs are cut between lines."""
    return re.findall(r"(?m)^[A-Za-z0-9+/=]{16,}$", private_key)


@lru_cache(maxsize=256)
def import_key(text: str, passphrase: str | None) -> asyncssh.SSHKey:
    """Raises ValueError. Remembered, since a passphrase or a large RSA key takes longer than the login itself."""
    return asyncssh.import_private_key(text, passphrase)


async def connect(name: str, login: DeviceLogin, **options: Any) -> asyncssh.SSHClientConnection:
    """No secret is sent unless the device proves that it has the pinned key. The options go to asyncssh."""
    text, allows_old = login.get("private_key"), login.get("old_algorithms", False)
    keys = [await asyncio.to_thread(import_key, text, login.get("passphrase"))] if text else None
    with _explained(name, allows_old, login.get("host_key_advice", "Find out why.")):
        return await asyncssh.connect(
            login["host"],
            login["port"],
            username=login["username"],
            password=login.get("password"),
            client_keys=keys,
            known_hosts=([asyncssh.import_public_key(login["host_key"])], [], []),
            keepalive_interval=_KEEPALIVE.total_seconds(),
            **_common_options(allows_old) | options,
        )


async def read_host_key(name: str, host: str, port: int, *, allows_old: bool, known: str = "") -> asyncssh.SSHKey:
    """With no login. Of a device's several keys, it gives the one of the known key's type, or else the best."""
    first = [each.decode() for each in asyncssh.import_public_key(known).sig_algorithms] if known else []
    algorithms = list(dict.fromkeys([*first, *_HOST_KEY_ALGORITHMS, *["ssh-dss"] * allows_old]))
    common = _common_options(allows_old)
    options = asyncssh.SSHClientConnectionOptions(client_keys=None, known_hosts=None, **common)
    with _explained(name, allows_old):
        key = await asyncssh.get_server_host_key(
            host,
            port,
            kex_algs=common.get("kex_algs", ()),
            server_host_key_algs=algorithms,
            config=None,
            options=options,
        )
    if key is None:
        raise Refusal(Stage.DEVICE, f"{name} showed no host key.")
    return key


def _common_options(allows_old: bool) -> dict[str, Any]:
    return {"connect_timeout": LOGIN_TIMEOUT.total_seconds(), **_NO_USER_SETTINGS} | (
        _OLD_ALGORITHMS if allows_old else {}
    )


@contextmanager
def _explained(name: str, allows_old: bool, host_key_advice: str = "") -> Iterator[None]:
    try:
        yield
    except asyncssh.HostKeyNotVerifiable as error:
        raise Refusal(
            Stage.DEVICE, f"{name} does not have the pinned host key, so no login was tried. {host_key_advice}"
        ) from error
    except asyncssh.KeyExchangeFailed as error:
        advice = "" if allows_old else " If it has only old algorithms, give its ssh settings old_algorithms."
        # Only the pinned key's own type is asked for, so a device with no key of that type ends up here.
        if host_key_advice and "host key" in error.reason:
            advice = f" It has no host key of the pinned type. {host_key_advice}"
        why = re.sub(r"sent \S+ and received", "it offers", error.reason)
        raise Refusal(
            Stage.DEVICE, f"The key exchange with {name} failed, so no login was tried: {why}.{advice}"
        ) from error
    except (OSError, asyncssh.Error) as error:
        raise Refusal(Stage.DEVICE, f"Cannot log in to {name}: {str(error) or 'no answer'}.") from error
