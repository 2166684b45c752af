"""What a holder leaves on real HAProxy is gone before the next one comes, however the lease ends and whatever dies."""

import asyncio
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from uuid import uuid4

import asyncpg
import pytest

from bedkeeper.api.leases.v1 import lease_pb2 as api
from bedkeeper.api.leases.v1.fitness_pb2 import HEALTH_HEALTHY
from bedkeeper.errors import Busy, OutcomeUnknown, Unavailable
from bedkeeper.holding.acquiring import acquire_bed
from bedkeeper.holding.dead_processes import identity_of
from bedkeeper.resources.options import acquire_of, heartbeat_tenure
from bedkeeper_agent.fitness.claim_work import _CHECKS, _RESETS
from tests.support.fitness import condition, why_unhealthy
from tests.support.lab import ended, paused
from tests.support.leasing import pass_time
from tests.support.logins import run_on, serve
from tests.support.real_bed import running_real_bed
from tests.support.waiting import wait_until

BED = "fit-bed"
# `step NAME` notes that it was reached, and waits for as long as the test holds it.
INSTALL = """
printf '%s\\n' '#!/bin/sh' 'echo $1 >> /run/steps; while [ -e /run/hold-$1 ]; do sleep 0.1; done' > /usr/sbin/step
chmod +x /usr/sbin/step; touch /run/steps; echo '/usr/sbin/step login' > /home/admin/.bash_profile
cp /etc/haproxy/haproxy.cfg /etc/haproxy/clean.cfg
"""
RESTORE = [
    "/usr/sbin/step reset",
    "test -e /run/stuck || ip -4 address flush dev eth0 secondary",
    "cp /etc/haproxy/clean.cfg /etc/haproxy/haproxy.cfg && lb-reload",
    # A reload returns before the old process has closed its listeners.
    "while ss -Htln | grep -q :8080; do sleep 0.05; done",
]
HEALTH = ["/usr/sbin/step health", "pidof haproxy"]
LITTER = """
ip address add {address}/26 dev eth0
printf 'frontend left\\n  bind {address}:8080\\n  default_backend web\\n' >> /etc/haproxy/haproxy.cfg && lb-reload
"""
LOOK = "ip -o address show; cat /etc/haproxy/haproxy.cfg; ss -Htln"


@pytest.fixture(scope="module")
def real_bed():
    with running_real_bed("lb0", "client0") as bed:
        for device in bed.devices.values():
            device.run(INSTALL)
        yield bed


class Story:
    def __init__(self, lab, bed, admin, alice, bob):
        self.lab, self.lb, self.client, self.admin, self.alice, self.bob = lab, *bed.devices.values(), admin, alice, bob

    def publish(self, **for_client):
        """Only lb0 has a reset by default, so that the step at which a test holds it is the whole bed's."""
        devices = [self.lb.entry(reset=RESTORE, health=HEALTH, check_time_limit="2m"), self.client.entry(**for_client)]
        serve(self.lab, [{"name": BED, "devices": devices}], {"lab-key": self.lb.bed.key.read_text()})

    def count(self, step, device=None):
        return (device or self.lb).run("cat /run/steps").split().count(step)

    def litter(self, booking):
        [self.address] = booking.addresses
        run_on(booking.login("lb0"), LITTER.format(address=self.address))
        assert self.is_littered()

    def use_and_litter(self, **options):
        self.litter(booking := self.alice.book(BED, addresses=1, **options))
        return booking

    def is_littered(self):
        seen = self.lb.run(LOOK)
        return f"{self.address}/" in seen or "8080" in seen

    @contextmanager
    def holding(self, step):
        """Gives a function that waits until the agent is held at that step."""
        before = self.count(step)
        self.lb.run(f"touch /run/hold-{step}")
        try:
            yield lambda: wait_until(lambda: self.count(step) > before, f"the {step}")
        finally:
            self.lb.run(f"rm /run/hold-{step}")

    def assert_not_handed_over(self):
        with pytest.raises(Busy):
            self.bob.book(BED, wait="0.2s")

    def assert_handed_over_clean(self):
        self.bob.book(BED, wait="1m")
        assert not self.is_littered()

    def await_logout(self):
        wait_until(lambda: not self.lb.run("pidof sshd; true").strip(), "the agent to log out")

    def await_clean(self):
        wait_until(
            lambda: not any(each.condition.HasField("cleaning_since") for each in self.admin.device_states(BED)),
            "the cleaning",
        )


