from datetime import UTC, datetime, timedelta
from itertools import pairwise

import pytest

from bedkeeper.api.dispatch.v1.job_pb2 import Job
from bedkeeper.api.inventory.v1.bed_pb2 import BedFacts
from bedkeeper.api.leases.v1.lease_service_pb2 import GetUsageResponse
from bedkeeper_web.auth import local_page
from bedkeeper_web.timeline import Bar, timeline_of
from bedkeeper_web.topology import picture_of

NOON = datetime(2030, 1, 1, 12, tzinfo=UTC)


@pytest.mark.parametrize("typed", ["", "//other.example", "/\\other.example", "https://other.example", "/\t/other"])
def test_signing_in_never_leads_to_another_site(typed):
    assert (local_page(typed), local_page("/bed?name=a")) == ("/", "/bed?name=a")


def test_a_job_is_clipped_to_the_period_and_a_brief_one_is_still_seen():
    def job(began, ended=None):
        return Job(
            created_at=NOON - timedelta(hours=began), ended_at=None if ended is None else NOON - timedelta(hours=ended)
        )

    report = GetUsageResponse(since=NOON - timedelta(hours=10), until=NOON)
    timeline = timeline_of(report, [job(20, 5), job(20, 11), job(1), job(0, 0)])
    assert [bar for bar, _ in timeline.jobs] == [Bar(0, 50), Bar(90, 10), Bar(99.7, 0.3)]


def test_each_wire_leaves_its_own_device_and_no_two_meet():
    names = ["meter", "a-device-with-a-very-long-name-indeed", "router"]
    subnets = [
        {
            "subnet": f"2001:db8:{n}::/64",
            "members": [{"device": d, "address": f"2001:db8:{n}::{len(d)}"} for d in names[1:]],
        }
        for n in range(12)
    ]
    picture = picture_of(BedFacts(devices=[{"name": name} for name in names], subnets=subnets))
    assert [box.device.name for box in picture.boxes] == [*names[1:], "meter"]
    assert all(one.x + one.width < other.x for one, other in pairwise(picture.boxes))
    assert len({dot.x for bus in picture.buses for dot in bus.dots}) == 24
    for bus in picture.buses:
        assert all(
            box.x < dot.x < dot.label_x < box.x + box.width for box, dot in zip(picture.boxes, bus.dots, strict=False)
        )
    assert picture_of(BedFacts()).boxes == []


def test_a_link_is_a_line_with_a_dot_for_each_devices_ports():
    ends = [{"device": "r0", "interface": "Ethernet1/1", "vlan": 7}, {"device": "r1", "interface": "eth0"}]
    picture = picture_of(BedFacts(devices=[{"name": "r0"}, {"name": "r1"}], links=[{"name": "left", "ends": ends}]))
    [bus] = picture.buses
    assert (bus.name, bus.is_link) == ("link left", True)
    assert [dot.addresses for dot in bus.dots] == [[("Ethernet1/1 VLAN 7", "")], [("eth0", "")]]
    assert picture.addresses == {"r0": [], "r1": []}
