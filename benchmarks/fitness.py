"""What checks cost: a hand-over that waits for one, and bookings while idle beds are checked."""

import asyncio
import json
import socket
import statistics
import subprocess
import tempfile
import time
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from typing import Any

from bedkeeper.api.inventory.v1.bed_pb2 import HEALTH_STATE_HEALTHY
from bedkeeper.client import Client
from bedkeeper_common.ports import LOOPBACK, Ports
from bedkeeper_simulation import devices
from benchmarks.lab import Lab, manifest
from benchmarks.load import CLIENTS, Timing, alternating, check_target, latency_ms, show, throughput
from benchmarks.logins import plain_host
from tests.support.agent import Agent
from tests.support.lab import BIN, ended
from tests.support.logins import entry_of, give_access
from tests.support.openssh import running_sshd
from tests.support.postgres import reachable_folder
from tests.support.tools import output_of, tool
from tests.support.waiting import wait_until

_AGENT = "rack-1"
_BOOKED_BEDS = 100
# Each takes a file descriptor.
_DEVICES_PER_PROCESS = 500


def _serve(stack: AsyncExitStack, lab: Lab, beds: list[dict[str, Any]], secrets: dict[str, str]) -> Any:
    """Adds the beds to the usual ones, and gives their agent once it has found the first of them healthy."""
    listed = json.loads(manifest(_BOOKED_BEDS))
    listed["beds"] += [bed | {"agent": _AGENT} for bed in beds]
    lab.admin.documents.put("beds", json.dumps(listed).encode())
    # The product's default, which the tests' agents do not have.
    agent = Agent(lab, _AGENT, stack.enter_context(reachable_folder()) / "agent", {"BEDKEEPER_CHECK_INTERVAL": "1m"})
    agent.start("--join", lab.admin.agents.add(_AGENT).join_code)
    stack.callback(agent.stop)
    give_access(agent, beds, secrets)
    wait_until(lambda: lab.admin.check(beds[0]["name"]).status.health.state == HEALTH_STATE_HEALTHY, "a check")
    return agent


async def checked_hand_over(stack: AsyncExitStack, timing: Timing) -> None:
    """From a release to the next waiter's grant, on an agent's bed with no reset, against one OpenSSH command"""
    lab, folder = await Lab.start(stack, 0), Path(stack.enter_context(tempfile.TemporaryDirectory()))
    device = stack.enter_context(running_sshd())
    beds = [{"name": "bench", "devices": [entry_of(device, health=["true"])]}]
    await asyncio.to_thread(_serve, stack, lab, beds, {"lab-key": device.key.read_text()})
    (config := folder / "config").write_text(plain_host("device", device, folder))
    client: Client = stack.enter_context(lab.hub.admin_client())
    held = await asyncio.to_thread(client.book, "bench")

    async def hand_over_ms() -> float:
        nonlocal held
        is_queued, loop = asyncio.Event(), asyncio.get_running_loop()
        book = partial(client.book, "bench", wait="1m", on_wait=lambda _: loop.call_soon_threadsafe(is_queued.set))
        waiting = asyncio.create_task(asyncio.to_thread(book))
        await is_queued.wait()
        began = time.perf_counter()
        await asyncio.to_thread(client.release, held)
        held = await waiting
        return 1000 * (time.perf_counter() - began)

    async def hand_overs() -> float:
        deadline, times = time.perf_counter() + timing.seconds, [await hand_over_ms()]
        while time.perf_counter() < deadline:
            times.append(await hand_over_ms())
        return statistics.median(times)

    def command(_: int) -> Any:
        return asyncio.to_thread(output_of, tool("ssh"), "-F", config, "device", "true", input="")

    times = await alternating(
        {"hand-over": hand_overs, "ssh": partial(latency_ms, command, timing.seconds)}, timing, "ms"
    )
    check_target("times one SSH command", times["hand-over"] / times["ssh"], most=2)


def _simulated_beds(stack: AsyncExitStack, count: int) -> tuple[list[dict[str, Any]], list[Path]]:
    folder, host_key = Path(stack.enter_context(tempfile.TemporaryDirectory())), devices.new_host_key()
    paths = [folder / str(number // _DEVICES_PER_PROCESS) / f"idle-{number:05}.json" for number in range(count)]
    probes = {"build": {"command": "show version", "pattern": r"Build: (\S+)"}}
    beds: list[dict[str, Any]] = []
    for part in sorted({path.parent for path in paths}):
        part.mkdir()
        with Ports() as ports:
            for path in (each for each in paths if each.parent == part):
                devices.Device(port := ports.any(), "idle-password", host_key, "S1", []).save(path)
                ssh = {"host": LOOPBACK, "port": port, "user": devices.USERNAME, "secret": "password"}
                entry = {"name": "sw0", "type": "switch", "installed": {"build": "S1"}, "ssh": ssh, "probes": probes}
                beds.append({"name": path.stem, "devices": [entry]})
            command = [BIN / "bedkeeperd", "gateway", "simulate", part, "--keep"]
            stack.enter_context(ended(subprocess.Popen(command)))
            wait_until(partial(_connects, port), "the simulated devices", ignoring=OSError)
    return beds, paths


def _connects(port: int) -> bool:
    with socket.create_connection((LOOPBACK, port)):
        return True


async def idle_checks(stack: AsyncExitStack, timing: Timing) -> None:
    """Bookings of other beds while an agent checks 1,000 idle ones, and while that agent is paused"""
    lab = await Lab.start(stack, 0)
    beds, paths = await asyncio.to_thread(_simulated_beds, stack, timing.idle_beds)
    agent = await asyncio.to_thread(_serve, stack, lab, beds, {"password": "idle-password"})
    clients = [await lab.by_build() for _ in range(CLIENTS)]
    checks = 0

    def checks_so_far() -> int:
        return sum(devices.commands_heard(path).count("show version") for path in paths)

    def lines_of_history() -> int:
        return sum(1 for _ in lab.admin.leases.history(key_prefix="bed/idle-"))

    async def while_checking() -> float:
        nonlocal checks
        before = checks_so_far()
        rate = await throughput(clients, timing.seconds)
        checks += checks_so_far() - before
        return rate

    async def while_paused() -> float:
        agent.process.suspend()
        try:
            return await throughput(clients, timing.seconds)
        finally:
            agent.process.resume()

    lines, asked_for = lines_of_history(), checks_so_far()
    await asyncio.to_thread(wait_until, lambda: checks_so_far() > asked_for, "idle checks", timeout=120, interval=1)
    rates = await alternating({"with checks": while_checking, "without": while_paused}, timing, "bookings/s")
    show("checks during the bookings", checks / (timing.seconds * (timing.rounds + 1)), "a second")
    check_target("checks that ran", checks, least=1)
    check_target("times the rate without checks", rates["with checks"] / rates["without"], least=0.9)
    check_target("lines added to the idle beds' history", lines_of_history() - lines, most=0)
    used = [each for each in lab.admin.usage().beds if each.name.startswith("idle-") and each.leases]
    check_target("idle beds with any use in the report", len(used), most=0)
