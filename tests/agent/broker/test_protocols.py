"""Replies and their questions, through PyVISA, pyserial and python-can. Only the instrument is simulated."""

import os
import re
import termios
import threading
import time
from contextlib import ExitStack, closing, suppress
from datetime import timedelta

import can
import pytest
from pyvisa.constants import StatusCode
from pyvisa_py.sessions import Session
from pyvisa_py.tcpip import TCPIPSocketSession

from bedkeeper.api.broker.v1.broker_service_pb2 import Command
from bedkeeper.api.inventory.v1 import instrument_pb2 as api
from bedkeeper.contract.timestamps import to_duration
from bedkeeper_broker.can_protocol import CanProtocol
from bedkeeper_broker.protocol import Exchange
from bedkeeper_broker.text_protocol import PendingReplies, TextProtocol
from bedkeeper_broker.transports import SerialTransport, VisaTransport
from bedkeeper_simulation.instruments import on_socket, on_terminal
from tests.support.tools import ROOT

every_line = pytest.mark.parametrize("kind", ["serial", "visa serial", "socket", "serial url"])
SCPI = {b"*IDN?": [b"Mock,Scope,1,1\n"], b"*OPC?": [b"1\n"]}
PLAIN = {b"VOLT?": [b"12.0\n"], b"CURR?": [b"0.5\n"]}


class Scripted:
    """Answers in order. A step is bytes to send, seconds to pause, or an event to wait for."""

    def __init__(self, script, echoes, end):
        self.script, self._echoes, self._end = script, echoes, end
        self.connections, self.heard = 0, []

    def converse(self, descriptor, stop):
        pending = b""
        os.set_blocking(descriptor, False)
        while not stop.wait(0.002):
            with suppress(OSError):
                pending += os.read(descriptor, 4096)
                *lines, pending = pending.split(self._end) if self._end else (*filter(None, [pending]), b"")
                for line in lines:
                    self.heard.append(line)
                    for step in [line + b"\r\n"] * self._echoes + self.script.get(line, []):
                        if isinstance(step, bytes):
                            os.write(descriptor, step)
                        elif isinstance(step, float):
                            time.sleep(step)
                        else:
                            step.wait(30)


class Talk:
    def __init__(self, conversation, instrument, device=None):
        self.conversation, self.instrument, self.device = conversation, instrument, device

    def __call__(self, text, timeout=None, user="ada", **fields):
        command = Command(text=text, expects_reply="?" in text or "#" in text, **fields)
        # A text device's first write is waited out.
        exchange = Exchange(command, self.instrument, timeout or (10 if command.expects_reply else 1), user)
        self.conversation.prepare(exchange)
        return self.conversation.send(exchange)


@pytest.fixture
def connect(tmp_path):
    def connect(kind, script, *, echoes=False, reads=(), termination="\n", **fields):
        device = Scripted(script, echoes, termination.encode())
        if kind in ("socket", "serial url"):
            name = stack.enter_context(on_socket(device, 0))
            address = {"visa": name} if kind == "socket" else {"serial": f"socket://127.0.0.1:{name.split('::')[2]}"}
        else:
            name = stack.enter_context(on_terminal(device, tmp_path / "port"))
            address = {"serial": name} if kind == "serial" else {"visa": f"ASRL{name}::INSTR"}
        resource = api.Resource(termination=termination, **address, **fields)
        line = VisaTransport(resource, "@py") if resource.visa else SerialTransport(resource)
        instrument = api.Instrument(resource=resource, reads=reads, timeout=to_duration(timedelta(seconds=1)))
        return Talk(stack.enter_context(closing(TextProtocol(line, resource, PendingReplies()))), instrument, device)

    with ExitStack() as stack:
        yield connect


@every_line
def test_a_block_comes_whole_whatever_it_holds_and_however_slow_its_tail(connect, kind):
    blocks = {b"TRACE?": [b"#210ab\n", 0.15, b"4.20\nxy\n"], b"ALL?": [b":CURV #3258" + bytes(range(256)) + b"\r\n\n"]}
    ask = connect(kind, SCPI | PLAIN | blocks | {b"ERR?": [b'-1,"a,#19"\n']})
    assert ask("TRACE?", wants_bytes=True) == b"ab\n4.20\nxy"
    assert ask("TRACE?") == b"#210ab\n4.20\nxy"
    assert ask("ALL?", wants_bytes=True) == bytes(range(256)) + b"\r\n"
    assert (ask("ERR?"), ask("VOLT?", user="bob")) == (b'-1,"a,#19"', b"12.0")


