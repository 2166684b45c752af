"""A bed whose devices run real OpenSSH, HAProxy and FRR, with a console behind real ser2net. It needs root.

Each device is a set of Linux namespaces, with overlay mounts as its disk. Their one network joins them to each other
and to nothing else, so its documentation addresses reach no further. A device's sshd answers on a loopback port of the
machine, which stands for the management network.
"""

import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from bedkeeper_common.ports import LOOPBACK, Ports
from tests.support.lab import ended
from tests.support.openssh import new_key
from tests.support.postgres import reachable_folder
from tests.support.real_device import REBOOT
from tests.support.tools import ROOT, lacking, output_of, tool
from tests.support.waiting import wait_until

SOFTWARE = ROOT / ".tools/real-bed"
# Debian packages of two versions. A load balancer starts with the old one.
OLD_HAPROXY, NEW_HAPROXY = (SOFTWARE / f"images/haproxy-{age}.deb" for age in ("old", "new"))
# By name: its type in a manifest, and the last part of its address.
DEVICES = {"lb0": ("load-balancer", 10), "client0": ("client", 20), "server0": ("server", 30), "rtr0": ("router", 1)}
_BOOT = [sys.executable, "-I", Path(__file__).with_name("real_device.py")]
_PRIVATE = ["unshare", "--mount", "--pid", "--uts", "--fork", "--kill-child", "--mount-proc"]


class RealDevice:
    """The user `admin` logs in by the bed's key or, except on a server, by `password`. A router's shell is vtysh.

    A load balancer passes port 80 of its address on to the server, and has `lb-reload`. A server answers "hello from
    server0" there. Each device has `reboot`, which takes `reboot_takes` seconds.
    """

    def __init__(self, bed, name, ports):
        self.bed, self.name, (self.type, host) = bed, name, DEVICES[name]
        self.address, self.port, self.password = f"{bed.network}.{host}/26", ports.any(), f"Lab-pw-{name}"
        self.host_key = new_key(bed.folder / f"{name}.key")
        self.reboot_takes = 0
        # Set for the device that has a console.
        self.console_port = self._console = None
        self._process, self._lock = None, threading.RLock()

    def entry(self, secret="lab-key", **more):
        """For a manifest."""
        ssh = {"host": LOOPBACK, "port": self.port, "user": "admin", "secret": secret}
        platform = "frr" if self.type == "router" else "linux"
        return {"name": self.name, "type": self.type, "ipv4": [self.address], "platform": platform, "ssh": ssh, **more}

    @property
    def log(self):
        """All that the device's sshd and daemons have said."""
        return (self.bed.folder / f"{self.name}.log").read_text()

    @property
    def is_on(self):
        return self._process is not None and self._process.poll() is None

    def run(self, command):
        """As root on the device, behind Bedkeeper's back."""
        return output_of("nsenter", "-t", self._init().pid, "-m", "-n", "-p", "-u", "sh", "-c", command)

    def power_on(self, *, wait=True):
        with self._lock:
            if not self.is_on:
                self._boots = self.log.count("Booted") if self._process else 0
                self._start()
        if wait:
            wait_until(lambda: not self.is_on or self.log.count("Booted") > self._boots, f"{self.name} to boot")
            assert self.is_on, self.log

    def power_off(self):
        with self._lock:
            if self.is_on:
                with suppress(psutil.NoSuchProcess, ValueError):
                    self._init().kill()
                self._process.wait(60)

    def hang(self):
        """TCP still connects, and no banner comes. Only a power cycle ends it."""
        init = self._init()
        for process in (init, *init.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                process.send_signal(signal.SIGSTOP)

    def _init(self):
        [init] = psutil.Process(self._process.pid).children()
        return init

    def _start(self):
        with (
            socket.create_server((LOOPBACK, self.port)) as ssh,
            (self.bed.folder / f"{self.name}.log").open("a") as log,
        ):
            spec = {"name": self.name, "type": self.type, "address": self.address, "password": self.password}
            spec |= {"ssh": ssh.fileno(), "console": self._console, "key": self.bed.public_key}
            self._process = self.bed.spawn(spec, "--net", stdout=log, stderr=log, pass_fds=[ssh.fileno()])
        init = wait_until(self._init, f"{self.name}'s namespaces", ignoring=ValueError)
        cable = f"to-{init.pid}"
        self.bed.on_switch(
            f"ip link add {cable} type veth peer name eth0 netns {init.pid} && ip link set {cable} master lan up"
        )
        self._process.stdin.write(b"The cable is in.\n")
        threading.Thread(target=self._restart_after_reboot, args=[self._process], daemon=True).start()

    def _restart_after_reboot(self, process):
        with process.stdin:
            is_rebooting = process.wait() == REBOOT
        if is_rebooting:
            time.sleep(self.reboot_takes)
            with self._lock:
                if self._process is process and not self.bed.is_closed:
                    self.power_on(wait=False)


class RealBed:
    def __init__(self, folder, network, switch):
        self.folder, self.network, self._switch = folder, network, switch
        self.key = folder / "lab-key"
        self.public_key = new_key(self.key)
        self.devices, self.is_closed = {}, False

    def __getitem__(self, name):
        return self.devices[name]

    def entry(self, name, **more):
        """For a manifest."""
        return {"name": name, "devices": [each.entry() for each in self.devices.values()], **more}

    def on_switch(self, command):
        return output_of("nsenter", "-t", self._switch.pid, "-m", "-n", "sh", "-c", command)

    def spawn(self, spec, *namespaces, **options):
        """It ends when its standard input closes, as it does however the tests end."""
        spec |= {"software": str(SOFTWARE / "root"), "folder": str(self.folder), "network": self.network}
        command = ["nsenter", "-t", str(self._switch.pid), "-m", *_PRIVATE, *namespaces, *_BOOT, json.dumps(spec)]
        return subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0, **options)


