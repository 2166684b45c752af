"""Fixtures for every test: real PostgreSQL."""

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
