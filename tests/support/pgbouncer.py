"""Real PgBouncer, in front of a test's database."""

import os
import socket
import subprocess
from contextlib import contextmanager
from urllib.parse import urlsplit

from bedkeeper_common.ports import Ports
from tests.support.lab import ended
from tests.support.postgres import reachable_folder
from tests.support.tools import UNPACKED, tool
from tests.support.waiting import wait_until


@contextmanager
def pooled(database_url, **settings):
    """The URL that leads through it."""
    url, program = urlsplit(database_url), tool("pgbouncer")
    with reachable_folder() as folder, Ports() as ports:
        settings = {"listen_addr": "127.0.0.1", "listen_port": ports.any(), "unix_socket_dir": ""} | settings
        settings |= {"auth_type": "any"} | ({"user": "nobody"} if os.geteuid() == 0 else {})
        server = f"host={url.hostname} port={url.port} dbname={url.path[1:]} user={url.username}"
        lines = ["[databases]", f"lab = {server} password={url.password}", "[pgbouncer]"]
        (folder / "pgbouncer.ini").write_text("\n".join(lines + [f"{k} = {v}" for k, v in settings.items()]) + "\n")
        env = {"LD_LIBRARY_PATH": os.pathsep.join(map(str, UNPACKED.glob("lib/*-linux-gnu")))}
        with ended(subprocess.Popen([program, "--quiet", folder / "pgbouncer.ini"], env=env)):
            address = ("127.0.0.1", settings["listen_port"])
            wait_until(lambda: socket.create_connection(address).close() is None, "PgBouncer", ignoring=OSError)
            yield f"postgresql://{url.username}@127.0.0.1:{address[1]}/lab?sslmode=disable"
