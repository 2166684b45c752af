import pytest

from bedkeeper_simulation.proxy import proxy_to
from tests.support.gateway import running_gateway
from tests.support.jobs import PACE, RIG, Rig
from tests.support.lab import running_lab
from tests.support.waiting import wait_until


@pytest.fixture(scope="session")
def shared_rig(postgres):
    url = postgres.new_database()
    with (
        running_lab("--database-url", url, env=PACE) as lab,
        running_gateway(name="rig", wanted=RIG) as gateway,
        proxy_to(gateway.url) as proxy,
    ):
        lab.database_url = url
        lab.alice, lab.bob = lab.user("alice", features=["beds", "jobs", "upgrades"]), lab.user("bob")
        (lab.state / "secrets" / "rig-gateway").write_text(f"{gateway.key}\n")
        rig = Rig(lab, gateway, proxy)
        with rig.admin, rig.alice:
            lab.connected = lab.admin("gateway", "connect", "rig", proxy.url, "--approve", "install-build")
            assert lab.connected.returncode == 0, lab.connected.stderr
            yield rig


@pytest.fixture
def rig(shared_rig):
    """Its documents and devices are put back after each test, and its jobs and leases ended."""
    rig = shared_rig
    documents = {name: rig.admin.documents.get(name).content for name in ("beds", "rig-gateway")}
    files = {path: path.read_bytes() for path in rig.gateway.folder.glob("*.json")}
    rig.reset()
    yield rig
    rig.reset()
    for path, content in files.items():
        path.with_suffix(".new").write_bytes(content)
        path.with_suffix(".new").replace(path)
    rig.gateway.let_go()
    rig.close_jobs()
    rig.lab.release_everything()
    wait_until(lambda: not rig.gateway.caller()("lease_status")["bed_busy"])
    rig.pass_gateway_time(400)  # Ends a gateway lease that a lost release has left.
    for name, content in documents.items():
        rig.admin.documents.put(name, content)
