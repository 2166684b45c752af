"""A schedule calls free just what can be reserved."""

from datetime import UTC, datetime, timedelta

import pytest

from bedkeeper import errors
from tests.services.orchestrator.test_fitness import served
from tests.services.orchestrator.test_reservations import MINUTE, cancel, hold, hub, reserve  # noqa: F401 (a fixture)
from tests.support.booking import LB, bed, book, device, manifest_of, publish
from tests.support.lab_hosts import joined
from tests.support.leasing import HOUR, SECOND
from tests.support.policies import DEMO, SOAK, lab_of, member, set_policy

DAY = timedelta(days=1)


@pytest.fixture
def settings():
    return {}


@pytest.fixture
def noon():
    return datetime.now(UTC).replace(microsecond=0) + 4 * HOUR


async def schedules(actor, *beds):
    now = datetime.now(UTC)
    period = {"starts_at": now - HOUR, "ends_at": now + DAY}
    return (await actor.orchestrator.GetSchedules(beds=beds, period=period)).schedules


def spans(field):
    return [(each.starts_at.ToDatetime(UTC), each.ends_at.ToDatetime(UTC)) for each in field]


async def edges_of_what_is_free(actor, name):
    """Each inner edge can be reserved up to, and not a second beyond."""
    [schedule] = await schedules(actor, name)
    free = spans(schedule.free)
    starts = [start for start, _ in free if start > datetime.now(UTC)]
    ends = [end for _, end in free[:-1]]
    for start, beyond in [*((each, -SECOND) for each in starts), *((each - MINUTE, SECOND) for each in ends)]:
        await cancel(actor, await reserve(actor, name, start, MINUTE))
        with pytest.raises(errors.Busy):
            await reserve(actor, name, start + beyond, MINUTE)
    return sorted(starts + ends)


async def test_free_spans_mind_cleaning_parts_of_beds_and_shared_devices(hub, alice, bob, noon, tmp_path):  # noqa: F811
    with_scope = [bed(name, device("lb0"), uses=["scope"]) for name in ("left", "right")]
    shared = [{"name": "scope", "type": "scope", "access": "exclusive"}]
    await publish(hub, manifest_of(served("a", 10), *with_scope, shared=shared))
    await joined(hub, "rack-1", tmp_path)
    booked = (await book(bob, "a", need=LB, duration=HOUR)).lease
    part = await reserve(bob, "a", noon, need={"client": 1})
    await reserve(bob, "a", noon + 69 * MINUTE, need=LB)
    assert await edges_of_what_is_free(alice, "a") == [
        booked.expires_at.ToDatetime(UTC) + 5 * MINUTE,
        noon - 5 * MINUTE,
        noon + 134 * MINUTE,
    ]
    through = await reserve(bob, "left", noon)
    beating = (await hold(bob, "right")).lease
    assert await edges_of_what_is_free(alice, "right") == [noon, noon + HOUR]
    await hub.admin.leases.FreezeKeys(keys=["bed/right/lb0"], reason="smoke")
    right, a = await schedules(alice, "RIGHT", "a")
    assert (right.label, list(right.reservations), right.leases[0].lease_id) == ("right", [through], beating.lease_id)
    assert ([each.reason for each in right.freezes], list(a.freezes), part in a.reservations) == (["smoke"], [], True)


async def test_free_spans_mind_pools_quotas_and_limits(hub, noon):  # noqa: F811
    await publish(hub, lab_of(a="dev", b="dev", c="dev", show="demo", long="soak"))
    await set_policy(hub, pools=[DEMO, SOAK], limits=[{"team": "qa", "beds": 2}])
    ann, ben = await member(hub, "ann", "qa"), await member(hub, "ben", "qa")
    await reserve(ann, "a", noon, 2 * HOUR)
    await reserve(ben, "b", noon + HOUR, 2 * HOUR)
    assert await edges_of_what_is_free(ann, "c") == [noon + HOUR, noon + 2 * HOUR]
    c, show, long = await schedules(ann, "c", "show", "long")
    assert spans(c.over_quota) == [(noon + HOUR, noon + 2 * HOUR)]
    assert ("only for the team sales" in show.refusal, spans(show.free)) == (True, [])
    assert (await schedules(hub.admin, "show"))[0].free
    assert (c.longest.ToTimedelta(), long.longest.ToTimedelta()) == (8 * HOUR, 7 * DAY)
    await reserve(ben, "c", latest := c.latest_start.ToDatetime(UTC))
    with pytest.raises(errors.LimitExceeded):
        await reserve(ben, "a", latest + HOUR)
    for day in range(1, 10):
        await reserve(ann, "c", noon + day * DAY)
    [c] = await schedules(ann, "c")
    assert ("10" in c.refusal, spans(c.free)) == (True, [])
    with pytest.raises(errors.NotFound):
        await schedules(ann, "a", "nowhere")
    with pytest.raises(errors.InvalidArgument, match="ends after its start"):
        await ann.orchestrator.GetSchedules(beds=["a"])
