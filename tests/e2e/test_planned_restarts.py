"""A planned restart of the hub stops no holder. A crash keeps the TTL rule."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta

import psutil
import pytest

from tests.support.lab import is_gone, paused, read_until, running_lab
from tests.support.waiting import wait_until

TTL = timedelta(seconds=6)
UNTIL_TOLD = ("--ttl", f"{TTL.seconds}s", "--", "sh", "-c", "echo ready; read line; echo done; exit 7")
# Its client learns of the restart only from the enclosing `exec`.
FENCES_WHEN_TOLD = """
import os, pathlib, bedkeeper.contexts
print("ready"), input(), print("done")
with bedkeeper.Client(retry_for="1s") as lab:
    lab.borrow(bedkeeper.contexts.read_context(pathlib.Path(os.environ["BEDKEEPER_CONTEXT"]))).fence()
"""


@pytest.fixture
def own_lab():
    with running_lab() as lab:
        yield lab


def tell(running):
    running.stdin.write("\n")
    running.stdin.flush()
    read_until(running, "done")


def test_holders_and_waiters_outlast_a_stop_that_is_longer_than_their_ttl_but_not_a_crash(own_lab):
    admin = own_lab.admin
    with ExitStack() as stack:
        threads = stack.enter_context(ThreadPoolExecutor())
        goes_on, ends = (stack.enter_context(admin.running("exec", bed, *UNTIL_TOLD)) for bed in ("bed-a", "bed-c"))
        asks = stack.enter_context(admin.running("exec", "bed-b", "--", sys.executable, "-uc", FENCES_WHEN_TOLD))
        for running in (goes_on, ends, asks):
            read_until(running, "ready")
        waiter = stack.enter_context(admin.running("exec", "bed-c", "--wait", "10m", "--", "true"))
        read_until(waiter, "number 1")
        client = stack.enter_context(admin.client(retry_for="1s"))
        lock = stack.enter_context(client.leases.hold("licence", ttl=TTL))

        assert own_lab.stop() == 0
        tell(ends)
        tell(asks)
        fence = threads.submit(lock.fence)
        time.sleep(TTL.total_seconds())  # The outage itself.
        own_lab.start()

        fence.result()
        assert (ends.wait(), waiter.wait(), asks.wait()) == (7, 0, 0)

        def have_their_ttl_again():
            expiries = [lease.expires_at.ToDatetime(UTC) for lease in client.leases.live()]
            return len(expiries) == 2 and max(expiries) <= datetime.now(UTC) + TTL

        wait_until(have_their_ttl_again)

        # Heartbeats cross the orchestrator, so a stop of that alone is planned too.
        with paused(psutil.Process(own_lab.launcher.pid)):
            (orchestrator := own_lab.service("orchestrator")).terminate()
            wait_until(lambda: is_gone(orchestrator))
            time.sleep(TTL.total_seconds())
        lock.fence()
        wait_until(have_their_ttl_again)
        lock.release()
        assert goes_on.poll() is None
        assert "stop_not_heard" not in own_lab.log("leases")

        processes = own_lab.processes()
        own_lab.launcher.kill()
        assert goes_on.wait(5 * TTL.total_seconds()) == 6
        wait_until(lambda: all(map(is_gone, processes)))