@pytest.mark.parametrize("start", [b"#210ab\n", b"#0ab\n", b"#9999999999ab\n"])
def test_a_block_that_is_late_endless_or_too_long_is_an_error_and_its_tail_goes_to_nobody(connect, start):
    ask = connect("socket", SCPI | PLAIN | {b"TRACE?": [start, tail := threading.Event(), b"4.20\nxy\n"]})
    ask("VOLT?")
    with pytest.raises(OSError, match=r"Timeout|indefinite|is over"):
        ask("TRACE?", timeout=0.5, wants_bytes=True)
    threading.Timer(0.1, tail.set).start()
    assert ask("VOLT?", user="bob") == b"12.0"


@every_line
def test_a_second_line_and_an_ok_are_no_answer_to_the_next_query(connect, kind):
    ask = connect(kind, SCPI | PLAIN | {b"TWO?": [b"a\n", 0.1, b"Some,thing,else,2\n"], b"ON": [0.1, b"OK\n"]})
    assert [ask(each) for each in ("TWO?", "VOLT?", "ON", "ON", "CURR?")] == [b"a", b"12.0", b"", b"", b"0.5"]


def test_an_ok_after_every_reply_is_no_answer_either(connect):
    ask = connect("serial", {query: [*steps, 0.03, b"OK\n"] for query, steps in (SCPI | PLAIN).items()})
    assert [ask(each) for each in ("VOLT?", "CURR?", "VOLT?")] == [b"12.0", b"0.5", b"12.0"]


@pytest.mark.parametrize("is_not_scpi", [False, True])
def test_a_write_that_is_declared_as_answered_gives_its_answer(connect, is_not_scpi):
    ask = connect("serial", SCPI | PLAIN | {b"ON": [0.2, b"OK\n"]}, answers_writes=True, is_not_scpi=is_not_scpi)
    assert [ask("ON", timeout=10), ask("VOLT?")] == [b"OK", b"12.0"]


@every_line
@pytest.mark.parametrize("is_not_scpi", [False, True])
def test_an_echo_is_not_the_reply(connect, kind, is_not_scpi):
    ask = connect(kind, SCPI | PLAIN, echoes=True, is_not_scpi=is_not_scpi)
    assert [ask(each) for each in ("VOLT?", "ON", "CURR?")] == [b"12.0", b"", b"0.5"]


@pytest.mark.parametrize("echoes", [False, True])
@pytest.mark.parametrize("is_not_scpi", [False, True])
def test_a_reply_that_repeats_an_earlier_write_is_no_echo(connect, echoes, is_not_scpi):
    ask = connect("serial", SCPI | {b"STATE?": [b"ON\n"]}, echoes=echoes, is_not_scpi=is_not_scpi)
    assert [ask(each, timeout=1) for each in ("ON", "STATE?") * 2] == [b"", b"ON"] * 2


def test_a_connection_with_no_device_clear_gets_back_in_step(connect, monkeypatch):
    """No USB device can be had, so a socket is given the `clear` that pyvisa-py's USB session inherits."""
    monkeypatch.setattr(TCPIPSocketSession, "clear", Session.clear)
    ask = connect("socket", SCPI | PLAIN)
    ask.conversation._transport.is_stream = False
    assert Session.clear(None) == StatusCode.error_nonsupported_operation
    ask("VOLT?")
    with pytest.raises(TimeoutError):
        ask("TYPO?", timeout=0.5)
    assert [ask("OFF"), ask("CURR?")] == [b"", b"0.5"]


def test_a_device_that_lets_idn_pass_works_without_being_declared(connect):
    ask = connect("serial", PLAIN)
    assert ([ask("VOLT?", timeout=1), ask("CURR?")], ask.device.heard.count(b"*IDN?")) == ([b"12.0", b"0.5"], 1)


def test_a_device_that_is_only_slow_to_identify_does_not_give_that_as_a_reading(connect):
    ask = connect("serial", SCPI | PLAIN | {b"*IDN?": [], b"VOLT?": [b"Mock,Scope,1,1\n", b"12.0\n"]})
    with pytest.raises(OSError, match="late answer"):
        ask("VOLT?", timeout=1)


def test_a_text_device_is_asked_nothing_until_its_late_reply_has_come(connect):
    ask = connect("serial", PLAIN | {b"SLOW?": [late := threading.Event(), b"99\n"]}, is_not_scpi=True)
    with pytest.raises(TimeoutError):
        ask("SLOW?", timeout=0.05)
    for _ in range(3):
        with pytest.raises(TimeoutError, match="not caught up"):
            ask("VOLT?", timeout=0.05)
    ask("OFF")
    late.set()
    assert (ask("VOLT?", timeout=1), ask.device.heard) == (b"12.0", [b"SLOW?", b"OFF", b"VOLT?"])


