"""What Bedkeeper adds to the shortest job. It borrows the tests' lab and devices."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from functools import partial

from benchmarks.load import Timing, alternating, check_target
from tests.support.agent import running_agent
from tests.support.lab import run, running_lab
from tests.support.logins import entry_of, serve
from tests.support.openssh import running_sshd
from tests.support.packages import wheel
from tests.support.postgres import reachable_folder

_PROBES = {"build": {"command": "echo version 1", "pattern": r"version (\S+)"}}


async def small_job(stack: AsyncExitStack, timing: Timing) -> None:
    """One test: with pytest, and with `bedkeeper job submit` on an agent's bed, which probes one OpenSSH device"""
    lab, folder = stack.enter_context(running_lab()), stack.enter_context(reachable_folder())
    lab.agent, device = stack.enter_context(running_agent(lab)), stack.enter_context(running_sshd())
    beds = [{"name": "bench", "devices": [entry_of(device, probes=_PROBES)]}]
    await asyncio.to_thread(serve, lab, beds, {"lab-key": device.key.read_text()})
    await asyncio.to_thread(lab.admin.ok, "bed", "connect", "bench")

    name, content = wheel("leaf")
    (folder / name).write_bytes(content)
    (lab.agent.state / "agent.toml").write_text(f'packages.wheels = ["{folder}"]')
    for tests, body in (("plain", "pass"), ("packages", "import leaf")):
        (folder / tests).mkdir()
        (folder / tests / "test_it.py").write_text(f"def test_it():\n    {body}\n")
    (folder / "packages/requirements.txt").write_text("leaf\n")

    async def seconds_of(*command: object) -> float:
        began = time.perf_counter()
        done = await asyncio.to_thread(run, *command, env=lab.admin.env, cwd=folder / "plain")
        if done.returncode:
            raise RuntimeError(done.stdout + done.stderr)
        return time.perf_counter() - began

    client = stack.enter_context(lab.admin.client())

    async def through_python() -> float:
        began = time.perf_counter()
        job = await asyncio.to_thread(lambda: client.jobs.wait(client.jobs.submit(folder / "plain", "bench")))
        if not job.succeeded:
            raise RuntimeError(job.reason)
        return time.perf_counter() - began

    # A job cannot write the host's bytecode, and -v makes pytest's plugins import more.
    await seconds_of("pytest", "-v")
    contenders: dict[str, Callable[[], Awaitable[float]]] = {
        "pytest": partial(seconds_of, "pytest"),
        "job": partial(seconds_of, "bedkeeper", "job", "submit", folder / "plain", "bench"),
        "job with cached packages": partial(seconds_of, "bedkeeper", "job", "submit", folder / "packages", "bench"),
        "job from a running Python client": through_python,
    }
    times = await alternating(contenders, timing, "s")
    check_target("times pytest", times["job"] / times["pytest"], most=3)
    check_target("times pytest, with cached packages", times["job with cached packages"] / times["pytest"], most=3)
    check_target("times pytest, less the command's start", times["job from a running Python client"] / times["pytest"])
