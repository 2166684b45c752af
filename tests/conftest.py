"""Fixtures for every test: real PostgreSQL, and users of the `hub` that a folder or a file defines."""

from pathlib import Path

import pytest

from bedkeeper.transport.program_setup import collect_garbage_less_often, turn_off_grpc_fork_handlers
from bedkeeper_common.callers import Service
from bedkeeper_common.database import connect
from bedkeeper_common.migrations import migrate
from bedkeeper_common.settings import DatabaseSettings
from tests.support.compose import running_compose
from tests.support.leasing import set_time_slice
from tests.support.postgres import running_postgres
from tests.support.reused_database import ReusedDatabase

collect_garbage_less_often()
turn_off_grpc_fork_handlers()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share a lab or a gateway go to one worker, so that it is started once.

    They and the long tests go first, so that the workers end together.
    """
    turns = {}
    for item in items:
        shared = [name for name in item.fixturenames if name.startswith("shared_")]
        item.add_marker(pytest.mark.xdist_group(shared[0] if shared else item.path.stem))
        turns[item] = (not shared, not item.get_closest_marker("long"))
        if _needs_whole_lab(item):
            item.add_marker(pytest.mark.whole_lab)
    items.sort(key=turns.get)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item, nextitem):
    """Stops a shared lab after its group's last test. Left idle, they would together use a tenth of the machine."""
    request = item._request
    yield
    if nextitem and nextitem.get_closest_marker("xdist_group") != item.get_closest_marker("xdist_group"):
        for name, definitions in item._fixtureinfo.name2fixturedefs.items():
            if name.startswith("shared_") and name not in nextitem.fixturenames:
                definitions[-1].finish(request)


def _needs_whole_lab(item):
    """`make quick` leaves these out. A test that starts a lab or a gateway itself carries the marker already."""
    return (
        item.path.is_relative_to(Path(__file__).parent / "e2e")
        or item.get_closest_marker("long") is not None
        or any(name.startswith("shared_") or name in ("browser", "isolated") for name in item.fixturenames)
    )


@pytest.fixture(scope="session")
def postgres():
    with running_postgres() as server:
        yield server


@pytest.fixture
def database_url(postgres):
    """A new, empty database."""
    url = postgres.new_database()
    yield url
    postgres.drop_database(url)


@pytest.fixture(scope="session")
async def migrated_template(postgres):
    url = postgres.new_database()
    for service in (Service.IDENTITY, Service.INVENTORY, Service.LEASES, Service.ORCHESTRATOR, Service.DISPATCH):
        async with connect(DatabaseSettings(database_url=url), service) as database:
            await migrate(database, f"bedkeeper_{service}")
            if service == Service.LEASES:
                async with database.writing() as sql:  # Or a slow machine would split work that tests expect whole.
                    await set_time_slice(sql, "1 hour")
    return url


@pytest.fixture(scope="session")
async def reused_database(postgres, migrated_template):
    database = ReusedDatabase(postgres, migrated_template)
    yield database
    database.drop()


@pytest.fixture
async def migrated_url(postgres, migrated_template, reused_database, request):
    """A database with empty tables."""
    if request.node.get_closest_marker("new_database"):
        url = postgres.new_database(like=migrated_template)
        yield url
        postgres.drop_database(url)
    else:
        async with reused_database.lent() as url:
            yield url


@pytest.fixture
async def alice(hub):
    return await hub.add_user("alice")


@pytest.fixture
async def bob(hub):
    return await hub.add_user("bob")


@pytest.fixture
async def sql(hub):
    return await hub.sql()


@pytest.fixture(scope="session")
def shared_compose():
    with running_compose() as lab:
        yield lab


@pytest.fixture
def compose(shared_compose):
    """The Compose file's hub. Its jobs and leases are ended after each test."""
    yield shared_compose
    with shared_compose.admin.client() as admin:
        for job in admin.jobs.all(only_open=True):
            if job.HasField("doubt"):
                admin.jobs.wait(admin.jobs.dispose(job, "the test is over", force=True))
    shared_compose.release_everything()
