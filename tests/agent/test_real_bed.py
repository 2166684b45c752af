"""The bed of real software behaves as the tests on it assume."""

import socket
import subprocess

import pytest

from tests.support.real_bed import running_real_bed
from tests.support.tools import output_of, tool
from tests.support.waiting import wait_until


def ssh(device, command, run=output_of):
    options = ("BatchMode=yes", "StrictHostKeyChecking=no", "UserKnownHostsFile=/dev/null", "ConnectTimeout=5")
    where = ("-F", "/dev/null", "-i", device.bed.key, "-p", device.port, "admin@127.0.0.1")
    return run(tool("ssh"), *(f"-o{each}" for each in options), *where, command)


def read_until(connection, text):
    heard = b""
    while text not in heard:
        heard += (more := connection.recv(4096))
        assert more, heard


@pytest.mark.whole_lab
def test_its_devices_serve_reboot_and_lose_power_and_reach_only_each_other():
    with running_real_bed(console="lb0") as bed:
        lb = bed["lb0"]
        request = "printf 'GET / HTTP/1.0\\r\\n\\r\\n' | socat -t 30 - TCP:198.51.100.10:80,shut-none"
        assert "hello from server0" in ssh(bed["client0"], request)
        assert "FRRouting" in ssh(bed["rtr0"], "show version")
        assert lb.run("ip route").split()[:3] == ["198.51.100.0/26", "dev", "eth0"]
        assert lb.run("ip route | wc -l").strip() == "1"

        with socket.create_connection(("127.0.0.1", lb.console_port), timeout=60) as console:
            console.sendall(b"echo $((6 * 7)) > /etc/kept; cat /etc/kept; reboot\n")
            read_until(console, b"Booting lb0")
        wait_until(lambda: lb.log.count("Booted") == 2, "the reboot")
        assert ssh(lb, "cat /etc/kept; pidof haproxy | wc -w").split() == ["42", "1"]
        lb.hang()
        lb.power_off()
        assert ssh(lb, "true", lambda *command: subprocess.run([*map(str, command)], capture_output=True)).returncode
        lb.power_on()
        assert ssh(lb, "hostname") == "lb0\n"
