"""The asyncio client must keep up with the blocking one."""

import inspect
import re
from pathlib import Path

import pytest

import bedkeeper
from bedkeeper import aio
from bedkeeper.aio.forms import AsyncForm
from bedkeeper.resources.instruments import Instrument

RESULTS = {
    aio.Booking: bedkeeper.Booking,
    aio.HeldBed: bedkeeper.HeldBed,
    aio.Holding: bedkeeper.Holding,
    aio.Instrument: Instrument,
}
LAB = aio.Client("127.0.0.1:1", "token")
RESOURCES = {name: each for name, each in vars(LAB._blocking).items() if not name.startswith("_")}


def methods_of(blocking):
    return {name: each for name, each in inspect.getmembers(blocking, inspect.isfunction) if not name.startswith("_")}


def assert_has_every_call(form, blocking):
    for name, method in methods_of(blocking).items():
        where = f"{blocking.__name__}.{name}"
        assert hasattr(form, name), f"{where} has no async form. Add it in bedkeeper/aio."
        call, gives = getattr(form, name), str(inspect.unwrap(method).__annotations__["return"])
        assert inspect.unwrap(call).__name__ == name, where
        is_block = inspect.isgeneratorfunction(inspect.unwrap(method)) and "Iterator[None]" in gives
        if not is_block:
            assert inspect.isasyncgenfunction(call) == bool(re.search("Iterator|Generator", gives)), where
        for result in RESULTS:
            if re.search(rf"(?<!pb2\.)\b{result.__name__}\b", gives):
                made = inspect.getclosurevars(call).nonlocals
                made = inspect.getclosurevars(made["start"]).nonlocals if "start" in made else made
                assert made.get("form") is result, f"{where} would give a blocking {result.__name__}."


@pytest.mark.parametrize(("form", "blocking"), [(aio.Client, bedkeeper.Client), *RESULTS.items()])
def test_every_call_has_an_async_form(form, blocking):
    assert_has_every_call(form, blocking)


@pytest.mark.parametrize("name", RESOURCES)
def test_every_resource_has_an_async_form(name):
    assert isinstance(getattr(LAB, name), AsyncForm), f"Add {name} to bedkeeper.aio.Client."
    assert_has_every_call(type(getattr(LAB, name)), type(RESOURCES[name]))


def test_no_call_waits_where_a_cancellation_cannot_reach_it():
    package = Path(bedkeeper.__file__).parent
    files = [package / "client.py", *package.glob("resources/*.py"), *package.glob("transport/*.py")]
    files += [package / "holding" / name for name in ("acquiring.py", "held_lease.py", "held_bed.py")]
    assert [each.name for each in files if re.search(r"time\.sleep\(|\.wait_for\(", each.read_text())] == [
        "cancellation.py"
    ]
