"""Fixtures for every test: real PostgreSQL, and users of the `hub` that a folder or a file defines."""

import pytest

from tests.support.postgres import running_postgres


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


@pytest.fixture
async def alice(hub):
    return await hub.add_user("alice")


@pytest.fixture
async def bob(hub):
    return await hub.add_user("bob")


@pytest.fixture
async def sql(hub):
    return await hub.sql()
