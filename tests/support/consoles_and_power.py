"""Real ser2net, pdudaemon and sushy-tools' Redfish emulator, each on a loopback port."""

import hashlib
import json
import os
import ssl
import subprocess
import sys
from contextlib import contextmanager

import bcrypt
import psutil

from bedkeeper_common.ports import LOOPBACK
from tests.support.lab import CLEAN_ENV, ended
from tests.support.tools import ROOT, lacking, output_of, tool
from tests.support.waiting import wait_until

_DEBIAN, _SUSHY = ROOT / ".tools/consoles-and-power/usr", ROOT / ".tools/sushy-tools"


@contextmanager
def _serving(command, port, log, **env):
    libraries = os.pathsep.join(map(str, _DEBIAN.glob("lib/*-linux-gnu")))
    env = CLEAN_ENV | {"LD_LIBRARY_PATH": libraries, "PYTHONUNBUFFERED": "1"} | env
    with (
        log.open("a") as output,
        ended(subprocess.Popen([*map(str, command)], env=env, stdout=output, stderr=output)) as server,
    ):

        def is_listening():
            assert server.poll() is None, log.read_text()
            return any(each.laddr.port == port for each in psutil.Process(server.pid).net_connections())

        wait_until(is_listening, f"{command[0]} to listen")
        yield server


def _installed(path):
    return path if path.exists() else lacking(path.name)


def running_ser2net(folder, serial_port, scheme, port):
    accepter = {"socket": "tcp", "telnet": "telnet,tcp", "rfc2217": "telnet(rfc2217),tcp"}[scheme]
    (config := folder / "ser2net.yaml").write_text(
        f"connection: &port\n  accepter: {accepter},{LOOPBACK},{port}\n"
        f"  connector: serialdev,{serial_port},9600n81,local\n"
    )
    plugins = os.pathsep.join(map(str, _DEBIAN.glob("libexec/*/gensio/*")))
    command = [_installed(_DEBIAN / "sbin/ser2net"), "-d", "-u", "-c", config]
    return _serving(command, port, folder / "ser2net.log", GENSIO_LIBRARY_PATH=plugins)


def running_pdudaemon(folder, port, command):
    """Its one PDU, pdu-1, runs `command on|off OUTLET`."""
    pdu = {"driver": "localcmdline", "cmd_on": f"{command} on %s", "cmd_off": f"{command} off %s"}
    settings = {"daemon": {"hostname": LOOPBACK, "port": port, "listener": "http"}, "pdus": {"pdu-1": pdu}}
    (config := folder / "pdudaemon.conf").write_text(json.dumps(settings))
    start = ["/usr/bin/python3", _installed(_DEBIAN / "sbin/pdudaemon"), "--conf", config]
    return _serving(start, port, folder / "pdudaemon.log", PYTHONPATH=str(_DEBIAN / "lib/python3/dist-packages"))


@contextmanager
def running_redfish(folder, port, password, notify):
    """One system, which is on, for the user "root". Gives the SHA-256 of its certificate. Its log is redfish.log.

    It takes up to 11 s to switch, and PUTs the system to the URL `notify` at each change.
    """
    key, certificate, users = folder / "bmc.key", folder / "bmc.pem", folder / "bmc.users"
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=bmc".split()  # noqa: SIM905
    output_of(tool("openssl"), *request, "-keyout", key, "-out", certificate)
    users.write_text(f"root:{bcrypt.hashpw(password.encode(), bcrypt.gensalt(4)).decode()}\n")
    system = {"uuid": "27946b59-9e44-4fa7-8e91-f3527a1ef094", "name": "lb0", "power_state": "On", "nics": []}
    settings = {
        "SUSHY_EMULATOR_FAKE_SYSTEMS": [system | {"external_notifier": True}],
        "SUSHY_EMULATOR_STATE_DIR": str(folder / "bmc"),
        "SUSHY_EMULATOR_AUTH_FILE": str(users),
        "EXTERNAL_NOTIFICATION_URL": notify,
    }
    (config := folder / "bmc.conf").write_text("".join(f"{name} = {value!r}\n" for name, value in settings.items()))
    start = [
        sys.executable,
        "-m",
        "sushy_tools.emulator.main",
        "--fake",
        "--config",
        config,
        "-i",
        LOOPBACK,
        "-p",
        port,
    ]
    tls = ["--ssl-certificate", certificate, "--ssl-key", key]
    with _serving([*start, *tls], port, folder / "redfish.log", PYTHONPATH=str(_installed(_SUSHY))):
        yield hashlib.sha256(ssl.PEM_cert_to_DER_cert(certificate.read_text())).hexdigest()