@pytest.fixture
def story(lab, real_bed):
    with lab.admin.client() as admin, lab.alice.client() as alice, lab.bob.client() as bob:
        story = Story(lab, real_bed, admin, alice, bob)
        story.publish()
        admin.check(BED)
        yield story
        for lease in admin.leases.live():
            admin.leases.force_release(lease, "the test is over")
        story.await_clean()


def pass_two_hours(lab):
    async def run():
        sql = await asyncpg.connect(lab.database_url)
        await pass_time(sql, timedelta(hours=2))
        await sql.close()

    asyncio.run(run())


def book_for(client, process):
    """A heartbeat lease that nothing renews, of that process."""
    acquire = acquire_of(BED, {"addresses": 1})
    acquire.tenure.MergeFrom(heartbeat_tenure("1h", identity_of(process.pid), preempt=True))
    return acquire_bed(client._connection, acquire, "", None)


@pytest.mark.parametrize("cause", ["RELEASED", "FORCED", "EXPIRED", "RECLAIMED", "PREEMPTED"])
def test_however_a_lease_ends_the_first_in_line_gets_a_clean_bed(story, cause):
    admin, alice, bob = story.admin, story.alice, story.bob
    # Only a dead process's own user reclaims its lease.
    first, second = (alice, bob) if cause == "RECLAIMED" else (bob, alice)
    with ended(subprocess.Popen(["sleep", "600"])) as process, ThreadPoolExecutor() as threads, ExitStack() as stack:
        if cause == "RECLAIMED":
            story.litter(booking := book_for(alice, process))
        elif cause == "PREEMPTED":
            story.litter(booking := alice.hold(BED, ttl="3s", addresses=1))
        else:
            booking = story.use_and_litter(duration="1h")
        resets, waits = story.count("reset"), []
        for waiter in (first, second):
            waits.append(threads.submit(waiter.book, BED, wait="3h", request_id=(request_id := str(uuid4()))))
            stack.callback(lambda w=waiter, r=request_id, wait=waits[-1]: wait.done() or w.cancel(r))
            wait_until(lambda: len(list(admin.leases.queue())) == len(waits))
        with story.holding("reset") as reached:
            match cause:
                case "RELEASED":
                    alice.release(booking)
                case "FORCED":
                    admin.leases.force_release(booking, "overdue")
                case "EXPIRED":
                    pass_two_hours(story.lab)
                case "RECLAIMED":
                    process.kill()
                    process.wait()
                case "PREEMPTED":
                    work = threads.submit(admin.book, BED, maintenance=True)
                    wait_until(lambda: alice.leases.get(booking).HasField("hand_over"))
                    story.lab.alice.ok("lease", "yield", booking.lease_id)
                    maintenance = work.result()
                    assert story.is_littered(), "Maintenance gets the bed as it is."
                    assert story.count("reset") == resets
                    admin.release(maintenance)
            reached()
            assert len(list(admin.leases.queue())) == 2
        assert admin.leases.get(booking, mine=False).ending.cause == api.EndCause.Value(f"END_CAUSE_{cause}")
        next_booking = waits[0].result(60)
        assert not story.is_littered()
        assert (story.count("reset"), waits[1].done()) == (resets + 1, False)
        first.release(next_booking)
        waits[1].result(60)


