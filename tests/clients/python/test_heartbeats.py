"""What a holder counts on, and what it tells the lab that it counts on."""

from datetime import timedelta

from bedkeeper.api.leases.v1.lease_pb2 import Lease
from bedkeeper.api.leases.v1.lease_service_pb2 import HeartbeatResponse
from bedkeeper.holding.heartbeats import Heartbeats
from bedkeeper.holding.ttl_clock import uptime

TTL, LONG = timedelta(seconds=30), timedelta(seconds=390)


class Lab:
    def __init__(self):
        self.restarts, self.promise, self.counted_on = {}, TTL, None

    def call(self, request, _):
        self.counted_on = request.counts_on.ToTimedelta()
        return HeartbeatResponse(promised=self.promise)


def test_a_long_promise_is_given_back_only_when_the_guardian_too_has_stopped_counting_on_it():
    lab, told = Lab(), []
    heartbeats = Heartbeats(lab, Lease(ttl=TTL))
    lab.promise = LONG
    heartbeats.first()
    heartbeats.share_deadline(told.append)
    assert told[-1] > uptime() + 300
    assert lab.restarts

    lab.promise = TTL
    for _ in range(2):
        heartbeats.first()
        assert heartbeats.held_until < uptime() + TTL.total_seconds()
        assert lab.counted_on.total_seconds() > told[-1] - uptime()
    assert not lab.restarts

    heartbeats.share_deadline(told.append)
    heartbeats.first()
    assert lab.counted_on <= TTL