@contextmanager
def running_real_bed(*names, network="198.51.100", console=None):
    """With the devices of these names, or all. `console` names the one whose serial port ser2net serves over TCP."""
    _require_namespaces()
    with reachable_folder() as folder, Ports() as ports, ExitStack() as stack:
        # The disks are in memory, and in the switch's own mounts, so that they outlast a power cut and not the tests.
        (disks := folder / "disks").mkdir()
        start = f"mount -t tmpfs disks {shlex.quote(str(disks))} && ip link add lan up type bridge && echo up && cat"
        piped = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        switch = stack.enter_context(ended(subprocess.Popen(["unshare", "-m", "-n", "sh", "-c", start], **piped)))
        assert switch.stdout.readline() == b"up\n"
        bed = RealBed(folder, network, switch)
        bed.devices = {name: RealDevice(bed, name, ports) for name in names or DEVICES}
        if console:
            _start_console_server(stack, bed[console], ports.any())
        for device in bed.devices.values():
            stack.callback(device.power_off)
            device.power_on(wait=False)
        stack.callback(setattr, bed, "is_closed", True)
        for device in bed.devices.values():
            device.power_on()
        yield bed


def _start_console_server(stack, device, port):
    """A box of its own, which stays up while the device is off."""
    device.console_port, device._console = port, str(device.bed.folder / "serial-port")
    spec = {"name": "console-server", "type": "console-server", "port": port, "console": device._console}
    with (log := device.bed.folder / "console-server.log").open("w") as output:
        stack.enter_context(ended(server := device.bed.spawn(spec, stdout=output, stderr=output)))
    server.stdin.write(b"There is no cable.\n")
    wait_until(lambda: server.poll() is not None or "Booted" in log.read_text(), "ser2net")
    assert server.poll() is None, log.read_text()


def _require_namespaces():
    for program in ("ip", "unshare", "nsenter", "openssl"):
        tool(program)
    if not OLD_HAPROXY.exists():
        lacking("The real devices' software")
    if os.geteuid() or subprocess.run([*_PRIVATE, "--net", "true"], capture_output=True).returncode:
        lacking("Real devices need root, and Linux namespaces. That")
