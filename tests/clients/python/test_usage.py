"""The sums of `report usage`, and its CSV."""

import csv
from datetime import UTC, datetime, timedelta

import pytest

from bedkeeper.api.leases.v1 import lease_pb2 as api
from bedkeeper.cli.reports import csv_of
from bedkeeper.contract.usage import usage_of

START, HOUR = datetime(2026, 1, 1, tzinfo=UTC), timedelta(hours=1)
YIELDED, RESUMED = {"state": api.LEASE_STATE_SUSPENDED}, {"state": api.LEASE_STATE_ACTIVE}


def at(hour):
    return START + hour * HOUR


def ended(hour, cause=api.END_CAUSE_RELEASED):
    return {"state": api.LEASE_STATE_ENDED, "ending": api.Ending(cause=cause, ended_at=at(hour))}


def lease(holder, granted, *changes, keys=("bed/a/lb0",), **fields):
    fields = {"lease_id": f"{holder}{granted}{keys}", "holder": holder, "keys": keys} | RESUMED | fields
    events = []
    for hour, change in ((granted, {}), *changes):
        fields |= change
        events.append(api.Event(at=at(hour), lease=api.Lease(granted_at=at(granted), **fields)))
    return events


def hours(*histories, field="held"):
    found = usage_of(histories, ["A", "idle"], at(0), at(10))
    return {use.name: getattr(use, field) / HOUR for use in (*found.beds, *found.users)}


def test_only_time_inside_the_period_counts_and_an_expiry_counts_when_it_happened():
    expired = lease("ann", -5, (4, ended(2, api.END_CAUSE_EXPIRED)))
    before = lease("cy", -9, (1, ended(-6, api.END_CAUSE_EXPIRED)))
    assert hours(expired, before, lease("bo", 7)) == {"A": 5, "idle": 0, "ann": 2, "bo": 3}


def test_a_bed_that_is_shared_counts_once_and_a_user_adds_up_over_beds():
    other_device, other_bed = lease("bo", 2, (6, ended(6)), keys=["bed/a/psu"]), lease("ann", 0, keys=["bed/gone/x"])
    found = hours(lease("ann", 0, (4, ended(4))), other_device, other_bed, lease("cy", 0, keys=["lock/licence"]))
    assert found == {"A": 6, "gone": 10, "idle": 0, "ann": 14, "bo": 4}


def test_time_follows_a_transfer_and_a_yield_and_the_wait_stays_with_the_one_who_waited():
    held = lease("ann", 1, (2, {"holder": "bo"}), (3, YIELDED), (5, RESUMED), (8, ended(8)), queued_at=at(-2))
    work = lease("mia", 3, (5, ended(5)), purpose=api.PURPOSE_MAINTENANCE, queued_at=at(2.5))
    assert hours(held, work) == {"A": 7, "idle": 0, "ann": 1, "bo": 4, "mia": 2}
    assert hours(held, work, field="maintenance") == {"A": 2, "idle": 0, "ann": 0, "bo": 0, "mia": 2}
    assert hours(held, work, field="waited") == {"A": 3.5, "idle": 0, "ann": 3, "bo": 0, "mia": 0.5}
    assert hours(held, work, field="longest_wait")["A"] == 3


def test_a_grant_that_was_never_confirmed_and_a_wait_before_the_period_do_not_count():
    lapsed = lease("ann", 1, (2, ended(2, api.END_CAUSE_LAPSED)), state=api.LEASE_STATE_PROVISIONAL)
    assert hours(lapsed, lease("bo", 9, state=api.LEASE_STATE_PROVISIONAL)) == {"A": 0, "idle": 0}
    assert hours(lease("ann", -1, queued_at=at(-3)), field="waited")["ann"] == 0


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1", "@a", "\N{FULLWIDTH EQUALS SIGN}1", '=A1&",;"'])
def test_no_name_is_a_formula_in_a_spreadsheet(name):
    found = usage_of([lease(name, 5)], [name, "A", "Prüfstand;=1"], at(0), at(10))
    rows = {(row["name"], row["kind"]): row for row in csv.DictReader(csv_of(found).decode("utf-8-sig").splitlines())}
    assert rows.keys() == {("A", "bed"), (f"'{name}", "bed"), ("Prüfstand;=1", "bed"), (f"'{name}", "user")}
    assert (rows["A", "bed"]["held_s"], rows["A", "bed"]["utilisation"]) == ("18000.0", "0.5")
