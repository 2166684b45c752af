"""One lab for the tests that leave it running. Its leases are ended after each test."""

import asyncpg
import pytest

from tests.support.lab import running_lab


@pytest.fixture(scope="session")
def shared_lab(postgres):
    url = postgres.new_database()
    with running_lab("--database-url", url) as lab:
        lab.database_url = url
        lab.alice, lab.bob = lab.user("alice"), lab.user("bob")
        lab.mia = lab.user("mia", features=["beds", "maintenance"])
        yield lab


@pytest.fixture(scope="session")
def shared_private_lab():
    """For tests that kill its PostgreSQL or its launcher."""
    with running_lab() as lab:
        yield lab


@pytest.fixture
def lab(shared_lab):
    yield shared_lab
    shared_lab.await_recovery()
    shared_lab.release_everything()


@pytest.fixture
def alice(lab):
    return lab.alice


@pytest.fixture
def bob(lab):
    return lab.bob


@pytest.fixture
def mia(lab):
    """A maintainer."""
    return lab.mia


@pytest.fixture
async def sql(lab):
    connection = await asyncpg.connect(lab.database_url)
    yield connection
    await connection.close()
