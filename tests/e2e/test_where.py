"""`--where` through the command, the API, Python and the marker."""

import pytest

from bedkeeper import errors
from bedkeeper.bed_fit import BedRequest, shortfalls
from tests.support.booking import LAB
from tests.support.conditions import BEDS, ROWS
from tests.support.lab import BIN

SUITE = """
import pytest

@pytest.mark.parametrize("beds", [pytest.param(b, marks=pytest.mark.bed(where=w)) for w, b in {rows!r}.items()])
def test_row(bed, beds):
    assert bed.bed in beds

@pytest.mark.bed(where="rev!=v2")
def test_shared_first(module_bed):
    assert module_bed.bed == "c"

@pytest.mark.bed(where=["wifi"])
def test_shared_second(module_bed):
    assert module_bed.bed == "c"
"""


@pytest.fixture
def chosen_from(lab):
    with lab.admin.client() as admin:
        admin.documents.put("beds", BEDS)
        yield
        lab.release_everything()
        admin.documents.put("beds", LAB)


@pytest.mark.usefixtures("chosen_from")
def test_every_client_chooses_the_same_beds(alice, tmp_path):
    with alice.client() as lab:
        for where, beds in ROWS.items():
            assert "".join(sorted(row.bed for row in lab.search(where=where))) == beds, where
        with pytest.raises(errors.InvalidArgument, match="malformed at character 5") as malformed:
            lab.book(where="rev=>3")
        assert malformed.value.metadata["position"] == "5"
        with pytest.raises(errors.InvalidArgument, match="as text"):
            lab.book(where={"rev": "v2"})
        with pytest.raises(errors.NoMatchingBed, match="Did you mean 'wifi'"):
            lab.search(where="!wfii")
        # As a nested `exec`, or a test under one, judges the bed that is held already.
        held = lab.book("b")
        assert shortfalls(held, BedRequest(None, {"where": "!wifi"}), lab) == []
        with pytest.raises(errors.NoMatchingBed, match="Did you mean 'wifi'"):
            shortfalls(held, BedRequest(None, {"where": "!wfii"}), lab)
        lab.release(held)

    every_row_for_a = [word for where, beds in ROWS.items() if "a" in beds for word in ("--where", where)]
    booked = alice.json("book", "--need", "board", *every_row_for_a)
    assert (booked["bed"], [each["name"] for each in booked["devices"]]) == ("a", ["b2"])
    alice.ok("release", "a")
    every_row_for_b = [word for where, beds in ROWS.items() if "b" in beds for word in ("--where", where)]
    assert [row["bed"] for row in alice.json("search", *every_row_for_b)["beds"]] == ["b"]
    refused = alice("book", "--where", "rev=>3")
    assert (refused.returncode, malformed.value.message in refused.stderr) == (2, True)

    (tmp_path / "test_suite.py").write_text(SUITE.format(rows=ROWS))
    unneeded = (f"-pno:{name}" for name in ("anyio", "asyncio", "cacheprovider", "hypothesispytest", "xdist"))
    with alice.running(*unneeded, program=BIN / "pytest", cwd=tmp_path) as running:
        assert f"{len(ROWS) + 2} passed in" in running.communicate()[0]
