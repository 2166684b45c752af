"""Beds whose devices are off, hang or flap leave the lab's choice, and return by themselves."""

from types import SimpleNamespace

import pytest

from bedkeeper.api.leases.v1 import lease_pb2 as api
from bedkeeper.api.leases.v1.fitness_pb2 import HEALTH_HEALTHY, HEALTH_UNSPECIFIED
from bedkeeper.errors import Busy
from bedkeeper_agent.secret_store import SecretStore
from tests.support.agent import running_agent
from tests.support.booking import manifest_of
from tests.support.fitness import await_checks, condition, why_unhealthy
from tests.support.lab import read_until
from tests.support.logins import entry_of, give_access
from tests.support.openssh import running_sshd
from tests.support.real_bed import running_real_bed
from tests.support.waiting import wait_until

AGENT = "rack-health"
RUNNER = {"env": {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}}


@pytest.fixture(scope="module")
def rack(shared_agent_lab):
    env = {"BEDKEEPER_CHECK_INTERVAL": "1s"}
    with running_agent(shared_agent_lab, AGENT, env=env) as agent, running_sshd() as one, running_sshd() as other:
        yield SimpleNamespace(agent=agent, one=one, other=other)


@pytest.fixture
def admin(lab):
    with lab.admin.client() as client:
        yield client
        for lease in client.leases.live():
            client.leases.force_release(lease, "the test is over")
        client.documents.put("beds", manifest_of({"name": "unserved", "devices": [{"name": "a", "type": "client"}]}))


def serve(admin, rack, secrets, **devices):
    """Each is the lb0 of a bed. One more bed, `good`, stays healthy."""
    devices["good"] = entry_of(rack.other) | {"ssh": entry_of(rack.other)["ssh"] | {"secret": "other-key"}}
    beds = [{"name": name, "agent": AGENT, "devices": [each]} for name, each in devices.items()]
    give_access(rack.agent, beds, secrets | {"other-key": rack.other.key.read_text()})
    admin.documents.put("beds", manifest_of(*beds))
    for name in devices:
        wait_until(lambda name=name: condition(admin, name).health == HEALTH_HEALTHY, f"{name} to be checked")


def changes_of_health(admin, bed):
    kinds = [each.kind for each in admin.leases.history(key_prefix=f"bed/{bed}/")]
    return kinds.count(api.EVENT_KIND_UNHEALTHY), kinds.count(api.EVENT_KIND_RETURNED)


def test_a_device_that_is_off_or_hangs_takes_its_bed_out_of_use_until_it_is_back(lab, admin, rack):
    with running_real_bed("lb0") as bed, lab.alice.client() as alice:
        lb = bed["lb0"]
        serve(admin, rack, {"lab-key": bed.key.read_text()}, ailing=lb.entry(check_time_limit="3s"))
        for fail, why in ((lb.power_off, "Cannot log in to lb0"), (lb.hang, "lb0 did not answer")):
            fail()
            wait_until(lambda why=why: why in why_unhealthy(admin, "ailing"), why)
            for _ in range(2):
                alice.release(chosen := alice.book(need="load-balancer"))
                assert chosen.bed == "good"
            with pytest.raises(Busy, match=f"ailing.*{why}"):
                alice.book("ailing")
            with lab.bob.running("book", "ailing", "--wait", "2m") as waiter:
                assert "ailing" in read_until(waiter, why)
                lb.power_off()
                lb.power_on()
                assert waiter.wait() == 0
            lab.bob.ok("release", "ailing")


def test_one_missed_check_changes_nothing_and_a_bed_that_flaps_must_prove_itself(lab, admin, rack):
    home = rack.one.home
    # Each check takes the first of these, and passes if there is none.
    health = ["echo >> checks", 'next=$(head -1 script); sed -i 1d script; echo $next; [ "$next" != fail ]']

    def play(*script):
        (home / "script").write_text("".join(f"{each}\n" for each in script))
        wait_until(lambda: not (home / "script").read_text(), "the checks")

    (home / "script").touch()
    serve(admin, rack, {"lab-key": rack.one.key.read_text()}, flapping=entry_of(rack.one, health=health))
    play("fail", "pass", "pass")
    lab.kill("orchestrator")
    lab.await_recovery()
    await_checks(admin, "flapping", 1)
    assert changes_of_health(admin, "flapping") == changes_of_health(admin, "good") == (0, 0)
    assert not list(admin.leases.history(key_prefix="bed/flapping/")), "A check that changes nothing is in no history."

    play("fail", "fail", "pass", "fail", "fail", "pass", "fail", "pass")
    assert "must pass 3 checks in a row" in why_unhealthy(admin, "flapping")
    wait_until(lambda: not why_unhealthy(admin, "flapping"))
    assert changes_of_health(admin, "flapping") == (2, 2)


def test_a_reset_that_always_fails_is_sent_once_and_shows_no_secret(lab, admin, rack):
    key = rack.one.key.read_text()
    (rack.one.home / "leak").write_text(f"no space for {key.splitlines()[1]}\n")
    reset = ["echo >> resets; cat leak; false", "echo >> resets"]
    serve(admin, rack, {"lab-key": key}, broken=entry_of(rack.one, reset=reset))
    with lab.alice.client() as alice:
        alice.release(alice.book("broken"))
        reason = wait_until(lambda: why_unhealthy(admin, "broken"))
        assert "The reset of lb0 failed at 'echo >> resets; cat leak; false': no space for ***." in reason
        await_checks(admin, "broken", 2)
        assert alice.book(need="load-balancer").bed == "good"
    assert (why_unhealthy(admin, "broken"), (rack.one.home / "resets").read_text()) == (reason, "\n")


def test_bed_connect_leaves_the_health_known(lab, admin, rack):
    """On the agent that checks no idle bed."""
    SecretStore(lab.agent.state).put("lab-key", rack.one.key.read_text())
    device = entry_of(rack.one, health=["test -e ready"])
    admin.documents.put("beds", manifest_of({"name": "new", "agent": "rack-1", "devices": [device], "runner": RUNNER}))
    assert condition(admin, "new").health == HEALTH_UNSPECIFIED
    [problem] = admin.connect_bed("new").problems
    assert problem.message == "It is unhealthy. lb0 failed the health command 'test -e ready'."
    (rack.one.home / "ready").touch()
    assert admin.connect_bed("new").connected
    assert condition(admin, "new").health == HEALTH_HEALTHY
