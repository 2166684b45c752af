"""The memory that a job of the most cases takes. It borrows the tests' lab and gateway."""

import asyncio
import tempfile
import time
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import psutil

from bedkeeper_launcher.plan import HUB_SERVICES
from benchmarks.load import Timing, check_target, show
from tests.support.gateway import running_gateway
from tests.support.jobs import RIG
from tests.support.lab import running_lab

_CASES, _FAILING_ONE_IN = 20_000, 100
_SAMPLE_EVERY_S = 0.1
_SUITE = """
import pytest

@pytest.mark.parametrize("port", range({count}))
def test_the_port_carries_traffic(port, record_property):
    record_property("throughput_mbps", 941)
    print(f"port {{port}} is up, and its counters are as expected\\n" * 15)
    assert (port + 1) % {one_in}, "no link"
"""
_TESTS = "pytest itself"


async def many_cases(stack: AsyncExitStack, _: Timing) -> None:
    """What 20,000 cases add to each process's most resident memory, over one case: with --junit and --json"""
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    lab = stack.enter_context(running_lab())
    gateway = stack.enter_context(running_gateway(name="rig", wanted=RIG))
    (lab.state / "secrets" / "rig-gateway").write_text(gateway.key)
    await asyncio.to_thread(lab.admin.ok, "gateway", "connect", "rig", gateway.url)
    one, many = [await asyncio.to_thread(_peaks_mb, lab, gateway, folder, count) for count in (1, _CASES)]
    show(f"{_TESTS}, with no target", many.pop(_TESTS) - one.get(_TESTS, 0), "MB")
    for name, peak in many.items():
        check_target(f"{name}, MB", peak - one.get(name, 0), most=100)


def _peaks_mb(lab: Any, gateway: Any, folder: Path, count: int) -> dict[str, float]:
    (tests := folder / "test_ports.py").write_text(_SUITE.format(count=count, one_in=_FAILING_ONE_IN))
    servers = {name: lab.service(name).pid for name in HUB_SERVICES} | {"the gateway": gateway.process.pid}
    peaks: dict[str, float] = {}

    def run(*arguments: object) -> None:
        with (folder / "output").open("w") as output:
            command = lab.admin.start(*arguments, stdout=output, stderr=output)
            while command.poll() is None:
                watched = servers | {f"job {arguments[1]}": command.pid} | _of_the_task(gateway.process.pid)
                for name, pid in watched.items():
                    peaks[name] = max(peaks.get(name, 0), _peak_mb(pid))
                time.sleep(_SAMPLE_EVERY_S)

    run("job", "submit", tests, "rig", "--junit", junit := folder / "junit.xml")
    suite = ElementTree.parse(junit).getroot()[0]
    counts = [int(suite.attrib[name]) for name in ("tests", "failures", "errors")]
    if counts != [count, count // _FAILING_ONE_IN, 0]:
        raise RuntimeError(f"The job's tests, failures and errors are {counts}.")
    job_id = suite.findall("properties/property[@name='job_id']")[0].attrib["value"]
    for verb in ("status", "logs"):
        run("job", verb, job_id, "--json")
    return peaks


def _of_the_task(gateway: int) -> dict[str, int]:
    found = {}
    with suppress(psutil.NoSuchProcess):
        for process in psutil.Process(gateway).children(recursive=True):
            words = process.cmdline()
            if "bedkeeper_gateway.runner" in words:
                found["the runner"] = process.pid
            elif "pytest" in words and "python" in Path(words[0]).name:
                found[_TESTS] = process.pid
    return found


def _peak_mb(pid: int) -> float:
    """Or 0, once it has ended."""
    with suppress(OSError, IndexError):
        return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 10**6
    return 0
