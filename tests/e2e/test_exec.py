"""`bedkeeper exec`: the command never outlives the lease, nor the lease the command."""

import json
import os
import pty
import signal
import sys
from contextlib import contextmanager

import psutil
import pytest

from bedkeeper.api.leases.v1.lease_pb2 import TERM_BOOKING
from tests.support.lab import BIN, is_gone, read_until
from tests.support.waiting import wait_until

# It ignores SIGTERM, and leaves a daemon in a session of its own.
STUBBORN = "trap '' TERM; (setsid sleep 600 & echo $!); echo $$ ready; sleep 600"


def live_leases(shell):
    with shell.client() as lab:
        return list(lab.leases.live())


@contextmanager
def stubborn(shell, *options):
    with shell.running("exec", "bed-a", *options, "--", "sh", "-c", STUBBORN) as running:
        pids = read_until(running, "ready").split()[-3:-1]
        yield running, [psutil.Process(int(pid)) for pid in pids]


def test_the_command_learns_what_it_was_given_and_its_exit_code_is_passed_on(alice):
    script = 'cat "$BEDKEEPER_CONTEXT"; echo "$BEDKEEPER_BED $BEDKEEPER_ADDRESSES $BEDKEEPER_LEASE $0" >&2; exit 7'
    done = alice(
        "exec", "--build", "Edge_10_6_0", "--addresses", 1, "--param", "a=b", "--", "sh", "-c", script, "--json"
    )
    context = json.loads(done.stdout)
    assert done.returncode == 7
    assert done.stderr.endswith(f"bed-c 203.0.113.1 {context['lease_id']} --json\n")
    assert context["addresses"] == [{"address": "203.0.113.1", "prefix_length": 25, "subnet": "203.0.113.0/25"}]
    assert (context["parameters"], context["build"]["builds"]) == ({"a": "b"}, ["Edge_10_6_0"])
    assert live_leases(alice) == []


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        (["--", "no-such-program"], 127, "command not found"),
        (["--", __file__], 126, "Permission denied"),
        (["pytest"], 2, "after two dashes"),
        (["--", "sh", "-c", "kill -9 $$"], 137, ""),
        (["--ttl", "1s", "--", "true"], 2, "at least 2 s"),
    ],
)
def test_a_command_that_cannot_run_holds_nothing(alice, arguments, code, words):
    done = alice("exec", *arguments)
    assert (done.returncode, words in done.stderr, live_leases(alice)) == (code, True, [])


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_is_forwarded_and_the_bed_is_held_through_the_commands_clean_up(alice, sent):
    script = f"trap 'echo cleaning; read line; exit 9' {sent.name[3:]}; echo ready; while :; do sleep 1; done"
    with alice.running("exec", "bed-a", "--", "sh", "-c", script) as running:
        read_until(running, "ready")
        running.send_signal(sent)
        read_until(running, "cleaning")
        assert len(live_leases(alice)) == 1
        running.communicate("\n")
    assert (running.returncode, live_leases(alice)) == (9, [])


def test_at_a_terminal_the_command_reads_keys_and_hears_ctrl_c_once(alice):
    script = """
import signal
heard = []
signal.signal(signal.SIGINT, lambda *_: (heard.append(1), print("interrupted")))
signal.signal(signal.SIGUSR1, lambda *_: exit(10 + len(heard)))
print("typed", input())
while True:
    signal.pause()
"""
    keyboard, terminal = pty.openpty()
    options = {"stdin": terminal, "preexec_fn": lambda: os.login_tty(os.dup(0)) or os.dup2(out, 1), "close_fds": False}
    screen, out = os.pipe()
    with alice.running("exec", "--", sys.executable, "-uc", script, **options) as running, os.fdopen(screen) as lines:
        os.write(keyboard, b"hello\n")
        assert lines.readline() == "typed hello\n"
        os.write(keyboard, b"\x03")
        assert lines.readline() == "interrupted\n"
        running.send_signal(signal.SIGUSR1)  # It is forwarded after any second SIGINT would have been.
        assert running.wait() == 11
    for descriptor in (keyboard, terminal, out):
        os.close(descriptor)


def test_a_lost_lease_stops_the_command_and_all_that_it_started(lab, alice):
    with stubborn(alice) as (running, processes):
        lab.admin.ok("lease", "release", "bed-a", "--force", "--reason", "smoke")
        assert "forced out by admin (smoke)" in running.communicate()[0]
    assert (running.returncode, all(map(is_gone, processes))) == (6, True)


def test_a_command_that_succeeds_after_its_lease_was_lost_does_not_exit_with_success(alice):
    release = f"{sys.executable} -m bedkeeper release $BEDKEEPER_LEASE"
    assert alice("exec", "--", "sh", "-c", f"trap 'exit 0' TERM; {release}; exit 0").returncode == 6