@pytest.mark.parametrize("steps", [[], [0.4, b"99\n"]], ids=["never", "late"])
def test_a_listed_read_gets_a_text_device_back_in_step(connect, steps):
    ask = connect("serial", PLAIN | {b"SLOW?": steps}, is_not_scpi=True, reads=["CURR?"])
    with pytest.raises(TimeoutError):
        ask("SLOW?", timeout=0.05)
    ask.conversation.prepare(Exchange(Command(expects_reply=True), ask.instrument, 0.05, "ada"))
    assert ask("VOLT?") == b"12.0"


def test_a_text_device_that_is_slow_to_say_ok_need_not_be_declared(connect):
    ask = connect("serial", PLAIN | {b"ON": [0.3, b"OK\n"]}, is_not_scpi=True)
    assert [ask(each, timeout=1) for each in ("VOLT?", "ON", "CURR?", "ON", "VOLT?")][::2] == [b"12.0", b"0.5", b"12.0"]


def test_a_text_device_finishes_with_one_user_before_the_next_asks(connect):
    ask = connect("visa serial", PLAIN | {b"TWO?": [b"a\n", 0.3, b"b\n"]}, is_not_scpi=True)
    assert [ask("TWO?", timeout=1), ask("VOLT?", user="bob")] == [b"a", b"12.0"]


@every_line
def test_with_no_terminator_a_silence_ends_each_command_and_reply(connect, kind):
    ask = connect(kind, {b"VSET1?": [b"12.00"]}, termination="", is_not_scpi=True)
    assert ([ask("OUT1"), ask("VSET1?")], b"".join(ask.device.heard)) == ([b"", b"12.00"], b"OUT1VSET1?")


def test_a_serial_port_is_set_up_as_declared(connect, tmp_path):
    fields = {"data_bits": 7, "stop_bits": 2, "parity": api.PARITY_ODD, "flow_control": api.FLOW_CONTROL_RTS_CTS}
    ask = connect("serial", SCPI | PLAIN, **fields)
    assert ask("VOLT?") == b"12.0"
    # A pseudo-terminal keeps these flags, but always has 8 bits.
    wanted = termios.CSTOPB | termios.PARODD | termios.CRTSCTS
    assert termios.tcgetattr(ask.conversation._transport._port.fd)[2] & wanted == wanted
    with closing(VisaTransport(api.Resource(visa="ASRLloop://::INSTR", **fields), "@py")) as line:
        for port in (ask.conversation._transport._port, line._device.visalib.sessions[line._device.session].interface):
            assert (port.bytesize, port.parity, port.stopbits, port.rtscts) == (7, "O", 2, True)


@pytest.fixture
def bus(request):
    """Gives the broker's end, and the ECU's."""
    resource = api.Resource(can="virtual", can_channel=request.node.name)
    instrument = api.Instrument(resource=resource, last_frame_id=0x7FF, timeout=to_duration(timedelta(minutes=1)))
    with closing(CanProtocol(resource)) as frames, can.Bus(request.node.name, "virtual") as ecu:
        yield Talk(frames, instrument), ecu


def frame(identifier, data, **fields):
    return can.Message(arbitration_id=identifier, data=data, is_extended_id=False, **fields)


def test_an_ecu_on_this_host_is_heard_and_our_own_frame_is_not(bus):
    ask, ecu = bus

    def answer():
        ecu.recv(10)
        # Past the virtual bus, which would mark them as received. SocketCAN does not.
        for each in (frame(0x7DF, b"\1", is_rx=False), frame(0x7E8, b"\2", is_rx=False)):
            ask.conversation._bus.queue.put(each)

    threading.Thread(target=answer).start()
    assert ask("7DF#01") == b"7E8#02"


def test_a_late_frame_is_not_the_next_answer(bus):
    ask, ecu = bus
    with pytest.raises(TimeoutError):
        ask("7DF#01 7E8", timeout=0.05)
    with pytest.raises(TimeoutError, match="may yet come"):
        ask("7DF#02 7E8", timeout=0.05)
    ecu.recv(10)
    ecu.send(frame(0x7E8, b"\x41"))

    def answer():
        ecu.recv(10)
        ecu.send(frame(0x7E8, b"\x7f"))
        ecu.send(frame(0x7E8, b"\x42\5"))

    threading.Thread(target=answer).start()
    assert ask("7DF#02 7E8#42") == b"7E8#4205"


def test_the_unit_has_systemd_make_every_folder_that_the_broker_writes():
    unit = (ROOT / "deploy/systemd/bedkeeper-broker.service").read_text()
    for setting, root, key in (("STATE", "/var/lib", "StateDirectory"), ("LOCKS", "/run", "RuntimeDirectory")):
        [name] = re.findall(f"^{key}=(.+)", unit, re.MULTILINE)
        assert f"\nEnvironment=BEDKEEPER_BROKER_{setting}={root}/{name}\n" in unit
