from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from bedkeeper import Client, aio, errors
from bedkeeper.api.leases.v1.lease_service_pb2 import AcquireLeaseRequest
from bedkeeper.api.orchestrator.v1.orchestrator_service_pb2 import GetEndpointsRequest
from bedkeeper.transport.channels import Transport
from tests.support.proxy import lossy_proxy


def test_booking_from_python(alice):
    with alice.client() as lab:
        booking = lab.book(
            need={"load-balancer": 1}, build="Edge_10_6_2", duration="30m", addresses={"192.0.2.0/26": 1}
        )
        assert (booking.bed, booking.addresses) == ("bed-a", ["192.0.2.13"])
        assert booking.facts.listeners[0].address == "192.0.2.10"
        with pytest.raises(errors.LeaseUnavailable) as refusal:
            lab.book("bed-a")
        assert refusal.value.metadata["lease_id"] == booking.lease_id
        lab.release(booking)
        with pytest.raises(errors.LeaseExpired):
            lab.leases.check_fence(booking)


def test_a_mistyped_argument_books_nothing(alice):
    with alice.client() as lab:
        with pytest.raises(TypeError, match="biuld"):
            lab.book(biuld="R1")
        with pytest.raises(errors.InvalidArgument, match="no unit"):
            lab.book(duration=120)
        assert not list(lab.leases.live())


def test_threads_share_one_client(alice):
    with alice.client() as lab, ThreadPoolExecutor(4) as threads:
        assert sorted(threads.map(lambda _: lab.book().bed, range(4))) == ["bed-a", "bed-b", "bed-c", "bed-d"]


def test_a_lost_answer_is_retried_with_its_request_id(alice):
    with (
        lossy_proxy(alice.env["BEDKEEPER_ADDRESS"]) as proxy,
        Client(proxy.address, alice.env["BEDKEEPER_TOKEN"]) as lab,
    ):
        proxy.losses["StartRun"] = 2
        booking = lab.book()
        proxy.losses["StartRun"] = 2
        lab.extend(booking, "1h")
        [lease] = lab.leases.live()
    assert proxy.losses == {"StartRun": 0}
    assert lease.expires_at.ToDatetime() - lease.granted_at.ToDatetime() == timedelta(hours=3)


def test_an_answer_that_stays_lost_is_unknown_and_names_the_id_that_settles_it(alice):
    with lossy_proxy(alice.env["BEDKEEPER_ADDRESS"]) as proxy:
        proxy.losses["StartRun"] = 1000
        impatient = Client(proxy.address, alice.env["BEDKEEPER_TOKEN"], retry_for="0.2s")
        with impatient, pytest.raises(errors.OutcomeUnknown) as unknown:
            impatient.book()
    with alice.client() as lab:
        [held] = lab.leases.live()
        assert lab.book(request_id=unknown.value.metadata["request_id"]).lease_id == held.lease_id


async def test_async_callers_get_stubs_with_credentials_and_discovery(alice):
    async with aio.connect(alice.env["BEDKEEPER_ADDRESS"], alice.env["BEDKEEPER_TOKEN"]) as stubs:
        request = AcquireLeaseRequest(keys={"keys": ["lock/a"]})
        assert (await stubs.leases.AcquireLease(request)).lease.holder == "alice"
        with pytest.raises(grpc.RpcError) as failure:
            await stubs.leases.AcquireLease(request)
    assert isinstance(aio.error_of(failure.value), errors.LeaseUnavailable)


async def test_every_service_has_health_and_reflection(alice):
    door = alice.env["BEDKEEPER_ADDRESS"]
    async with aio.connect(door, alice.env["BEDKEEPER_TOKEN"]) as stubs:
        found = await stubs.orchestrator.GetEndpoints(GetEndpointsRequest())
    for name, address in [("orchestrator", door), *((field.name, value) for field, value in found.ListFields())]:
        with Transport().channel(address) as channel:
            service = next(each for each in ProtoReflectionDescriptorDatabase(channel).get_services() if name in each)
            answer = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=service))
        assert answer.status == health_pb2.HealthCheckResponse.SERVING
