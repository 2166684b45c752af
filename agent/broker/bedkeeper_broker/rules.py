"""Which commands may be sent, and when a device must be made safe."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from bedkeeper.api.broker.v1.broker_service_pb2 import Command
from bedkeeper.api.inventory.v1.instrument_pb2 import Instrument
from bedkeeper.api.leases.v1 import lease_pb2 as leases
from bedkeeper.errors import InvalidArgument, LimitExceeded

_MOST_COMMANDS, _LONGEST_COMMAND = 100, 64 * 1024
_ID = "[0-9A-Fa-f]{1,8}"
_FRAME = re.compile(rf"({_ID})#((?:[0-9A-Fa-f]{{2}}){{0,8}})(?: ({_ID})(?:#((?:[0-9A-Fa-f]{{2}}){{1,8}}))?)?")
_LAST_STANDARD_ID = 0x7FF


@dataclass(frozen=True)
class Frame:
    id: int
    is_extended: bool
    data: bytes
    reply_id: int | None = None
    reply_start: bytes = b""

    def is_answered_by(self, received: "Frame", instrument: Instrument) -> bool:
        is_ours = instrument.first_frame_id <= received.id <= instrument.last_frame_id
        return is_ours and self.reply_id in (None, received.id) and received.data.startswith(self.reply_start)

    def __str__(self) -> str:
        return f"{self.id:0{8 if self.is_extended else 3}X}#{self.data.hex().upper()}"


def frame_in(text: str, instrument: Instrument) -> Frame:
    if not (found := _FRAME.fullmatch(text.strip())):
        raise InvalidArgument("A CAN frame is ID#DATA in hex, with up to 8 bytes, such as 123#DEADBEEF.")
    sent, reply = int(found[1], 16), int(found[3], 16) if found[3] else None
    first, last = instrument.first_frame_id, instrument.last_frame_id
    if not all(first <= each <= last for each in (sent, reply) if each is not None):
        raise InvalidArgument(f"This channel has the frame ids {first:03X} to {last:03X}. Nothing was sent.")
    is_extended = len(found[1]) > 3 or sent > _LAST_STANDARD_ID
    return Frame(sent, is_extended, bytes.fromhex(found[2]), reply, bytes.fromhex(found[4] or ""))


def require_sendable(commands: Sequence[Command], instrument: Instrument) -> None:
    if len(commands) > _MOST_COMMANDS or any(len(command.text) > _LONGEST_COMMAND for command in commands):
        raise LimitExceeded(f"An operation has at most {_MOST_COMMANDS} commands of {_LONGEST_COMMAND:,} characters.")
    if not commands:
        raise InvalidArgument("Give at least one command.")
    for command in commands:
        # A line break would end one command and begin another, which nothing has checked or logged.
        if not (command.text.strip() and command.text.isascii() and command.text.replace("\t", " ").isprintable()):
            raise InvalidArgument("A command is one line of printable ASCII. Nothing was sent.")
        if instrument.resource.can:
            frame_in(command.text, instrument)


def are_listed_reads(commands: Sequence[Command], instrument: Instrument) -> bool:
    """Whole commands are compared, so nothing can be chained to one."""
    listed = {read.upper() for read in instrument.reads}
    return all(command.expects_reply and command.text.strip().upper() in listed for command in commands)


def safe_state_of(instrument: Instrument) -> list[Command]:
    return [Command(text=text, expects_reply="?" in text, idempotent=True) for text in instrument.safe_state]


def no_longer_holds(lease: leases.Lease, user: str) -> bool:
    return lease.holder != user or lease.state in (leases.LEASE_STATE_ENDED, leases.LEASE_STATE_SUSPENDED)


def needs_safe_state(lease: leases.Lease, user: str) -> bool:
    """Only a holder that releases has finished with the device, and left it as it meant to."""
    return no_longer_holds(lease, user) and not (
        lease.holder == user and lease.ending.cause == leases.END_CAUSE_RELEASED
    )
