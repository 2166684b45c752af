"""Logins through an agent, with OpenSSH's client and server at the ends. They borrow the tests' lab and devices."""

import asyncio
import os
import tempfile
import time
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from typing import Any

from bedkeeper.cli.openssh import host_block
from bedkeeper_common.ports import LOOPBACK, Ports
from benchmarks.load import Timing, alternating, check_target, latency_ms
from tests.support.agent import running_agent
from tests.support.lab import running_lab
from tests.support.logins import connect, entry_of, serve
from tests.support.openssh import running_sshd
from tests.support.tools import output_of, tool

_MEGABYTES = 300
_BEDS, _SESSIONS = 50, 100
# OpenSSH listens on at most 16.
_PORTS_PER_SERVER = 13


def _lab_with_agent(stack: AsyncExitStack) -> Any:
    lab = stack.enter_context(running_lab())
    lab.agent = stack.enter_context(running_agent(lab))
    return lab


def plain_host(name: str, sshd: Any, folder: Path) -> str:
    (known := folder / f"{name}.known_hosts").write_text(f"[{LOOPBACK}]:{sshd.port} {sshd.host_key}\n")
    where = f"HostName {LOOPBACK}\nPort {sshd.port}\nUser admin"
    return f"Host {name}\n{where}\nIdentityFile {sshd.key}\nUserKnownHostsFile {known}\n"


async def relay(stack: AsyncExitStack, timing: Timing) -> None:
    """A 300 MB scp and a login: through the agent with `ssh-config`, and through OpenSSH as a jump host"""
    lab, folder = _lab_with_agent(stack), Path(stack.enter_context(tempfile.TemporaryDirectory()))
    device = stack.enter_context(running_sshd("Subsystem sftp internal-sftp"))
    jump_host = stack.enter_context(running_sshd())
    beds = [{"name": "bench", "devices": [entry_of(device)]}]
    await asyncio.to_thread(serve, lab, beds, {"lab-key": device.key.read_text()})
    client = stack.enter_context(lab.user("bench").client())
    client.book("bench")
    hosts = (
        host_block("agent", client.logins.ssh("bench/lb0"), folder / "agent"),
        plain_host("jump-host", device, folder) + "ProxyJump between\n",
        plain_host("between", jump_host, folder),
    )
    (config := folder / "config").write_text("".join(hosts))
    (image := folder / "image").write_bytes(os.urandom(_MEGABYTES * 10**6))

    async def run(program: str, *arguments: object) -> float:
        began = time.perf_counter()
        await asyncio.to_thread(output_of, tool(program), "-F", config, *arguments, input="")
        return time.perf_counter() - began

    async def copy(host: str) -> float:
        (device.home / "image").unlink(missing_ok=True)
        return _MEGABYTES / await run("scp", image, f"{host}:image")

    async def log_in(host: str) -> float:
        return await latency_ms(lambda _: run("ssh", host, "true"), timing.seconds)

    ways = ("agent", "jump-host")
    rates = await alternating({way: partial(copy, way) for way in ways}, timing, "MB/s")
    check_target("times the jump host's speed", rates["agent"] / rates["jump-host"], least=1)
    times = await alternating({way: partial(log_in, way) for way in ways}, timing, "ms")
    check_target("times the jump host's login", times["agent"] / times["jump-host"], most=1)


async def idle_sessions(stack: AsyncExitStack, _: Timing) -> None:
    """The memory of an agent with 50 beds and 100 idle sessions"""
    lab, ports = _lab_with_agent(stack), stack.enter_context(Ports())
    beds: list[dict[str, Any]] = []
    secrets: dict[str, str] = {}
    while len(beds) < _BEDS:
        own = [ports.any() for _ in range(min(_PORTS_PER_SERVER, _BEDS - len(beds)))]
        sshd = stack.enter_context(running_sshd("\n".join(f"ListenAddress {LOOPBACK}:{port}" for port in own)))
        secrets[secret := f"key-{len(secrets)}"] = sshd.key.read_text()
        for port in own:
            (entry := entry_of(sshd))["ssh"] |= {"port": port, "secret": secret}
            beds.append({"name": f"bench-{len(beds)}", "devices": [entry]})
    await asyncio.to_thread(serve, lab, beds, secrets)
    client = stack.enter_context(lab.admin.client())
    logins = [client.book(bed["name"]).login("lb0") for bed in beds]
    for number in range(_SESSIONS):
        connection = await stack.enter_async_context(connect(logins[number % _BEDS]))
        process = await connection.create_process("echo started; cat")
        if await process.stdout.readline() != "started\n":
            raise RuntimeError(await process.stderr.read())
    agent = lab.agent.process
    size = sum(each.memory_info().rss for each in (agent, *agent.children(recursive=True)))
    check_target("MB resident", size / 10**6, most=300)
