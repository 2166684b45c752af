"""The `bed` fixtures and marker. Until a test uses one, nothing else of Bedkeeper is imported.

pytest loads this wherever the client is installed, so it uses nothing that pytest 6 lacks, such as the stash.
"""

from __future__ import annotations

from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from bedkeeper.bookings import Booking
    from bedkeeper.pytest_plugin.bed_provider import BedProvider

# The fixtures that keep one bed for many tests, widest first.
SHARED_FIXTURES: dict[str, type[pytest.Collector]] = {
    "session_bed": pytest.Session,
    "module_bed": pytest.Module,
    "class_bed": pytest.Class,
}

_providers: dict[pytest.Config, BedProvider] = {}
# Why the phase that is running must fail, whatever the test's marks say.
_failures: dict[pytest.Item, str] = {}


def shared_scope_of(test: pytest.Item) -> type[pytest.Collector] | None:
    """That of the widest of these fixtures that the test uses. A suite may have its own of the same name."""
    if not isinstance(test, pytest.Function):
        return None
    for name, scope in SHARED_FIXTURES.items():
        for definition in reversed(test._fixtureinfo.name2fixturedefs.get(name, ())):
            if definition.func.__module__ == __name__:
                return scope
            if name not in definition.argnames:
                break
    return None


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("bedkeeper").addoption(
        "--bed-wait", default="10m", metavar="DURATION", help="How long a test waits for a bed. Default: 10m."
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "bed(name, need=, build=, labels=, where=, addresses=, wait=): hold a bed for the test"
    )


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    for item in items:
        if not isinstance(item, pytest.Function):
            continue
        # `bed` goes first, so that the bed is held and judged before a wider fixture does anything to it.
        if shared_scope_of(item) or (item.get_closest_marker("bed") and "bed" not in item.fixturenames):
            # A new list, since the parameters of one function share theirs.
            item.fixturenames = ["bed", *(name for name in item.fixturenames if name != "bed")]


@pytest.fixture
def bed(request: pytest.FixtureRequest) -> Booking:
    """A bed that meets the test's `bed` markers, held until the test and its fixtures have finished."""
    from bedkeeper.errors import BedkeeperError
    from bedkeeper.pytest_plugin.bed_provider import BedProvider

    config, item = request.config, request.node
    if config not in _providers:
        _providers[config] = BedProvider(config)
        config.add_cleanup(lambda: _providers.pop(config).close())
    try:
        held = _providers[config].begin(item)
    except BedkeeperError as error:
        _failures[item] = f"No bed for this test. {error.reason}: {error.message}"
    else:
        item.user_properties += [("bed", held.bed), ("build", ", ".join(held.build.builds)), ("run_id", held.run_id)]
        return held
    pytest.fail(_failures[item], pytrace=False)


@pytest.fixture(scope="class")
def class_bed(request: pytest.FixtureRequest) -> Booking:
    """One bed for the tests of a class, for a fixture that prepares it once."""
    return _share(request)


@pytest.fixture(scope="module")
def module_bed(request: pytest.FixtureRequest) -> Booking:
    """One bed for the tests of a module, for a fixture that prepares it once."""
    return _share(request)


@pytest.fixture(scope="session")
def session_bed(request: pytest.FixtureRequest) -> Booking:
    """One bed for the tests of the session, for a fixture that prepares it once."""
    return _share(request)


def _share(request: pytest.FixtureRequest) -> Booking:
    provider = _providers.get(request.config)
    if provider is None or (shared := provider.share()) is None:
        pytest.fail(f"Name {request.fixturename} as an argument, so that each test on it is guarded.", pytrace=False)
    request.addfinalizer(provider.unshare)
    return shared


@pytest.hookimpl(hookwrapper=True, tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> Generator[None, Any, None]:
    yield
    if provider := _providers.get(item.config):
        provider.interrupter.disarm()


@pytest.hookimpl(hookwrapper=True, tryfirst=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, Any, None]:
    if provider := _providers.get(item.config):
        provider.guard(item)
    yield
    if provider := _providers.get(item.config):
        provider.interrupter.disarm()
        if failure := provider.loss_during(item):
            _failures[item] = failure


@pytest.hookimpl(hookwrapper=True, tryfirst=True)
def pytest_runtest_teardown(item: pytest.Item, nextitem: pytest.Item | None) -> Generator[None, Any, None]:
    yield
    if (provider := _providers.get(item.config)) and (failure := provider.end(item, nextitem)):
        _failures[item] = failure


@pytest.hookimpl(hookwrapper=True, tryfirst=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, Any, None]:
    """Outermost, so that xfail cannot take a lost bed for the failure that it expects."""
    report = (yield).get_result()
    if failure := _failures.pop(item, ""):
        own = report.longreprtext if report.failed and failure not in report.longreprtext else ""
        report.outcome, report.longrepr = "failed", f"{failure}\n\n{own}".strip()
        vars(report).pop("wasxfail", None)
