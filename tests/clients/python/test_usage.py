"""The CSV of `report usage`."""

import csv
from datetime import timedelta

import pytest

from bedkeeper.api.leases.v1.lease_service_pb2 import GetUsageResponse
from bedkeeper.cli.reports import csv_of
from bedkeeper.contract.usage import usage_of


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1", "@a", "\N{FULLWIDTH EQUALS SIGN}1", '=A1&",;"'])
def test_no_name_is_a_formula_in_a_spreadsheet(name):
    used = {"name": "a", "held": timedelta(hours=5), "utilisation": 0.5}
    found = usage_of(GetUsageResponse(beds=[used], users=[used | {"name": name}]), [name, "A", "Prüfstand;=1"])
    rows = {(row["name"], row["kind"]): row for row in csv.DictReader(csv_of(found).decode("utf-8-sig").splitlines())}
    assert rows.keys() == {("A", "bed"), (f"'{name}", "bed"), ("Prüfstand;=1", "bed"), (f"'{name}", "user")}
    assert (rows["A", "bed"]["held_s"], rows["A", "bed"]["utilisation"]) == ("18000.0", "0.5")
