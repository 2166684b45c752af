import asyncio
import contextvars
import pickle
import signal
import subprocess
import sys
import threading
from datetime import timedelta

import pytest
from opentelemetry import trace

from bedkeeper import aio, errors
from bedkeeper.aio import threads
from bedkeeper.api.leases.v1.lease_pb2 import LEASE_STATE_SUSPENDED
from bedkeeper.holding.ttl_clock import uptime
from bedkeeper.transport import connection
from tests.support.proxy import lossy_proxy
from tests.support.waiting import eventually, wait_until


def client_of(user, address=None, **options):
    return aio.Client(address or user.env["BEDKEEPER_ADDRESS"], user.env["BEDKEEPER_TOKEN"], **options)


def held_and_queued(user):
    """It blocks, so nothing that a cancellation left to the loop can run first."""
    with user.client() as lab:
        return [each.label for each in lab.leases.live(mine=True)], len(list(lab.leases.queue()))


def calls_in_flight():
    return [each for each in threading.enumerate() if each.name == "bedkeeper-call"]


async def cancel_until_done(task):
    while not task.done():
        task.cancel()
        await asyncio.wait([task], timeout=0.002)
    assert task.cancelled()


async def test_calls_iterators_and_blocks_give_what_the_blocking_ones_do(alice, monkeypatch):
    async with client_of(alice) as lab:
        booking = await lab.book("bed-a", duration="30m")
        assert pickle.loads(pickle.dumps(booking)).bed == booking.bed == "bed-a"
        with pytest.raises(errors.LeaseUnavailable):
            await lab.book("bed-a")
        with pytest.raises(errors.NotFound, match="no device 'nothing'"):
            await booking.power("nothing", "on")
        async with lab.borrow(booking) as borrowed:
            await borrowed.fence()
        async with lab.hold("bed-b") as bed, lab.leases.hold("licence") as licence:
            live = [each.lease_id async for each in lab.leases.live()]
            assert live == [booking.lease_id, bed.lease_id, licence.lease.lease_id]
            assert isinstance(await bed.instrument("lb0"), aio.Instrument)
        assert (await lab.release(booking)).HasField("ending")
        assert held_and_queued(alice) == ([], 0)

        async def fail_on_a_bed():
            async with lab.hold("bed-c") as failing:
                failing.keep_on_failure = "10m"
                raise KeyError

        with pytest.raises(KeyError, match="bed-c is kept"):
            await fail_on_a_bed()
        await asyncio.create_task(lab.hold("bed-d"))

        sent, metadata_of = [], connection._metadata
        monkeypatch.setattr(connection, "_metadata", lambda *a, **k: sent.append(metadata_of(*a, **k)) or sent[-1])
        with trace.use_span(trace.NonRecordingSpan(trace.SpanContext(0xABC123, 1, is_remote=False))):
            await lab.bed("bed-a")
        assert any(f"{0xABC123:032x}" in dict(each).get("traceparent", "") for each in sent)
    assert held_and_queued(alice) == (["bed-c"], 0)


async def test_cancelled_waits_leave_the_queue_and_never_starve_a_release(alice, bob):
    name, heard = contextvars.ContextVar("name"), set()

    async def on_wait(_):
        heard.add((name.get(), threading.get_ident()))

    async def wait_for_bed(number):
        name.set(number)
        async with lab.hold("bed-a", wait="1h", on_wait=on_wait):
            pytest.fail("Bob has the bed.")

    async with client_of(alice) as lab, client_of(bob) as other:
        await other.book("bed-a")
        await other.leases.lock("licence")
        spare = await lab.book("bed-b")
        # More than asyncio's own pool ever has threads.
        waits = [asyncio.create_task(wait_for_bed(number)) for number in range(33)]
        await eventually(lambda: len(heard) == len(waits))
        assert heard == {(number, threading.get_ident()) for number in range(33)}
        await lab.release(spare)
        await asyncio.gather(*map(cancel_until_done, waits))
        assert held_and_queued(alice) == ([], 0)

        with pytest.raises(TimeoutError):
            async with asyncio.timeout(None) as limit:
                await lab.leases.lock("licence", wait="1h", on_wait=lambda _: limit.reschedule(0))
        with pytest.raises(ZeroDivisionError):
            await lab.book("bed-a", wait="1h", on_wait=lambda _: 1 / 0)
        assert held_and_queued(alice) == ([], 0)

        async def fail_beside_a_wait():
            queued = asyncio.Event()
            async with asyncio.TaskGroup() as group:
                group.create_task(lab.book("bed-a", wait="1h", on_wait=lambda _: queued.set()))
                await queued.wait()
                raise KeyError

        with pytest.raises(ExceptionGroup):
            await fail_beside_a_wait()
        assert held_and_queued(alice) == ([], 0)

        started = asyncio.Event()
        watch = asyncio.ensure_future(anext(lab.leases.watch(on_start=lambda _: started.set())))
        await started.wait()
        await cancel_until_done(watch)
    await eventually(lambda: not calls_in_flight())