@pytest.mark.long
def test_no_death_of_a_hub_service_hands_over_a_dirty_bed_or_repeats_its_reset(story):
    lab, resets = story.lab, story.count("reset")

    def kill_each(*more):
        # The other services take no part in a reset, so they die only once.
        for service in ("leases", "orchestrator", "inventory", *more):
            lab.kill(service)
            lab.await_recovery()
            wait_until(
                lambda: story.assert_not_handed_over() or True, "the hub", ignoring=(Unavailable, OutcomeUnknown)
            )

    story.use_and_litter()
    with story.holding("health") as checking:
        with story.holding("reset") as resetting:
            with story.holding("login") as logging_in:
                story.alice.release(BED)
                logging_in()
                kill_each()
            resetting()
            kill_each("identity", "dispatch", "gateway-adapter")
        checking()
        kill_each()
        lab.service("leases").suspend()
    story.await_logout()
    for service in ("orchestrator", "inventory", "leases"):
        lab.kill(service)
    lab.await_recovery()
    story.assert_handed_over_clean()
    assert story.count("reset") == resets + 1


@pytest.mark.parametrize("step", ["claim", "login", "health", "report"])
def test_an_agent_that_is_killed_before_or_after_a_reset_sends_it_once(story, step):
    agent, resets = story.lab.agent, story.count("reset")
    story.use_and_litter()
    if step == "claim":
        agent.kill()
        story.alice.release(BED)
    else:
        with ExitStack() as stack:
            with story.holding("health" if step == "report" else step) as reached:
                story.alice.release(BED)
                reached()
                if step == "report":
                    stack.enter_context(paused(story.lab.service("orchestrator")))
                else:
                    agent.kill()
            if step == "report":
                story.await_logout()
                agent.kill()
    try:
        if step != "report":  # That one may have been on its way.
            story.assert_not_handed_over()
    finally:
        agent.start()
    story.assert_handed_over_clean()
    assert story.count("reset") == resets + 1


@pytest.mark.parametrize("has_journal", [True, False], ids=["during the reset", "on a host with no record"])
def test_a_reset_whose_outcome_is_unknown_is_repeated_only_when_an_admin_asks(story, has_journal):
    agent, admin = story.lab.agent, story.admin
    story.use_and_litter()
    with story.holding("reset" if has_journal else "login") as reached:
        story.alice.release(BED)
        reached()
        agent.kill()
    for file in () if has_journal else agent.state.glob("resets.sqlite*"):
        file.unlink()
    agent.start()
    assert "is unknown" in wait_until(lambda: why_unhealthy(admin, BED))
    resets = story.count("reset")
    story.bob.check(BED)
    assert any("is unknown" in each.message for each in admin.connect_bed(BED).problems)
    with pytest.raises(Busy, match="is unknown"):
        story.bob.book(BED)
    assert (story.count("reset"), story.is_littered()) == (resets, True)
    admin.check(BED)
    story.assert_handed_over_clean()
    assert story.count("reset") == resets + 1


def test_a_reset_is_still_owed_to_a_device_that_was_off(story):
    story.use_and_litter()
    story.lb.power_off()
    story.alice.release(BED)
    assert "Cannot log in to lb0" in wait_until(lambda: why_unhealthy(story.admin, BED))
    # Its HAProxy could not start with a listener on an address that the power cut has taken away.
    story.lb.bed.on_switch(f"sed -i 's/{story.address}:/:/' {story.lb.bed.folder}/disks/lb0/etc/haproxy/haproxy.cfg")
    story.lb.power_on()
    story.lb.run("touch /run/steps")
    story.assert_handed_over_clean()
    assert story.count("reset") == 1


