"""The memory that a large file and large bundles take. It borrows the tests' lab and devices."""

import asyncio
import hashlib
import os
import re
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import Any

from bedkeeper.contract.bundles import MAX_PACKED
from bedkeeper_launcher.plan import HUB_SERVICES
from benchmarks.load import Timing, check_target, show
from tests.support.agent import running_agent
from tests.support.lab import BIN, CLEAN_ENV, running_lab
from tests.support.logins import entry_of, serve
from tests.support.openssh import running_sshd
from tests.support.postgres import reachable_folder

_PROBES = {"build": {"command": "echo version 1", "pattern": r"version (\S+)"}}
_MB = 1_000_000
_PASSES = "def test_it(): pass"
_CAPTURES = """
import hashlib, os, pathlib
def test_it():
    out, digest, noise = pathlib.Path(os.environ["BEDKEEPER_OUT"]), hashlib.sha256(), os.urandom(999_996)
    with (out / "capture").open("wb") as capture:
        for number in range(1000):
            digest.update(block := number.to_bytes(4) + noise)
            capture.write(block)
    (out / "digest").write_text(digest.hexdigest())
"""


async def large_file(stack: AsyncExitStack, _: Timing) -> None:
    """What `job submit --files` of a 1 GB file adds to each process's peak memory, on an agent's bed"""
    folder = stack.enter_context(reachable_folder())
    await _measure(stack, folder, [_suite(folder / "large", _CAPTURES)])
    with (folder / "large-files/capture").open("rb") as capture:
        if hashlib.file_digest(capture, "sha256").hexdigest() != (folder / "large-files/digest").read_text():
            raise RuntimeError("The capture has changed on its way.")


async def large_bundles(stack: AsyncExitStack, _: Timing) -> None:
    """What four 32 MiB bundles at once add to each process's peak memory, on four beds of one agent"""
    folder = stack.enter_context(reachable_folder())
    suites = [_suite(folder / f"large-{number}", _PASSES) for number in range(4)]
    for suite in suites:
        (suite / "image").write_bytes(os.urandom(MAX_PACKED - 2**16))
    await _measure(stack, folder, suites)


def _suite(folder: Path, test: str) -> Path:
    folder.mkdir()
    (folder / "test_it.py").write_text(test)
    return folder


async def _measure(stack: AsyncExitStack, folder: Path, suites: Sequence[Path]) -> None:
    lab = stack.enter_context(running_lab())
    lab.agent = stack.enter_context(running_agent(lab))
    names = [f"bench-{number}" for number in range(len(suites))]
    devices = [stack.enter_context(running_sshd()) for _ in names]
    beds = [
        {"name": name, "devices": [entry_of(each, probes=_PROBES) | _key_named(each, name)]}
        for name, each in zip(names, devices, strict=True)
    ]
    keys = {name: each.key.read_text() for name, each in zip(names, devices, strict=True)}
    await asyncio.to_thread(serve, lab, beds, keys)
    for name in names:
        await asyncio.to_thread(lab.admin.ok, "bed", "connect", name)

    small_command = await _submit(lab, _suite(folder / "small", _PASSES), names[0])
    pids = {name: lab.service(name).pid for name in HUB_SERVICES} | {"agent": lab.agent.process.pid}
    before = {name: _reset_peak(pid) for name, pid in pids.items()}
    began = time.perf_counter()
    commands = await asyncio.gather(*(_submit(lab, suite, name) for suite, name in zip(suites, names, strict=True)))
    show("time", time.perf_counter() - began, "s")
    added = {name: _peak(pid) - before[name] for name, pid in pids.items()} | {"command": max(commands) - small_command}
    for name, size in added.items():
        show(name, size / _MB, "MB")
    check_target("MB added to any process", max(added.values()) / _MB, most=100)


def _key_named(device: Any, name: str) -> dict[str, Any]:
    return {"ssh": entry_of(device)["ssh"] | {"secret": name}}


async def _submit(lab: Any, suite: Path, bed: str) -> int:
    """The command's peak memory."""
    words = (BIN / "bedkeeper", "job", "submit", suite, bed, "--files", f"{suite}-files")
    piped = {"stdout": asyncio.subprocess.PIPE, "stderr": asyncio.subprocess.STDOUT}
    command = await asyncio.create_subprocess_exec(*words, env=CLEAN_ENV | lab.admin.env, **piped)  # type: ignore[arg-type]
    ending, peak = asyncio.create_task(command.communicate()), 0
    while not (await asyncio.wait([ending], timeout=0.02))[0]:
        with suppress(OSError):
            peak = _peak(command.pid) or peak
    if command.returncode:
        raise RuntimeError(ending.result()[0].decode())
    return peak


def _reset_peak(pid: int) -> int:
    Path(f"/proc/{pid}/clear_refs").write_text("5")
    return _peak(pid)


def _peak(pid: int) -> int:
    """As the kernel has recorded it, so that no short spike is missed. 0 once the process has ended."""
    found = re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) * 1024 if found else 0
