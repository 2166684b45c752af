"""What a row of the list of beds says and offers."""

import pytest
from google.protobuf.timestamp_pb2 import Timestamp

from bedkeeper.api.leases.v1.lease_pb2 import Lease
from bedkeeper.api.orchestrator.v1.orchestrator_service_pb2 import ListBedsResponse
from bedkeeper.api.orchestrator.v1.wait_pb2 import DetachedWait
from bedkeeper.contract.bed_filters import STATES
from bedkeeper_web.bed_table import rows_of


def row_of(state, *, holders=(), leases=(), reserved=False, kept=False, wait=""):
    match = {"bed": "Rack", "availability": STATES[state], "holders": holders}
    listing = ListBedsResponse(beds=[match], kept_for_other_teams=["Rack"] * kept)
    waits = [DetachedWait(state=wait, acquire={"booking": {"bed": "rack"}})] if wait else []
    return rows_of(listing, leases, (), {"rack": Timestamp(seconds=1)} if reserved else {}, "ann", waits)[0]


def held_by(holder, term="TERM_BOOKING"):
    return {"holders": [holder], "leases": [Lease(label="Rack", holder=holder, term=term)]}


@pytest.mark.parametrize(
    ("state", "facts", "offer"),
    [
        ("free", {}, "book"),
        ("free", {"reserved": True}, "choose a term"),
        ("free", {"kept": True}, ""),
        ("frozen", {}, ""),
        ("under_maintenance", held_by("mia"), ""),
        ("held", held_by("bob"), "queue"),
        ("held", held_by("ann"), ""),
        ("held", held_by("ann", "TERM_HEARTBEAT"), "queue"),
        ("held", {"wait": "WAIT_STATE_WAITING"}, ""),
        ("held", {"wait": "WAIT_STATE_TIMED_OUT"}, "queue"),
    ],
)
def test_a_row_offers_only_what_works(state, facts, offer):
    assert row_of(state, **facts).offer == offer


def test_a_row_names_only_those_who_are_in_the_way():
    row = row_of("held", holders=["bob"], leases=held_by("ann")["leases"])
    assert (row.leases, row.other_holders, row.is_mine) == ([], ["bob"], False)
    assert row_of("held").other_holders == ["another user"]
