"""The benchmark of `bedkeeper import`."""

import asyncio
import csv
import os
import statistics
import sys
import tempfile
import time
from contextlib import AsyncExitStack
from pathlib import Path

import openpyxl

from benchmarks.capacity import peak_mb
from benchmarks.lab import Lab
from benchmarks.load import Timing, check_target, show

_DEVICES_IN_A_BED = 5
# The command's own peak. Its rusage would count this process's memory too, which it has until it execs.
_COMMAND = """
import atexit, sys
from bedkeeper.cli import main
atexit.register(lambda: print(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0], file=sys.stderr))
main()
"""


async def importing(_: AsyncExitStack, timing: Timing) -> None:
    """Importing a table with the command, each time into a new lab's commented manifest"""
    sizes = timing.rows // 10, timing.rows
    with tempfile.TemporaryDirectory(prefix="bedkeeper-bench-") as folder:
        for suffix in ("csv", "xlsx"):
            medians = []
            for rows in sizes:
                _write_table(path := Path(folder, f"lab.{suffix}"), rows)
                rounds = [await _import(path) for _round in range(min(timing.rounds, 3))]
                medians.append([statistics.median(each) for each in zip(*rounds, strict=True)])
                seconds, command, hub = medians[-1]
                show(
                    f"{rows:,} rows of {suffix}",
                    seconds,
                    f"s, {command:.0f} MB in the command, {hub:.0f} MB in the hub",
                )
            for what, small, large in zip(("time", "command's memory", "hub's memory"), *medians, strict=True):
                check_target(f"times the {what}", large / small, most=12)


def _write_table(path: Path, count: int) -> None:
    rows = [["bed", "name", "type", "ipv6", "management", "build", "site", "password"]]
    for number in range(count):
        bed, place = divmod(number, _DEVICES_IN_A_BED)
        address, host = f"2001:db8:{bed:x}::{place + 1}/64", f"d{number}.lab.example"
        rows.append([f"bed-{bed}", f"d{place}", "server", address, host, "10.10", f"site-{bed % 7}", f"word-{number}"])
    if path.suffix == ".csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows(rows)
        return
    sheet = (book := openpyxl.Workbook(write_only=True)).create_sheet()
    for row in rows:
        sheet.append(row)
    book.save(path)


async def _import(path: Path) -> tuple[float, float, float]:
    """Seconds, the command's peak memory, and how much the inventory's grew."""
    async with AsyncExitStack() as stack:
        lab = await Lab.start(stack, 0)
        await asyncio.to_thread(lab.admin.documents.put, "beds", b"# A lab.\nschema: test-bed-manifest@1\nbeds: []\n")
        before, began = peak_mb(lab, "inventory"), time.perf_counter()
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-c", _COMMAND, "import", path),
            env=os.environ | lab.hub.admin_settings,
            stdout=asyncio.subprocess.DEVNULL,
            stderr=asyncio.subprocess.PIPE,
        )
        _, errors = await process.communicate()
        if process.returncode:
            raise RuntimeError(errors.decode())
        return time.perf_counter() - began, int(errors.split()[-1]) / 1024, peak_mb(lab, "inventory") - before
