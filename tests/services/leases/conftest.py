import pytest

from bedkeeper.api.identity.v1.identity_service_pb2 import FEATURE_BEDS, FEATURE_MAINTENANCE
from bedkeeper_common.callers import Service
from tests.support.hub import running_hub


@pytest.fixture
def settings():
    return {}


@pytest.fixture
async def hub(migrated_url, settings, request):
    async with running_hub(migrated_url, Service.LEASES, **{"database_connections": 96} | settings) as hub:
        yield hub
        # Whatever a test did, the tables must equal what the events give.
        if "damages_the_tables" not in request.fixturenames:
            audit = await hub.admin.leases.AuditLeases()
            assert not audit.differing_keys
            assert not audit.differing_lease_ids


@pytest.fixture
def damages_the_tables():
    """Turns the closing audit off."""


@pytest.fixture
async def mia(hub):
    """A maintainer."""
    return await hub.add_user("mia", features=[FEATURE_BEDS, FEATURE_MAINTENANCE])


@pytest.fixture
async def dispatch(hub, alice):
    return await hub.service(Service.DISPATCH, alice)


@pytest.fixture
async def agent(hub, alice):
    """The orchestrator, acting for alice."""
    return await hub.service(Service.ORCHESTRATOR, alice)
