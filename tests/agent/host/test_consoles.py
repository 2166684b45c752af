"""A console shows its holder all of their own output, and nothing of anyone else's."""

import asyncio
import os
import pty
import select
import socket
import subprocess
import termios
import tty
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial

import pytest

from bedkeeper.api.inventory.v1.assignment_pb2 import ConsolePort
from bedkeeper.api.leases.v1.lease_pb2 import Lease
from bedkeeper.errors import FencingStale
from bedkeeper_agent.consoles.console import Console
from bedkeeper_agent.consoles.lines import open_line
from bedkeeper_agent.consoles.telnet import Telnet
from bedkeeper_agent.consoles.transcript import KEPT_BYTES, Transcript
from bedkeeper_agent.guard import DeviceUse
from bedkeeper_common.ports import Ports
from bedkeeper_common.tasks import background
from tests.support.consoles_and_power import running_ser2net
from tests.support.lab import ended, paused
from tests.support.logins import serve
from tests.support.waiting import eventually, wait_until

BOARD, EVERY_BYTE = "console-bed/board", bytes(range(256)) + b"\r\0\r\n\xff\xff~.\n~.\n"


def read_until(descriptor, end):
    heard = b""
    while end not in heard:
        assert select.select([descriptor], [], [], 60)[0], heard
        heard += (more := os.read(descriptor, 65536))
        assert more, heard
    return heard


class Board:
    """The device's end of a serial cable."""

    def __init__(self):
        self.own_end, self.port_end = pty.openpty()
        tty.setraw(self.port_end)
        self.port = os.ttyname(self.port_end)

    def print(self, output):
        os.write(self.own_end, output)

    def hears(self, end):
        return read_until(self.own_end, end)

    def close(self):
        os.close(self.own_end)
        os.close(self.port_end)


@pytest.fixture
def board():
    with closing(Board()) as made:
        yield made


def publish(lab, console):
    serve(lab, [{"name": "console-bed", "devices": [{"name": "board", "type": "server", "console": console}]}], {})


@contextmanager
def attached(shell):
    with shell.running("console", BOARD, "--linger", "1s", text=False, bufsize=0, stderr=subprocess.PIPE) as session:
        try:
            yield session
        finally:
            session.terminate()  # Unlike a kill, this reaches its `ssh`.
            session.wait(60)


def type_on(board, session, keys):
    session.stdin.write(keys)
    return board.hears(keys[-4:])


def test_each_holder_of_a_serial_port_sees_only_their_own_output_and_finishes_only_their_own_line(lab, board):
    publish(lab, board.port)
    with lab.admin.client() as admin, lab.alice.client() as alice, lab.bob.client() as bob:
        board.print(b"nobody's\n")
        first = bob.book("console-bed")
        with attached(lab.bob) as session:
            assert type_on(board, session, EVERY_BYTE + b"end\n") == EVERY_BYTE + b"end\n"
            board.print(b"bob's first\n")
            session.stdin.close()
            assert (session.stdout.read(), session.wait()) == (b"bob's first\n", 0)
        bob.release(first)
        booking = alice.book("console-bed", wait="1m")
        assert lab.alice.ok("console", BOARD, "--linger", "1s", input="") == ""
        board.print(b"Booting\n")
        assert "no lease" in lab.bob("console", BOARD).stderr

        screen, terminal = pty.openpty()
        on_terminal = {"stdin": terminal, "stdout": terminal, "stderr": terminal, "start_new_session": True}
        with ended(lab.alice.start("console", BOARD, **on_terminal)) as typed, attached(lab.alice) as piped:
            assert b"press Enter and type ~." in read_until(screen, b"Booting\n")
            assert read_until(piped.stdout.fileno(), b"Booting\n") == b"Booting\n"
            os.write(screen, b"\x03\x1a\x04\r")
            assert board.hears(b"\r") == b"\x03\x1a\x04\r"
            os.write(screen, b"~.")
            typed.wait(60)
            type_on(board, piped, b"rm -rf /half")
            with paused(lab.agent.process):
                board.print(b"alice's, and still in the port\n")
            lab.alice.ok("lease", "transfer", booking.lease_id, "--to", "bob")
            assert (piped.wait(), b"transferred" in piped.stderr.read()) == (255, True)
        os.close(screen)
        os.close(terminal)

        with attached(lab.bob) as session:
            assert type_on(board, session, b"bob\n") == b"\x0b\x15bob\n"
            board.print(b"bob's\n")
            assert read_until(session.stdout.fileno(), b"bob's\n") == b"bob's\n"

        with ThreadPoolExecutor() as threads:
            repair = threads.submit(admin.book, "console-bed", maintenance=True)
            wait_until(lambda: bob.leases.get(booking).HasField("hand_over"))
            bob.leases.give_way(booking)
            repair.result()
            with attached(lab.admin) as session:
                assert type_on(board, session, b"admin\n") == b"admin\n"
                board.print(b"admin's\n")
                assert read_until(session.stdout.fileno(), b"admin's\n") == b"admin's\n"
        admin.release(repair.result())
        resumed = wait_until(lambda: (done := lab.bob("console", BOARD, input="")).returncode == 0 and done)
        assert (resumed.stdout, "had yielded" in resumed.stderr) == ("bob's\n", True)


