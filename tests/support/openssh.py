"""A device that is real OpenSSH on a loopback port, and takes keys only."""

import os
import shutil
import subprocess
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import asyncssh

from bedkeeper_common.ports import Ports
from tests.support.lab import ended
from tests.support.postgres import reachable_folder
from tests.support.tools import UNPACKED, lacking, tool
from tests.support.waiting import wait_until

_NOBODY = 65534


@dataclass
class Sshd:
    home: Path
    port: int
    key: Path
    host_key: str

    @property
    def login(self):
        """For a device in a gateway's configuration."""
        where = f'host = "127.0.0.1", port = {self.port}, username = "admin"'
        return f'ssh = {{{where}, private_key = "{self.key}", host_key = "{self.host_key}"}}'


def new_key(path, kind="ssh-ed25519"):
    """Gives its public half."""
    key = asyncssh.generate_private_key(kind)
    path.touch(0o600)
    key.write_private_key(path)
    return key.export_public_key().decode().strip()


@contextmanager
def running_sshd(settings=""):
    """It never runs as root, for whom it would need an account and a folder of the system's."""
    user, group = (os.getuid(), os.getgid()) if os.getuid() else (_NOBODY, _NOBODY)
    with reachable_folder() as folder, Ports() as ports:
        (home := folder / "home").mkdir()
        device = Sshd(home, ports.any(), folder / "lab-key", new_key(folder / "host-key"))
        (folder / "authorized").write_text(new_key(device.key))
        (folder / "passwd").write_text(f"admin:x:{user}:{group}::{home}:/bin/sh\n")
        (folder / "group").write_text(f"admin:x:{group}:\n")
        (folder / "config").write_text(f"""
            {settings}
            {_copy_programs(folder)}
            ListenAddress 127.0.0.1:{device.port}
            HostKey {folder}/host-key
            AuthorizedKeysFile {folder}/authorized
            AuthenticationMethods publickey
            StrictModes no
            PidFile none
        """)
        for path in folder.iterdir():
            os.chown(path, user, group)
        env = {"LD_LIBRARY_PATH": folder, "LD_PRELOAD": folder / "libnss_wrapper.so"}
        env |= {"NSS_WRAPPER_PASSWD": folder / "passwd", "NSS_WRAPPER_GROUP": folder / "group"}
        identity = {} if os.getuid() else {"user": user, "group": group, "extra_groups": []}
        command, log = [folder / "sshd", "-D", "-e", "-f", folder / "config"], folder / "log"
        with log.open("w") as output, ended(subprocess.Popen(command, env=env, stderr=output, **identity)) as process:
            wait_until(lambda: process.poll() is not None or "listening" in log.read_text(), "sshd")
            assert process.poll() is None, log.read_text()
            yield device


def _copy_programs(folder):
    """To where its user can reach them, which root's checkout may not be. Gives the settings that name them."""
    places = (UNPACKED / "lib", Path("/usr/lib"), Path("/usr/lib64"))
    wrappers = [each for place in places for depth in ("", "*/") for each in place.glob(f"{depth}libnss_wrapper.so")]
    for path in (tool("sshd"), wrappers[0] if wrappers else lacking("nss_wrapper"), *UNPACKED.glob("lib/*/*.so.*")):
        shutil.copy(path, folder)
    # Since 9.8 it is several programs.
    parts = {"SshdSessionPath": "sshd-session", "SshdAuthPath": "sshd-auth"}
    found = {setting: path for setting, name in parts.items() if (path := UNPACKED / "lib/openssh" / name).exists()}
    return "\n".join(f"{setting} {shutil.copy(path, folder)}" for setting, path in found.items())
