"""The `bed` fixture and marker. Until a test uses one, nothing else of Bedkeeper is imported."""

from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from bedkeeper.bookings import Booking
    from bedkeeper.pytest_plugin.keeper import Keeper

_KEEPER: "pytest.StashKey[Keeper]" = pytest.StashKey()
# Why the phase that is running must fail, whatever the test's marks say.
_FAILURE: pytest.StashKey[str] = pytest.StashKey()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("bedkeeper").addoption(
        "--bed-wait", default="10m", metavar="DURATION", help="How long a test waits for a bed. Default: 10m."
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "bed(name, need=, build=, labels=, addresses=, wait=): hold a bed for the test")


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    for item in items:
        if isinstance(item, pytest.Function) and item.get_closest_marker("bed") and "bed" not in item.fixturenames:
            item.fixturenames.insert(0, "bed")


@pytest.fixture
def bed(request: pytest.FixtureRequest) -> "Booking":
    """A bed that meets the test's `bed` marker, held until the test and its fixtures have finished."""
    from bedkeeper.errors import BedkeeperError
    from bedkeeper.pytest_plugin.keeper import Keeper

    config, item = request.config, request.node
    if _KEEPER not in config.stash:
        config.stash[_KEEPER] = Keeper(config)
        config.add_cleanup(config.stash[_KEEPER].close)
    try:
        held = config.stash[_KEEPER].begin(item)
    except BedkeeperError as error:
        item.stash[_FAILURE] = f"No bed for this test. {error.reason}: {error.message}"
    else:
        item.user_properties += [("bed", held.bed), ("build", ", ".join(held.build.builds)), ("run_id", held.run_id)]
        return held
    pytest.fail(item.stash[_FAILURE], pytrace=False)


@pytest.hookimpl(hookwrapper=True, tryfirst=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, Any, None]:
    yield
    if (keeper := item.config.stash.get(_KEEPER, None)) and (failure := keeper.loss_during(item)):
        item.stash[_FAILURE] = failure


@pytest.hookimpl(hookwrapper=True, tryfirst=True)
def pytest_runtest_teardown(item: pytest.Item, nextitem: pytest.Item | None) -> Generator[None, Any, None]:
    yield
    if (keeper := item.config.stash.get(_KEEPER, None)) and (failure := keeper.end(item, nextitem)):
        item.stash[_FAILURE] = failure


@pytest.hookimpl(hookwrapper=True, tryfirst=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, Any, None]:
    """Outermost, so that xfail cannot take a lost bed for the failure that it expects."""
    report = (yield).get_result()
    if _FAILURE in item.stash:
        failure = item.stash[_FAILURE]
        del item.stash[_FAILURE]
        own = report.longreprtext if report.failed and failure not in report.longreprtext else ""
        report.outcome, report.longrepr = "failed", f"{failure}\n\n{own}".strip()
        vars(report).pop("wasxfail", None)
