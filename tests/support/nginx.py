"""Real nginx with TLS in front of a lab, configured as the manual says."""

import re
import subprocess
from contextlib import contextmanager

import grpc

from bedkeeper.transport.channels import Transport
from bedkeeper_common.ports import Ports
from tests.support.certificates import self_signed
from tests.support.lab import Shell, ended
from tests.support.tools import ROOT, tool


@contextmanager
def behind_nginx(shell, folder, extra="", body_limit="64m"):
    """That user's shell, with nginx's address. `extra` has directives for the `http` block."""
    changes = {
        "127.0.0.1:7400": shell.env["BEDKEEPER_ADDRESS"],
        "client_max_body_size 64m": f"client_max_body_size {body_limit}",
    }
    with _running_nginx(443, changes, folder, extra) as (address, certificate):
        yield Shell(shell.env | {"BEDKEEPER_ADDRESS": address, "BEDKEEPER_CA": str(certificate)})


@contextmanager
def board_behind_nginx(board_address, folder):
    """The URL for browsers."""
    with _running_nginx(8443, {"127.0.0.1:7406": board_address}, folder) as (address, _):
        yield f"https://{address}"


@contextmanager
def _running_nginx(port, changes, folder, extra=""):
    """With the manual's block that listens on `port`. Gives its address and its certificate."""
    blocks = re.findall(r"```nginx\n(.*?)```", (ROOT / "docs/run/hub.md").read_text(), re.DOTALL)
    [site] = [block for block in blocks if f"listen {port} " in block]
    certificate, key = self_signed(folder / "nginx")
    with Ports() as ports:
        address = f"127.0.0.1:{ports.any()}"
        common = {f"listen {port}": f"listen {address}", "/etc/ssl/lab.crt": certificate, "/etc/ssl/lab.key": key}
        for usual, own in (common | changes).items():
            assert usual in site
            site = site.replace(usual, str(own))
        kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        paths = "".join(f"{kind}_temp_path {folder}/{kind};" for kind in kinds)
        (folder / "nginx.conf").write_text(
            f"daemon off; master_process off; pid {folder}/pid; error_log stderr; events {{}}\n"
            f"http {{ access_log off; {paths} {extra}\n{site} }}"
        )
        with ended(subprocess.Popen([tool("nginx"), "-e", "stderr", "-p", folder, "-c", "nginx.conf"])):
            with Transport(certificate).channel(address) as channel:
                grpc.channel_ready_future(channel).result(60)
            yield address, certificate
