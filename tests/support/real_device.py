"""The first process of a real device. See real_bed.py."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

REBOOT = 99
_SSHD = """
HostKey /etc/ssh/host-key
UsePAM no
PermitRootLogin yes
AllowUsers admin
PasswordAuthentication {passwords}
KbdInteractiveAuthentication no
LogLevel VERBOSE
Subsystem sftp internal-sftp
"""
_HAPROXY = """
global
  maxconn 200
defaults
  mode http
  timeout connect 2s
  timeout client 10s
  timeout server 10s
frontend main
  bind {network}.10:80
  default_backend web
backend web
  server server0 {network}.30:80
"""
_PROGRAMS = {
    "reboot": "kill -USR1 1",
    "lb-reload": "haproxy -D -f /etc/haproxy/haproxy.cfg -p /run/haproxy.pid -sf $(cat /run/haproxy.pid 2>/dev/null)",
}
_DAEMONS = {
    "load-balancer": "lb-reload",
    "server": """
        socat TCP-LISTEN:80,fork,reuseaddr SYSTEM:'sed -n "/^.$/q"; cat /var/answer' &
        until ss -Htln | grep -q :80; do sleep 0.02; done
    """,
    "router": """
        install -d -o frr -g frr /run/frr
        /usr/lib/frr/zebra -d -A 127.0.0.1 && /usr/lib/frr/staticd -d -A 127.0.0.1
    """,
}


def shell(command):
    subprocess.run(["sh", "-ec", command], stdin=subprocess.DEVNULL, check=True)


def mount_disk(spec):
    disk = Path(spec["folder"], "disks", spec["name"])
    for top in ("usr", "etc", "var"):
        for part in (top, f".{top}"):
            (disk / part).mkdir(parents=True, exist_ok=True)
        layers = f"lowerdir={spec['software']}/{top}:/{top},upperdir={disk}/{top},workdir={disk}/.{top}"
        subprocess.run(["mount", "-t", "overlay", "disk", "-o", layers, f"/{top}"], check=True)
    (disk / "home").mkdir(exist_ok=True)
    subprocess.run(["mount", "--bind", disk / "home", "/home"], check=True)
    shell("mount -t tmpfs run /run; mkdir -p /run/sshd /run/haproxy /run/lock")


def install(spec):
    """Unpacking ran no package's scripts, so this makes the users and the settings."""
    shell(f"""
        for user in sshd haproxy frr; do id $user >/dev/null 2>&1 || useradd -r $user; done
        groupadd -rf frrvty; usermod -aG frrvty frr; chown -R frr:frr /etc/frr; touch /etc/frr/vtysh.conf
        userdel -f admin 2>/dev/null || true
        useradd -o -u 0 -g 0 -d /home/admin -s {"/usr/bin/vtysh" if spec["type"] == "router" else "/bin/bash"} \\
            -p "$(openssl passwd -6 {spec["password"]})" admin 2>/dev/null
        mkdir -p /home/admin/.ssh; echo '{spec["key"]}' > /home/admin/.ssh/authorized_keys
        install -m 600 '{spec["folder"]}/{spec["name"]}.key' /etc/ssh/host-key
    """)
    Path("/etc/ssh/sshd_config").write_text(_SSHD.format(passwords="no" if spec["type"] == "server" else "yes"))
    Path("/etc/haproxy/haproxy.cfg").write_text(_HAPROXY.format(**spec))
    Path("/var/answer").write_text(f"HTTP/1.0 200 OK\r\n\r\nhello from {spec['name']}\n")
    for name, text in _PROGRAMS.items():
        (path := Path("/usr/sbin", name)).unlink(missing_ok=True)
        path.write_text(f"#!/bin/sh\n{text}\n")
        path.chmod(0o755)
    Path("/etc/installed").touch()


def serve_ssh(listener):
    """As inetd does, since the socket is the machine's and the device has a network of its own."""
    sshd = ["/usr/sbin/sshd", "-i", "-e"]
    while True:
        with listener.accept()[0] as connection:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            os.posix_spawn(
                sshd[0],
                sshd,
                os.environ,
                file_actions=[(os.POSIX_SPAWN_DUP2, connection.fileno(), fd) for fd in (0, 1)],
                setsigdef=[signal.SIGPIPE],
            )


def serve_console(port, name):
    while True:
        login = ["setsid", "--ctty", "--wait", "bash", "--norc", "-i"]
        subprocess.run(
            login, stdin=port, stdout=port, stderr=port, env=os.environ | {"PS1": f"{name}# ", "TERM": "dumb"}
        )
        time.sleep(0.1)


def boot_device(spec):
    if not Path("/etc/installed").exists():
        install(spec)
    if spec["console"]:
        port = os.open(spec["console"], os.O_RDWR | os.O_NOCTTY)
        subprocess.run(["stty", "sane"], stdin=port, check=True)
        os.write(port, f"Booting {spec['name']} ...\n".encode())
        threading.Thread(target=serve_console, args=[port, spec["name"]], daemon=True).start()
    socket.sethostname(spec["name"])
    shell(f"mount -t tmpfs tmp /tmp; ip address add {spec['address']} dev eth0; ip link set lo up; ip link set eth0 up")
    shell(_DAEMONS.get(spec["type"], "true"))
    threading.Thread(target=serve_ssh, args=[socket.socket(fileno=spec["ssh"])], daemon=True).start()


def boot_console_server(spec):
    Path("/run/ser2net.yaml").write_text(
        f"connection: &port\n  accepter: tcp,127.0.0.1,{spec['port']}\n"
        "  connector: serialdev,/run/line,115200n81,local\n"
    )
    shell(f"""
        socat PTY,link=/run/line,raw,echo=0 PTY,link='{spec["console"]}' &
        until [ -e '{spec["console"]}' ]; do sleep 0.02; done
        ser2net -n -u -c /run/ser2net.yaml &
        until ss -Htln | grep -q ':{spec["port"]} '; do sleep 0.02; done
    """)


def main(spec):
    signal.signal(signal.SIGUSR1, lambda *_: os._exit(REBOOT))
    os.environ["PATH"] = "/usr/sbin:/usr/bin"
    os.chdir("/")
    sys.stdin.readline()
    mount_disk(spec)
    (boot_console_server if spec["type"] == "console-server" else boot_device)(spec)
    print("Booted", flush=True)
    threading.Thread(target=reap_orphans, daemon=True).start()
    sys.stdin.read()
    os._exit(0)


def reap_orphans():
    """Or `pidof` would go on finding a daemon that has been killed."""
    while True:
        try:
            os.wait()
        except ChildProcessError:
            time.sleep(0.2)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
