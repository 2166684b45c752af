"""Short ways to publish a policy, and to wait under one."""

import asyncio
import json

from bedkeeper.api.orchestrator.v1.run_pb2 import Acquire
from tests.support.booking import bed, booking_need, change, device, manifest_of
from tests.support.hub import Actor
from tests.support.leasing import HOUR
from tests.support.waiting import eventually

DEMO = {"name": "demo", "where": ["env=demo"], "teams": ["sales"]}
SOAK = {"name": "soak", "where": "env=soak", "only_if_asked": True, "longest": "7d"}


def lab_of(**envs):
    def one(number, name, env):
        lb = device("lb0", ipv4=[f"198.51.{number}.1/24"])
        return bed(name, lb, device("c0", "client", ipv4=[f"198.51.{number}.2/24"]), labels={"env": env})

    return manifest_of(*(one(number, *each) for number, each in enumerate(envs.items())))


async def set_policy(hub, dry_run=False, **parts):
    content = json.dumps({"schema": "lab-policy@1", **parts}).encode()
    return await hub.admin.documents.PublishDocument(name="policy", content=content, dry_run=dry_run)


async def member(hub, name, *teams):
    """No service has polled identity since."""
    created = await hub.admin.identity.CreateUser(name=name, teams=teams)
    return Actor(hub.channels, created.token, created.user)


async def queue_of(hub):
    return (await hub.admin.leases.ListWaiters()).waiters


async def waiting(hub, actor, name="", timeout=HOUR, duration=None, **wanted):
    async def has_joined():
        assert not task.done(), task
        return len(await queue_of(hub)) > before

    before = len(await queue_of(hub))
    asked = Acquire(booking=booking_need(name, **wanted), duration=duration, wait={"timeout": timeout})
    task = asyncio.create_task(change(actor, acquire=asked))
    await eventually(has_joined, "a place in the queue")
    return task


async def done(task):
    return await asyncio.wait_for(task, 60)
