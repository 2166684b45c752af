"""When an agent checks unasked, and what it remembers of resets."""

import time
from datetime import timedelta
from itertools import pairwise

from bedkeeper.api.leases.v1.fitness_pb2 import RESET_OUTCOME_DONE
from bedkeeper_agent.fitness.journal import Reset, ResetJournal
from bedkeeper_agent.fitness.pace import CheckRecord, Schedule


def checks_over(seconds, units, unhealthy=()):
    """By unit, when it was checked."""
    schedule, times = Schedule(timedelta(minutes=1)), {unit: [] for unit in units}
    schedule.set_units(units, 0)
    schedule.set_unhealthy(unhealthy, 0)
    for now in (tick / 2 for tick in range(2 * seconds)):
        for unit in schedule.take_due(now, busy=()):
            times[unit].append(now)
            schedule.note_check(unit, now)
    return times


def test_an_unhealthy_bed_is_checked_at_growing_intervals_even_among_a_thousand_that_are_overdue():
    times = checks_over(1000, [f"bed/{number}" for number in range(1000)], unhealthy=["bed/7"])
    assert [later - earlier for earlier, later in pairwise([0, *times.pop("bed/7")])] == [
        5,
        10,
        20,
        40,
        80,
        160,
        300,
        300,
    ]
    idle = [at for each in times.values() for at in each]
    assert all(times.values())
    assert len(idle) == len(set(idle)), "At most one begins in each half second."


def test_idle_beds_are_spread_out_and_checked_every_minute():
    assert checks_over(150, ["a", "b", "c"]) == {"a": [30, 90], "b": [40, 100], "c": [50, 110]}


def test_each_relapse_takes_more_passes_until_the_device_has_settled():
    record = CheckRecord()

    def passes_to_return(now):
        assert record.judge("It is off.", now)
        return next(count for count in range(1, 100) if not record.judge("", now))

    assert [passes_to_return(now) for now in range(10)] == [1, 3, 5, 7, 9, 11, 13, 15, 15, 15]
    assert passes_to_return(1000) == 1


async def test_the_journal_never_keeps_a_claim_without_its_reset(tmp_path, monkeypatch):
    journal, done, began = ResetJournal(tmp_path), Reset(RESET_OUTCOME_DONE), time.time()
    await journal.add_claim("old")
    await journal.keep({"bed/a/lb0": "end"}, done)
    for days, is_kept in ((29, True), (31, False)):
        monkeypatch.setattr(time, "time", lambda days=days: began + timedelta(days=days).total_seconds())
        await journal.forget_claim("another")
        assert (await journal.has_claim("old"), await journal.find("bed/a/lb0", "end") == done) == (is_kept, is_kept)
    journal.close()
