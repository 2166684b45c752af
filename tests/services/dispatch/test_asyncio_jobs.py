import asyncio

from bedkeeper import aio
from tests.support.jobs import PASSING, dropped, outcome, zipped
from tests.support.waiting import eventually, wait_until


async def cancel(task):
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled()


async def test_cancelling_the_start_of_a_job_cancels_it_and_cancelling_a_wait_for_it_does_not(rig):
    rig.faults["lease_acquire"] = dropped
    unsent = rig.ended(rig.submit(wait="10m"))
    rig.reset()
    env = rig.lab.alice.env
    async with aio.Client(env["BEDKEEPER_ADDRESS"], env["BEDKEEPER_TOKEN"]) as lab:
        in_the_way = await lab.book("rig")
        for start in (lab.jobs.retry(unsent), lab.jobs.submit(zipped(PASSING), "rig", wait="10m", detach=True)):
            task = asyncio.create_task(start)
            await asyncio.sleep(0)
            # This blocks the loop, so the task never sees the answer.
            [job] = wait_until(lambda: list(rig.admin.jobs.all(only_open=True)))
            await cancel(task)
            assert outcome(rig.ended(job)) == "cancelled"
        await eventually(lambda: not list(rig.admin.leases.queue()))

        job = await lab.jobs.submit(zipped(PASSING), "rig", wait="10m", detach=True)
        task = asyncio.create_task(lab.jobs.wait(job))
        await asyncio.sleep(0)
        await cancel(task)
        await lab.release(in_the_way)
        assert (await lab.jobs.wait(job)).succeeded
    assert rig.counts == (1, 1)