def test_if_exec_is_killed_so_is_the_command_and_only_then_is_the_bed_reclaimed(alice):
    with stubborn(alice, "--ttl", "1h") as (running, processes):
        running.kill()
        alice.ok("book", "bed-a", "--wait", "1m")
        assert all(map(is_gone, processes))


def test_if_exec_is_paused_the_command_is_stopped_all_the_same(alice):
    with stubborn(alice, "--ttl", "4s") as (running, processes):
        running.send_signal(signal.SIGSTOP)
        wait_until(lambda: all(map(is_gone, processes)))
        running.send_signal(signal.SIGCONT)
        assert running.wait() == 6


def test_a_script_yields_to_maintenance_at_its_checkpoint(alice, mia):
    script = f"echo ready; read line; {sys.executable} -m bedkeeper lease checkpoint $BEDKEEPER_LEASE && echo resumed"
    with alice.running("exec", "bed-a", "--", "sh", "-c", script) as running:
        read_until(running, "ready")
        with mia.running("book", "bed-a", "--maintenance") as maintainer:
            read_until(running, "mia is waiting to maintain bed-a. The command is stopped at")
            print(file=running.stdin, flush=True)
            assert maintainer.wait() == 0
        assert "resumed" not in read_until(running, "bed-a is yielded to maintenance")
        mia.ok("release", "bed-a")
        read_until(running, "resumed")
        assert running.wait() == 0


def test_a_failed_command_leaves_its_bed_booked_and_nothing_else_does(alice):
    keeping = ("exec", "bed-a", "--keep-on-failure")
    refused = alice(*keeping, "300d", "--", "echo", "ran")
    assert (refused.stdout, "LEASE_TERM_EXCEEDED" in refused.stderr) == ("", True)
    assert (alice(*keeping, "1h", "--", "true").returncode, live_leases(alice)) == (0, [])
    with alice.running(*keeping, "1h", "--", "sh", "-c", "echo ready; exec sleep 600") as running:
        read_until(running, "ready")
        running.terminate()
        assert (running.wait(), live_leases(alice)) == (128 + signal.SIGTERM, [])

    failed = alice(*keeping, "1h", "--", "sh", "-c", "echo $BEDKEEPER_LEASE; exit 9")
    [lease] = live_leases(alice)
    assert (failed.returncode, failed.stdout.strip(), lease.term) == (9, lease.lease_id, TERM_BOOKING)
    assert "bed-a is kept as your booking until" in failed.stderr
    assert alice("extend", "bed-a").returncode == 0


def test_a_block_that_raises_keeps_its_bed_unless_maintenance_is_waiting(alice, mia):
    with alice.client() as lab, mia.client() as maintainer:
        with pytest.raises(ZeroDivisionError, match="is kept"), lab.hold("bed-a", keep_on_failure="1h") as bed:
            _ = 1 / 0
        assert lab.leases.get("bed-a").term == TERM_BOOKING
        assert lab.release(bed).HasField("ending")

        held = lab.hold("bed-a", keep_on_failure="1h")
        wait = maintainer.waits.book("bed-a", maintenance=True)
        with pytest.raises(ZeroDivisionError, match=r"was not kept.*maintenance"), held:
            _ = 1 / 0
        maintainer.release(maintainer.waits.booking(wait))


def test_a_nested_exec_uses_the_enclosing_lease_if_that_will_do_and_never_waits_for_it(alice):
    script = f"""
        inner() {{ {BIN}/bedkeeper exec --wait 1h "$@" -- sh -c 'echo $BEDKEEPER_LEASE'; echo $?; }}
        echo $BEDKEEPER_LEASE; inner BED-A; inner --need load-balancer; inner bed-b; inner bed-a --addresses 1
        {BIN}/bedkeeper lease checkpoint $BEDKEEPER_LEASE >&2
    """
    done = alice("exec", "bed-a", "--", "sh", "-c", script)
    outer, *lines = done.stdout.split()
    assert (done.returncode, lines) == (0, [outer, "0", outer, "0", lines[4], "0", "1"])
    assert (lines[4] != outer, "would wait for its own parent" in done.stderr) == (True, True)
    with alice.client() as lab:
        assert (list(lab.leases.queue()), list(lab.leases.live())) == ([], [])


def test_exec_under_a_shells_booking_stops_when_that_ends_and_then_holds_its_own(alice):
    script = f"""
        eval "$({BIN}/bedkeeper book bed-a --shell)"
        {BIN}/bedkeeper exec bed-a -- sh -c '{BIN}/bedkeeper release bed-a >&2; sleep 600'; echo $?
        {BIN}/bedkeeper exec bed-a -- sh -c "test \\$BEDKEEPER_LEASE != $BEDKEEPER_LEASE"; echo $?
        rm "$BEDKEEPER_CONTEXT"
    """
    with alice.running("-c", script, program="/bin/sh") as running:
        assert [line for line in running.communicate()[0].splitlines() if line.isdigit()] == ["6", "0"]
