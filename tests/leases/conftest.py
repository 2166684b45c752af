import pytest

from bedkeeper_common.callers import Service
from tests.support.hub import running_hub


@pytest.fixture
def settings():
    return {}


@pytest.fixture
async def hub(database_url, settings):
    async with running_hub(database_url, Service.LEASES, database_connections=24, **settings) as hub:
        yield hub


@pytest.fixture
async def agent(hub, alice):
    """The orchestrator, acting for alice."""
    return await hub.service(Service.ORCHESTRATOR, alice)
