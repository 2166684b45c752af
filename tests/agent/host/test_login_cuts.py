"""A login ends with its lease, by the device's own log."""

import asyncio
import re
import sqlite3
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from datetime import timedelta

import asyncpg
import asyncssh
import paramiko
import psutil
import pytest

from bedkeeper.cli.openssh import host_block
from bedkeeper.errors import Busy
from tests.support.booking import manifest_of
from tests.support.lab import ended, is_gone, paused
from tests.support.leasing import pass_time
from tests.support.logins import entry_of, run_on, serve
from tests.support.openssh import running_sshd
from tests.support.tools import tool
from tests.support.waiting import wait_until

BED = "cut-bed"
# It reads slowly and ignores SIGTERM, so megabytes of the holder's are waiting at each hop when the cut comes.
LOGGER = "trap '' TERM HUP; echo $$; while read line; do echo $line >> log; sleep 0.01; done"
# It neither reads nor prints, so no closed pipe ends it.
LOOP = "trap '' TERM HUP; echo $$; for i in $(seq 1200); do echo old >> log; sleep 0.1; done"


@pytest.fixture(scope="module")
def sshd():
    with running_sshd() as device:
        yield device


def usernames(agent):
    with closing(sqlite3.connect(agent.state / "logins.sqlite")) as database:
        return [name for (name,) in database.execute("SELECT username FROM accounts")]


async def pass_two_hours(database_url):
    sql = await asyncpg.connect(database_url)
    await pass_time(sql, timedelta(hours=2))
    await sql.close()


class Story:
    def __init__(self, sshd, folder, database_url, admin, alice, bob):
        self.database_url = database_url
        self.log, self.folder, self.admin, self.alice, self.bob = sshd.home / "log", folder, admin, alice, bob

    @contextmanager
    def typing(self, holder=None):
        """Gives real `ssh`, which sends to the device's log without end."""
        self.log.unlink(missing_ok=True)
        self.login = (holder or self.alice).logins.ssh(f"{BED}/lb0")
        (config := self.folder / "config").write_text(host_block("lb0", self.login, self.folder / "lb0"))
        self.ssh = [tool("ssh"), "-F", config, "lb0"]
        piped = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with (
            ended(subprocess.Popen(["yes", "old"], stdout=subprocess.PIPE)) as source,
            ended(subprocess.Popen([*self.ssh, LOGGER], stdin=source.stdout, **piped)) as self.session,
        ):
            self.command = psutil.Process(int(self.session.stdout.readline()))
            wait_until(self.log.exists)
            try:
                yield
            finally:
                if not is_gone(self.command):
                    self.command.kill()

    @contextmanager
    def looping(self, *, terminal=False):
        """Gives paramiko's connection and channel, with a command that ignores both of them."""
        self.login = login = self.alice.logins.ssh(f"{BED}/lb0")
        with closing(paramiko.Transport((login.host, login.port))) as connection:
            connection.connect(username=login.username, password=login.password)
            channel = connection.open_session()
            if terminal:
                channel.get_pty()
            channel.exec_command(LOOP)
            self.command = psutil.Process(int(channel.makefile().readline()))
            try:
                yield connection, channel
            finally:
                if not is_gone(self.command):
                    self.command.kill()

    def freezes(self):
        return [each.reason for state in self.admin.leases.key_states(f"bed/{BED}/") for each in state.freezes]

    def next_holder_begins(self):
        with self.log.open("a") as log:
            log.write("new\n")

    def assert_cut(self, why):
        assert why in self.session.stderr.read()
        assert self.session.wait() == 255
        wait_until(lambda: is_gone(self.command), "the command to be stopped")
        again = subprocess.run([*self.ssh, "true"], capture_output=True, text=True, stdin=subprocess.DEVNULL)
        assert (again.returncode, "Permission denied" in again.stderr, "bedkeeper: " in again.stderr) == (255, 1, 1)
        with pytest.raises(asyncssh.PermissionDenied):
            run_on(self.login, "true")

    def assert_nothing_came_late(self):
        assert self.log.read_text().endswith("old\nnew\n")


@pytest.fixture
def story(lab, sshd, tmp_path):
    serve(lab, [{"name": BED, "devices": [entry_of(sshd)]}], {"lab-key": sshd.key.read_text()})
    with lab.admin.client() as admin, lab.alice.client() as alice, lab.bob.client() as bob:
        yield Story(sshd, tmp_path, lab.database_url, admin, alice, bob)


