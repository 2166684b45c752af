import pytest

from tests.support.gateway import running_gateway
from tests.support.waiting import wait_until


@pytest.fixture(scope="session")
def shared_gateway():
    with running_gateway() as gateway:
        yield gateway


@pytest.fixture
def gateway(shared_gateway):
    """Its devices, its configuration and its key are put back after each test."""
    kept = {path: path.read_bytes() for kind in ("*.json", "*.toml") for path in shared_gateway.folder.glob(kind)}
    yield shared_gateway
    for path, content in kept.items():
        path.write_bytes(content)
    shared_gateway.let_go()
    if shared_gateway.process.poll() is not None:
        shared_gateway.start()
    wait_until(lambda: not shared_gateway.caller()("lease_status")["bed_busy"])


@pytest.fixture
def caller(gateway):
    """With the gateway's lease."""
    caller = gateway.caller("alice/job").take_lease()
    yield caller
    caller.leased("lease_release")


@pytest.fixture
def starts(gateway):
    """How many runners have started during this test."""
    before = gateway.runner_starts()
    return lambda: gateway.runner_starts() - before