def test_a_reset_that_reboots_is_done_only_once_its_device_has_booted_anew(story):
    def reset_by(command, wait):
        story.publish(reset=["echo sent >> /home/admin/resets", command], reset_reboot_wait=wait)
        story.alice.release(story.alice.book(BED, wait="1m"))

    def assert_out_of_use(why):
        assert why in wait_until(lambda: why_unhealthy(story.admin, BED))
        story.assert_not_handed_over()
        story.publish()
        story.admin.check(BED)

    try:
        # The first cuts its session. The second answers, and the device stays up for a while, as under systemd.
        for sent, command in enumerate(["reboot; sleep 60", "(sleep 2; reboot) >/dev/null 2>&1 & true"], 1):
            boots = story.client.log.count("Booted")
            reset_by(command, "1m")
            booking = story.bob.book(BED, wait="1m")
            assert story.client.log.count("Booted") == boots + 1
            assert story.client.run("cat /home/admin/resets").count("sent") == sent
            story.publish()
            story.bob.release(booking)
            story.await_clean()
        reset_by("true", "1s")
        assert_out_of_use("client0 was not seen to reboot within 1 s")
        reset_by("false", "1m")
        assert_out_of_use("The reset of client0 failed at 'false'")
    finally:
        story.client.power_on()
        story.client.run("touch /run/steps")


def test_a_reset_that_outlasts_its_time_limit_is_stopped(story):
    story.publish(reset=["sleep 4321; true"], reset_time_limit="1s")
    story.alice.release(story.alice.book(BED, wait="1m"))
    assert "did not end within 1 s" in wait_until(lambda: why_unhealthy(story.admin, BED))
    assert "4321" not in story.client.run("cat /proc/[0-9]*/cmdline || true")
    story.publish()
    story.admin.check(BED)


def test_the_agent_counts_each_outcome_from_zero():
    for counter, outcomes in ((_CHECKS, {"passed", "failed"}), (_RESETS, {"done", "failed", "unknown"})):
        assert {each.labels["outcome"] for metric in counter.collect() for each in metric.samples} == outcomes


def test_an_address_that_a_reset_leaves_behind_is_not_handed_out(story):
    admin = story.admin
    story.use_and_litter()
    story.lb.run("touch /run/stuck")
    story.alice.release(BED)
    assert story.address in wait_until(lambda: why_unhealthy(admin, BED))
    story.assert_not_handed_over()
    repair = admin.book(BED, maintenance=True, addresses=1)
    assert repair.addresses != [story.address]
    story.lb.run("rm /run/stuck")
    admin.release(repair)
    story.await_clean()
    assert story.bob.book(BED, addresses=1).addresses == [story.address]
    assert not story.is_littered()


def test_only_a_leases_own_devices_are_reset_and_nothing_touches_a_bed_that_is_in_use(story):
    admin, alice, bob = story.admin, story.alice, story.bob

    def assert_left_alone():
        logins = story.count("login")
        admin.check(BED, wait="2s")
        assert story.count("login") == logins

    story.publish(reset=["/usr/sbin/step reset"])
    logins, resets = story.count("login"), story.count("reset", story.client)
    own = alice.book(need="load-balancer")
    bob.release(bob.book(need="client"))
    other = bob.book(need="client")
    assert (story.count("login"), story.count("reset", story.client)) == (logins, resets + 1)
    assert_left_alone()

    resets = story.count("reset")
    alice.leases.transfer(own, "bob")
    admin.freeze(BED, "smoke")
    for booking in (own, other):
        admin.leases.force_release(booking, "smoke")
    assert_left_alone()
    maintenance = admin.book(BED, maintenance=True, override="to look at it")
    admin.thaw(BED, "it was dust")
    assert_left_alone()
    admin.release(maintenance)
    bob.book(BED)
    assert (story.count("reset"), condition(admin, BED).health) == (resets + 1, HEALTH_HEALTHY)


def test_no_reset_is_sent_under_a_claim_that_an_admin_has_cleared(story):
    story.alice.book(BED)
    resets = story.count("reset")
    with ExitStack() as stack:
        with story.holding("login") as reached:
            story.alice.release(BED)
            reached()
            stack.enter_context(paused(story.lab.agent.process))
        story.admin.thaw(BED, "its host is dead", force=True)
        story.bob.book(BED)
    story.await_logout()
    assert story.count("reset") == resets
