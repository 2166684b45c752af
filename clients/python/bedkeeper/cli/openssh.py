"""Configures and runs the system's OpenSSH client."""

import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Optional

from bedkeeper.api.agent.v1.login_service_pb2 import Login
from bedkeeper.contract.logins_file import write_privately
from bedkeeper.errors import InvalidArgument
from bedkeeper.holding.signals import TERMINATING

_KEY_ALIAS = "bedkeeper-agent"
_FIXED = {
    "HostKeyAlias": _KEY_ALIAS,
    "StrictHostKeyChecking": "yes",
    "UpdateHostKeys": "no",
    "CheckHostIP": "no",
    "IdentitiesOnly": "yes",
    "PreferredAuthentications": "publickey",
    "ForwardAgent": "no",
    "Ciphers": "aes128-gcm@openssh.com",
    "ServerAliveInterval": "30",
}
_HOST = "device"


def host_block(name: str, login: Login, stem: Path) -> str:
    """The configuration of one host. It writes the two files that this names, whose paths begin with `stem`."""
    key, known_hosts = stem.with_name(f"{stem.name}.key"), stem.with_name(f"{stem.name}.known_hosts")
    own = {"HostName": login.host, "User": login.username, "IdentityFile": key, "UserKnownHostsFile": known_hosts}
    settings = {setting: _quoted(str(value)) for setting, value in own.items()} | {"Port": str(login.port)} | _FIXED
    write_privately(key, login.private_key)
    write_privately(known_hosts, f"{_KEY_ALIAS} {login.host_key}\n")
    return f"Host {name}\n" + "".join(f"    {setting} {value}\n" for setting, value in settings.items())


def run_ssh(
    login: Login, options: Sequence[str], command: Sequence[str] = (), *, on_ready: Optional[Callable[[], None]] = None
) -> int:
    """Gives its exit code. `on_ready` takes the place of its output, and is called once its ports are listening."""
    with tempfile.TemporaryDirectory(prefix="bedkeeper-") as folder:
        (config := Path(folder, "config")).write_text(host_block(_HOST, login, Path(folder, _HOST)), "utf-8")
        signalling = ["-oPermitLocalCommand=yes", "-oLocalCommand=echo"] if on_ready else []
        arguments = ["ssh", "-F", str(config), *signalling, *options, "--", _HOST, *command]
        # OpenSSH runs that `echo` in $SHELL, which for a service's account may refuse.
        env = os.environ | {"SHELL": "/bin/sh"}
        try:
            process = subprocess.Popen(arguments, stdout=subprocess.PIPE if on_ready else None, env=env)
        except FileNotFoundError as error:
            raise InvalidArgument("This needs OpenSSH's `ssh` on the PATH. Install openssh-client.") from error
        with process:
            for number in (signal.SIGINT, *TERMINATING):
                if signal.getsignal(number) != signal.SIG_IGN:
                    signal.signal(number, lambda received, _: _pass_on(received, process))
            try:
                if on_ready and process.stdout and process.stdout.readline():
                    on_ready()
                code = process.wait()
            finally:
                process.kill()
    return code if code >= 0 else 128 - code


def _pass_on(number: int, process: "subprocess.Popen[bytes]") -> None:
    if sys.platform != "win32":  # There the console has told it already.
        process.send_signal(number)


def _quoted(value: str) -> str:
    # OpenSSH has no way to write these.
    if not value.isprintable() or "${" in value:
        raise InvalidArgument(f"{value!r} cannot be written in an OpenSSH configuration.")
    return '"' + value.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%") + '"'