@pytest.mark.parametrize("scheme", ["socket", "telnet", "rfc2217"])
def test_every_byte_passes_through_ser2net_which_may_restart(lab, board, tmp_path, scheme):
    with Ports() as ports, ExitStack() as stack, lab.alice.client() as alice:
        ser2net = partial(running_ser2net, tmp_path, board.port, scheme, port := ports.any())
        with ser2net():
            publish(lab, {"port": f"{scheme}://127.0.0.1:{port}", "baud": 57600})
            alice.book("console-bed")
            session = stack.enter_context(attached(lab.alice))
            assert type_on(board, session, EVERY_BYTE + b"end\n") == EVERY_BYTE + b"end\n"
            board.print(EVERY_BYTE + b"end\n")
            assert read_until(session.stdout.fileno(), b"end\n") == EVERY_BYTE + b"end\n"
            assert termios.tcgetattr(board.port_end)[5] == (termios.B57600 if scheme == "rfc2217" else termios.B9600)
        read_until(session.stderr.fileno(), b"is not connected")
        with ser2net():
            read_until(session.stderr.fileno(), b"connected again")
            type_on(board, session, b"again\n")
        publish(lab, None)


async def shown(transcript):
    (end := asyncio.get_running_loop().create_future()).set_result(transcript.length)
    return [part async for part in transcript.follow(end)]


def use_by(holder):
    lease = Lease(lease_id=holder, holder=holder)
    lease.granted_at.GetCurrentTime()
    return DeviceUse(lease, holder, "", (), float("inf"))


async def test_output_that_runs_across_a_hand_over_is_withheld_and_a_paste_stops_at_the_cut(board, tmp_path):
    console = Console(ConsolePort(url=board.port, baud=9600), tmp_path)
    async with background(console.stay_connected()):
        console.set_holder((alice := use_by("alice")).lease)
        async with console.attached(alice):
            paste = asyncio.create_task(console.type(b"x" * 2000, alice))
            await asyncio.to_thread(board.hears, b"x")
            alice.end("Released.")
            with pytest.raises(FencingStale):
                await paste
        # This is in the port, and the agent has not read it.
        board.print(b"alice's")
        console.set_holder((bob := use_by("bob")).lease)
        async with console.attached(bob) as transcript:
            await console.type(b"bob\n", bob)
            assert (await asyncio.to_thread(board.hears, b"bob\n")).lstrip(b"x") == b"\x0b\x15bob\n"
            board.print(b"bob's")
            await eventually(lambda: transcript.length)
            assert [each for each in await shown(transcript) if isinstance(each, bytes)] == [b"bob's"]


async def test_a_connection_that_the_agent_ends_to_drop_input_is_not_blamed_on_the_console_server(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:  # It never reads, so input backs up.
        console = Console(ConsolePort(url=f"socket://127.0.0.1:{server.getsockname()[1]}", baud=10**9), tmp_path)
        async with background(console.stay_connected()):
            console.set_holder((alice := use_by("alice")).lease)
            async with console.attached(alice):
                paste = asyncio.create_task(console.type(bytes(50_000_000), alice))
                await eventually(lambda: console._typist)
                alice.end("Transferred.")
                with pytest.raises(FencingStale):
                    await paste
            console.set_holder((bob := use_by("bob")).lease)
            async with console.attached(bob) as transcript:
                await eventually(lambda: console._line is None)
                await console.type(b"bob\n", bob)
                assert await shown(transcript) == [
                    "The agent reconnected, to drop input that had not been sent. Output may be missing."
                ]


async def test_a_grant_that_the_agent_hears_of_late_loses_nothing_and_a_restart_forgets_no_half_line(board, tmp_path):
    for holder, expected in [("alice", b"half"), ("bob", b"\x0b\x15half")]:
        console = Console(ConsolePort(url=board.port, baud=115200), tmp_path)
        async with background(console.stay_connected()):
            await console.send_break(use_by("nobody"))  # It waits until the port is ready.
            for output in (b"before", b"after"):
                use = use_by(holder)
                board.print(output)
                await eventually(lambda: console._unowned and console._unowned[-1][1] == output)  # noqa: B023
            console.set_holder(use.lease)
            async with console.attached(use) as transcript:
                assert await shown(transcript) == [b"after"]
                await console.type(b"half", use)
            assert board.hears(b"half") == expected


async def test_a_transcript_keeps_its_end_and_says_that_its_start_was_dropped():
    transcript = Transcript("alice")
    transcript.add(b"start" + b"x" * (KEPT_BYTES - 3))
    transcript.note("A gap.")
    transcript.add(b"end")
    first, *middle, note, last = await shown(transcript)
    assert (first[:24], note, last) == ("5 bytes were dropped her", "A gap.", b"end")
    assert b"".join(middle) == b"x" * (KEPT_BYTES - 3)


def test_telnet_is_read_however_it_is_split_and_pads_a_return_for_a_server_without_binary_mode():
    will_echo, do_window_size, dont_binary = b"\xff\xfb\x01", b"\xff\xfd\x1f", b"\xff\xfe\x00"
    stream = b"a\r\0b\xff\xff" + will_echo + do_window_size + dont_binary + b"\xff\xfa,\xff\xff\xf0\xff\xf0\xff\xf1c"
    for size in (1, 2, len(stream)):
        telnet = Telnet(None)
        outputs, answers = zip(
            *(telnet.decode(stream[at : at + size]) for at in range(0, len(stream), size)), strict=True
        )
        assert (b"".join(outputs), b"".join(answers)) == (b"a\rb\xffc", b"\xff\xfc\x1f")
        assert telnet.encode(b"\r\xff") == b"\r\0\xff\xff"


async def test_only_a_serial_port_is_opened(tmp_path):
    (file := tmp_path / "file").touch()
    for path in (str(file), "/dev/null"):
        with pytest.raises(OSError, match="not a serial port"):
            await open_line(ConsolePort(url=path, baud=9600))
