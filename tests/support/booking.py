"""Short ways to publish manifests and start runs."""

import json
from ipaddress import IPv6Network
from pathlib import Path

from bedkeeper.api.inventory.v1.bed_pb2 import AddressNeed, BookingNeed, DeviceNeed, Need
from bedkeeper.api.orchestrator.v1.run_pb2 import Acquire, BedBooking, BedFactsQuery, BedSearch, Parameters
from bedkeeper_inventory.bed_index import BedIndex
from bedkeeper_inventory.planning import Planner

SAMPLES = Path(__file__).parents[1] / "samples"
LAB = (SAMPLES / "lab.yaml").read_bytes()
AGENT_LAB = (SAMPLES / "agent-lab.yaml").read_bytes()
LB = {"load-balancer": 1}


def manifest_of(*beds, **top):
    return json.dumps({"schema": "test-bed-manifest@1", "beds": beds, **top}).encode()


def device(name, kind="load-balancer", build=None, **fields):
    return {"name": name, "type": kind, **({"installed": {"build": build}} if build else {}), **fields}


def bed(name, *devices, **fields):
    return {"name": name, "devices": devices or [device("lb0")], **fields}


def many_beds(count, build="R1"):
    def one(number):
        subnet = IPv6Network(f"2001:db8:{number:x}::/64")
        lb, client = (
            device("lb0", build=build, ipv6=[f"{subnet[1]}/64"]),
            device("c0", "client", ipv6=[f"{subnet[2]}/64"]),
        )
        return bed(f"bed-{number:05}", lb, client)

    return manifest_of(*map(one, range(count)))


def need_of(need=(), build="", labels=(), where=()):
    devices = [DeviceNeed(type=kind, count=count) for kind, count in dict(need).items()]
    return Need(devices=devices, build=build, labels=dict(labels), where=where)


def booking_need(name="", *, need=(), build="", labels=(), where=(), addresses=(), **allow):
    wanted = {"": addresses} if isinstance(addresses, int) else dict(addresses)
    return BookingNeed(
        bed=name,
        need=need_of(need, build, labels, where),
        addresses=[AddressNeed(subnet=subnet, count=count) for subnet, count in wanted.items()],
        **allow,
    )


def plan_of(manifest, booking, most=0):
    return Planner(manifest, booking).alternatives(BedIndex.of(manifest), most)


async def publish(hub, content, **fields):
    return await hub.admin.documents.PublishDocument(name="beds", content=content, **fields)


async def book(actor, name="", *, duration=None, request_id="", predecessor="", **wanted):
    acquire = Acquire(booking=booking_need(name, **wanted), duration=duration)
    return await change(actor, acquire=acquire, request_id=request_id, predecessor=predecessor)


async def change(actor, *, request_id="", predecessor="", **action):
    parameters = Parameters(bed_booking=BedBooking(**action))
    return await actor.orchestrator.StartRun(parameters=parameters, request_id=request_id, predecessor=predecessor)


async def release(actor, booked):
    return await change(actor, release={"lease_id": booked.lease.lease_id})


async def search(actor, page_size=0, page_token="", **wanted):
    query = BedSearch(need=need_of(**wanted), page_size=page_size, page_token=page_token)
    return (await actor.orchestrator.StartRun(parameters=Parameters(bed_search=query))).run


async def facts(actor, name, resolve=()):
    query = BedFactsQuery(bed=name, resolve=resolve)
    return (await actor.orchestrator.StartRun(parameters=Parameters(bed_facts=query))).run


def addresses_of(booked):
    return [each.address for each in booked.run.result.booking.addresses]
