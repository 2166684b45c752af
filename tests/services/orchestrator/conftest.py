import pytest

from bedkeeper_common.callers import Service
from tests.support.booking import LAB, publish
from tests.support.hub import running_hub


@pytest.fixture
async def hub(migrated_url):
    """Every hub service, with the sample lab published."""
    services = (Service.LEASES, Service.INVENTORY, Service.ORCHESTRATOR)
    async with running_hub(migrated_url, *services, database_connections=96) as hub:
        await publish(hub, LAB)
        yield hub