@pytest.mark.parametrize(
    ("end", "why"),
    [
        (lambda story: story.alice.release(BED), "was released"),
        (lambda story: story.admin.leases.force_release(BED, "overdue"), "forced out by admin (overdue)"),
        (lambda story: asyncio.run(pass_two_hours(story.database_url)), "expired"),
    ],
    ids=["release", "force", "expiry"],
)
def test_the_next_grant_finds_the_old_holder_stopped(story, end, why):
    story.alice.book(BED, duration="1h")
    with story.typing(), ThreadPoolExecutor() as threads:
        waiter = threads.submit(lambda: (story.bob.book(BED, wait="3h"), story.next_holder_begins()))
        wait_until(lambda: list(story.admin.leases.queue()))
        end(story)
        booking, _ = waiter.result()
        story.assert_cut(why)
        story.assert_nothing_came_late()
    refused = subprocess.run([*story.ssh, "true"], capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert "Stop using its devices" in refused.stderr
    assert run_on(booking.login("lb0"), "echo in") == "in\n"


def test_a_transfer_waits_for_the_cut_and_the_login_does_not_go_with_the_lease(story):
    story.alice.book(BED)
    with story.typing():
        story.alice.leases.transfer(BED, "bob")
        story.next_holder_begins()
        story.assert_cut("transferred")
        story.assert_nothing_came_late()
    assert run_on(story.bob.logins.ssh(f"{BED}/lb0"), "echo in") == "in\n"


def test_a_login_stays_dead_when_its_lease_comes_back_even_if_the_agent_saw_neither_transfer(lab, story):
    saved = story.alice.book(BED).login("lb0")
    lab.agent.stop()
    try:
        story.alice.leases.transfer(BED, "bob")
        story.bob.leases.transfer(BED, "alice")
    finally:
        lab.agent.start()
    assert run_on(story.alice.logins.ssh(f"{BED}/lb0"), "echo in") == "in\n"
    with pytest.raises(asyncssh.PermissionDenied):
        run_on(saved, "true")
    audit = story.admin.leases.audit()
    assert not audit.differing_lease_ids


@pytest.mark.parametrize("terminal", [False, True])
def test_a_command_is_stopped_when_its_channel_or_its_connection_goes(story, terminal):
    story.alice.book(BED)
    with story.looping(terminal=terminal) as (_, channel):
        channel.close()
        wait_until(lambda: is_gone(story.command), "the command to be stopped")
    with story.looping(terminal=terminal) as (connection, _):
        connection.close()
        story.alice.release(BED)
        story.bob.book(BED, wait="1m")
        assert is_gone(story.command)


def test_a_closed_channel_delivers_its_input_and_leaves_a_detached_command_running(story, sshd):
    story.alice.book(BED)
    with story.looping() as (connection, _):
        detached = psutil.Process(int(run_on(story.login, "nohup sleep 120 >/dev/null 2>&1 & echo $!")))
        copy = connection.open_session()
        copy.exec_command("cat > part && mv part copy")
        copy.sendall(bytes(5_000_000))
        copy.close()
        wait_until((sshd.home / "copy").exists)
        assert (sshd.home / "copy").stat().st_size == 5_000_000
        story.alice.release(BED)
        story.bob.book(BED, wait="1m")
    assert not is_gone(detached)
    detached.kill()


def test_a_rename_that_a_session_is_in_the_way_of_says_so(story, sshd):
    renamed = manifest_of({"name": BED, "agent": "rack-1", "devices": [entry_of(sshd, "lb1")]})
    story.alice.book(BED)
    with story.looping(), pytest.raises(Busy, match=r"lb0 has a session open through the agent rack-1.*been closed"):
        story.admin.documents.put("beds", renamed)
    wait_until(lambda: story.admin.documents.put("beds", renamed), "the rename", ignoring=Busy)


@pytest.mark.parametrize("why", ["yielded", "pre-empted"])
def test_maintenance_finds_the_holder_stopped(lab, story, why):
    earlier = story.bob.book(BED).login("lb0")
    story.bob.release(BED)
    with ThreadPoolExecutor() as threads, lab.alice.client() as other_terminal:
        booking = story.alice.book(BED) if why == "yielded" else story.alice.hold(BED, ttl="3s")
        with story.typing():
            work = threads.submit(lambda: (story.admin.book(BED, maintenance=True), story.next_holder_begins()))
            wait_until(lambda: story.alice.leases.get(BED).HasField("hand_over"))
            if why == "yielded":
                other_terminal.leases.give_way(BED)
            else:
                lab.alice.ok("lease", "yield", booking.lease_id)
            maintenance, _ = work.result()
            story.assert_cut(why)
            story.assert_nothing_came_late()
    if why == "yielded":
        # At its start the agent deletes the logins of ended leases, and must not take this for one.
        lab.agent.stop()
        lab.agent.start()
        wait_until(lambda: earlier.username not in usernames(lab.agent))
        story.admin.release(maintenance)
        story.alice.leases.checkpoint(booking)
        assert run_on(story.login, "echo back") == "back\n"


def test_a_freeze_cuts_and_the_same_login_works_after_the_thaw(story):
    story.alice.book(BED)
    with story.typing():
        story.admin.freeze(BED, "smoke")
        story.assert_cut("frozen by admin: smoke")
    story.admin.thaw(BED, "it was dust")
    assert run_on(story.login, "echo back") == "back\n"


def test_a_login_ends_with_the_token_that_fetched_it(lab, story):
    with lab.user("carol").client() as carol:
        carol.book(BED)
        with story.typing(carol):
            story.admin.users.revoke_all_tokens("carol")
            story.assert_cut("revoked")


def test_the_next_grant_waits_for_an_agent_that_is_paused(lab, story):
    story.alice.book(BED)
    with story.typing():
        with paused(lab.agent.process):
            story.admin.leases.force_release(BED, "overdue")
            with pytest.raises(Busy):
                story.bob.book(BED, wait="1s")
        story.bob.book(BED, wait="1m")
        story.next_holder_begins()
        story.assert_cut("forced out")
        story.assert_nothing_came_late()


def test_the_next_grant_waits_for_an_agent_that_was_killed_and_logins_outlive_a_restart(lab, story):
    story.alice.book(BED)
    with story.typing():
        assert lab.agent.stop() == 0
        lab.agent.start()
        assert "The agent is stopping" in story.session.stderr.read()
        assert run_on(story.login, "echo back") == "back\n"
    with story.typing():
        lab.agent.kill()
        try:
            assert "Pinned by the agent rack-1" in lab.alice.ok("release", BED)
            with pytest.raises(Busy):
                story.bob.book(BED, wait="1s")
        finally:
            lab.agent.start()
        [reason] = wait_until(story.freezes, "the freeze")
        assert re.search(rf"alice began on bed/{BED}/lb0 at \d{{4}}-.* UTC", reason)
        with pytest.raises(Busy, match="may still be running"):
            story.bob.book(BED)
        story.admin.thaw(BED, "stopped it")
        story.bob.book(BED, wait="1m")
        with pytest.raises(asyncssh.PermissionDenied):
            run_on(story.login, "true")


def test_a_command_that_a_crash_left_freezes_its_device_only_when_the_lease_ends(lab, story):
    story.alice.book(BED)
    with story.looping():
        lab.agent.kill()
        lab.agent.start()
        assert run_on(story.login, "echo back") == "back\n"
        lab.agent.stop()
        lab.agent.start()
        assert (run_on(story.login, "echo back"), story.freezes()) == ("back\n", [])
        assert "may still be running" in lab.alice.ok("release", BED)
        with pytest.raises(Busy, match="frozen"):
            story.bob.book(BED)


def test_a_crash_freezes_nothing_for_a_terminal_or_a_command_that_had_ended(lab, story):
    story.alice.book(BED)
    with story.looping(terminal=True):
        run_on(story.login, "true")
        with closing(sqlite3.connect(lab.agent.state / "pins.sqlite")) as journal:
            wait_until(lambda: not journal.execute("SELECT * FROM commands").fetchall())
        lab.agent.kill()
        story.alice.release(BED)
        lab.agent.start()
        story.bob.book(BED, wait="1m")


def test_an_agent_that_cannot_reach_the_hub_cuts_by_the_deadline_and_keeps_its_pin(lab, story):
    booking = story.alice.hold(BED, ttl="4s")
    with story.typing(), lab.admin.client(endpoints={"leases": lab.address_of("leases")}) as direct:
        assert direct.leases.get(booking.lease_id)  # A client's first call needs the orchestrator.
        with paused(lab.service("orchestrator")):
            wait_until(lambda: is_gone(story.command), "the command to be stopped")
            direct.leases.force_release(booking.lease_id, "overdue")
            [state] = direct.leases.key_states(f"bed/{BED}/")
            assert "rack-1" in [pin.lab_host for pin in state.pins]
        story.bob.book(BED, wait="1m")
        story.next_holder_begins()
        story.assert_cut("could not reach the hub")
        story.assert_nothing_came_late()


def test_a_login_that_a_service_got_for_a_person_ends_with_its_right_to_act(story, lab):
    portal = lab.user("portal")
    lab.admin.ok("user", "set", "portal", "--acts-for", "alice")
    portal.ok("--as", "alice", "book", BED)
    assert "alice via portal" in lab.alice.ok("lease", "list")
    assert portal("--as", "", "book", BED).returncode == 2
    with portal.client(act_for="alice") as for_alice, story.typing(for_alice):
        lab.admin.ok("user", "set", "portal", "--acts-for", "none")
        story.assert_cut("portal may no longer act for alice")
    assert "alice via portal" in lab.alice.ok("sessions", BED)
    assert run_on(story.alice.logins.ssh(f"{BED}/lb0"), "echo in") == "in\n"
    story.alice.release(BED)


def test_a_colleague_is_cut_off_by_an_unshare_or_the_leases_end_and_the_holder_is_not(story):
    alice, bob = story.alice, story.bob
    alice.leases.share(booking := alice.book(BED), "bob")
    with story.looping() as (connection, _):
        holders_command = story.command
        with story.typing(bob):
            alice.leases.unshare(BED, "bob")
            story.assert_cut("no longer shared with you")
        story.command = holders_command
        assert connection.is_active()
        assert not is_gone(holders_command)
    users = {each.user for each in story.admin.logins.events(BED) if each.lease_id == booking.lease_id}
    assert users == {"alice", "bob"}

    alice.leases.share(BED, "bob")
    with pytest.raises(asyncssh.PermissionDenied):
        run_on(story.login, "true")
    with story.typing(bob):
        alice.release(BED)
        story.assert_cut("was released")