@pytest.mark.parametrize(
    "ask",
    [
        lambda lab: lab.book("bed-a"),
        lambda lab: lab.hold("bed-a", wait="1m"),
        lambda lab: lab.waits.book("bed-a", wait="1m"),
        lambda lab: lab.leases.lock("licence"),
        lambda lab: lab.leases.hold("licence", wait="1m"),
    ],
    ids=["book", "hold", "detached", "lock", "held-lock"],
)
async def test_a_cancellation_at_any_instant_leaves_nothing(alice, ask):
    async with client_of(alice) as lab:
        # The loop is blocked throughout, so the task never sees the grant. None stands for after the call has ended.
        for pause in (0, 0.002, 0.005, 0.01, 0.02, 0.04, None):
            task = asyncio.create_task(ask(lab))
            await asyncio.sleep(0)
            for thread in calls_in_flight():
                thread.join(pause)
            if pause is None:
                wait_until(lambda: held_and_queued(alice)[0])
            await cancel_until_done(task)
            assert held_and_queued(alice) == ([], 0), pause


async def test_cancelling_outlasts_lost_answers_finishes_a_release_and_has_a_time_limit(alice, monkeypatch):
    with lossy_proxy(alice.env["BEDKEEPER_ADDRESS"]) as proxy:
        async with client_of(alice, proxy.address, retry_for="1h") as lab:
            proxy.losses["StartRun"] = 1000
            task = asyncio.create_task(lab.book("bed-a"))
            await eventually(lambda: proxy.losses["StartRun"] < 999)
            proxy.hold_next("CancelRun")
            await cancel_until_done(task)
            assert held_and_queued(alice) == ([], 0)

            proxy.losses.clear()
            task = asyncio.create_task(lab.release(await lab.book("bed-a")))
            proxy.hold_next("StartRun")
            await asyncio.sleep(0)
            await cancel_until_done(task)
            assert held_and_queued(alice) == ([], 0)

            monkeypatch.setattr(threads, "CLEAN_UP_LIMIT", timedelta(milliseconds=50))
            proxy.losses["CancelRun"] = 1_000_000
            task = asyncio.create_task(lab.book("bed-a"))
            await asyncio.sleep(0)
            await cancel_until_done(task)
            assert calls_in_flight()
            proxy.losses.clear()
            await eventually(lambda: not calls_in_flight())
            assert held_and_queued(alice) == ([], 0)


async def test_a_blocked_loop_keeps_its_bed_and_a_loss_cancels_the_block(lab, alice):
    losses = []

    async def work(*, is_also_cancelled):
        async with mine.hold("bed-a", on_lost=lambda _: losses.append(threading.get_ident())) as bed:
            admin.leases.force_release(bed.lease_id, "it is on fire")
            if is_also_cancelled:
                wait_until(lambda: bed.lost)
            try:
                await asyncio.Event().wait()
            finally:
                if is_also_cancelled:
                    asyncio.current_task().cancel()
                    await asyncio.sleep(0)

    async with client_of(alice) as mine:
        async with mine.hold("bed-a", ttl="3s") as bed:
            first_promise = bed.held_until
            wait_until(lambda: uptime() > first_promise + 0.5)
            await bed.fence()
        with lab.admin.client() as admin:
            with pytest.raises(errors.FencingStale, match="on fire"):
                await work(is_also_cancelled=False)
            assert asyncio.current_task().cancelling() == 0
            with pytest.raises(asyncio.CancelledError):
                await asyncio.create_task(work(is_also_cancelled=True))
        assert losses == [threading.get_ident()] * 2
        await mine.book("bed-a")  # The lab has heard that the work stopped.


async def test_device_locks_belong_to_tasks_and_their_waits_can_be_cancelled(alice, mia):
    async def use(device):
        async with bed.device(device):
            return device

    async with client_of(alice) as lab, client_of(mia) as maintainer, lab.hold("bed-a", preempt=False) as bed:
        async with bed.device("lb0"):
            rival, patient = asyncio.create_task(use("LB0")), asyncio.create_task(use("lb0"))
            assert await use("lb0") == "lb0"
            assert await asyncio.create_task(use("other")) == "other"
            await cancel_until_done(rival)
            maintenance = asyncio.create_task(maintainer.book("bed-a", maintenance=True))
            await eventually(lambda: bed.lease.HasField("hand_over"))
            await bed.checkpoint()
            assert not patient.done()
            assert not bed.has_yielded
        await patient
        checkpoint = asyncio.create_task(bed.checkpoint())
        await eventually(lambda: bed.lease.state == LEASE_STATE_SUSPENDED)
        await cancel_until_done(checkpoint)
        await eventually(lambda: len(calls_in_flight()) == 0)
        await maintainer.release(await maintenance)
        await bed.checkpoint()
        await bed.fence()


HOLDS_ONE_AND_WAITS_FOR_ANOTHER = """
import asyncio
from bedkeeper import aio

async def main():
    async with aio.Client() as lab, lab.hold("bed-b"):
        await lab.book("bed-a", wait="1h", on_wait=lambda _: print("queued", flush=True))

asyncio.run(main())
"""


def test_ctrl_c_leaves_nothing(alice, bob):
    with bob.client() as other:
        other.book("bed-a")
    command = [sys.executable, "-c", HOLDS_ONE_AND_WAITS_FOR_ANOTHER]
    with subprocess.Popen(command, env=alice.env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as program:
        try:
            assert program.stdout.readline() == "queued\n"
            program.send_signal(signal.SIGINT)
            assert program.communicate(timeout=60)[1].endswith("KeyboardInterrupt\n")
        finally:
            program.kill()
    assert held_and_queued(alice) == ([], 0)
