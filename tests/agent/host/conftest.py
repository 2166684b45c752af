"""One lab with a joined agent, for the tests that leave both running. Each publishes the manifest that it needs."""

import pytest

from tests.support.agent import lab_with_agent


@pytest.fixture(scope="session")
def shared_agent_lab(postgres):
    with lab_with_agent(postgres) as lab:
        yield lab


@pytest.fixture
def lab(shared_agent_lab):
    yield shared_agent_lab
    shared_agent_lab.await_recovery()
    shared_agent_lab.release_everything()
