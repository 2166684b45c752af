"""One device's console: whose its output is, and what may be typed on it."""

import asyncio
import hashlib
import time
from collections import deque
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, closing, contextmanager, suppress
from datetime import timedelta
from pathlib import Path

from bedkeeper.api.inventory.v1.assignment_pb2 import ConsolePort
from bedkeeper.api.leases.v1.lease_pb2 import PURPOSE_MAINTENANCE, Lease
from bedkeeper.errors import DeviceUnavailable, Unavailable
from bedkeeper_agent.consoles.lines import ClosedByAgent, Line, open_line
from bedkeeper_agent.consoles.transcript import Transcript
from bedkeeper_agent.guard import DeviceUse
from bedkeeper_common import logs
from bedkeeper_common.durable_files import write_durably

# After a change of holder, output is the last one's until the line has been silent for this long.
_SILENCE, _LONGEST_DRAIN = timedelta(milliseconds=300), timedelta(seconds=5)
# How late the agent may hear of a grant, and still give the holder what was printed since.
_LOOK_BACK, _LOOK_BACK_READS = timedelta(seconds=5), 64
_FIRST_PAUSE, _LONGEST_PAUSE = timedelta(milliseconds=250), timedelta(seconds=5)
_WAIT_FOR_LINE = timedelta(seconds=15)
# Input is sent in steps, at the port's speed, so that no buffer beyond the agent holds more than a step at a cut.
_STEP = timedelta(milliseconds=20)
_BITS_PER_BYTE = 10
# Ctrl-K and Ctrl-U erase both sides of the cursor. Ctrl-C would also stop a program, which may be writing to flash.
_ERASE_LINE = b"\x0b\x15"


def owner_of(lease: Lease) -> str:
    """A transfer keeps the lease's id."""
    return f"{lease.lease_id} {lease.holder}"


class Console:
    def __init__(self, port: ConsolePort, folder: Path) -> None:
        self.port = port
        # Why there is no line.
        self.trouble = ""
        self._line: Line | None = None
        self._has_hung_up = False
        self._began = time.time()
        # By whether it is for maintenance, so that a lease that has yielded finds its own again.
        self._transcripts: dict[bool, Transcript] = {}
        self._transcript: Transcript | None = None
        self._unowned: deque[tuple[float, bytes]] = deque(maxlen=_LOOK_BACK_READS)
        self._active_at = float("-inf")
        self._draining: asyncio.Task[None] | None = None
        # What a console server has saved up for the next connection may be another holder's.
        self._has_changed_hands_offline = True
        self._changed = asyncio.Event()
        self._typing = asyncio.Lock()
        self._sessions = 0
        # Names who may have left a line unfinished. It is a file, since the device remembers through our restarts.
        self._typist_file = folder / hashlib.sha256(port.url.encode()).hexdigest()[:32]
        self._typist = self._typist_file.read_text("utf-8") if self._typist_file.exists() else ""
        self._is_line_finished = False

    async def stay_connected(self) -> None:
        """Also while nobody holds the device: output then cannot pile up, and opening a port resets some boards."""
        pause = _FIRST_PAUSE
        try:
            while True:
                began = time.monotonic()
                try:
                    with closing(await open_line(self.port)) as line:
                        self._connected(line)
                        while True:
                            self._heard(await line.read())
                except OSError as error:
                    self._disconnected(error)
                has_lasted = time.monotonic() - began > _LONGEST_PAUSE.total_seconds()
                pause = _FIRST_PAUSE if has_lasted else min(2 * pause, _LONGEST_PAUSE)
                await asyncio.sleep(pause.total_seconds())
        finally:
            self._line = None
            if self._draining:
                self._draining.cancel()

    def set_holder(self, lease: Lease | None) -> None:
        last = self._transcript
        if (last.owner if last else None) == (owner_of(lease) if lease else None):
            return
        self._transcript = self._transcript_for(lease) if lease else None
        self._unowned.clear()
        if self._line is None:
            self._has_changed_hands_offline = True
        elif last and (self._line.has_unread() or time.monotonic() - self._active_at < _SILENCE.total_seconds()):
            self._drain()
        if self.trouble:
            self._note(self.trouble)
        self._changed.set()

    @asynccontextmanager
    async def attached(self, use: DeviceUse) -> AsyncIterator[Transcript]:
        # The guard lets a holder in a moment before it tells its watchers.
        while not (self._transcript and self._transcript.owner == owner_of(use.lease)):
            await self._next_change()
        self._sessions += 1
        try:
            yield self._transcript
        finally:
            self._sessions -= 1
            if not self._sessions:
                self._stop_typing(use)

    async def type(self, keys: bytes, use: DeviceUse) -> None:
        speed = self.port.baud / _BITS_PER_BYTE
        size = max(1, int(speed * _STEP.total_seconds()))
        async with self._typing:
            line = await self._ready_line()
            with self._sending():
                await self._become_typist(line, use)
                for start in range(0, len(keys), size):
                    self._is_line_finished = False
                    await line.write(step := keys[start : start + size], use.require_allowed)
                    self._active_at = time.monotonic()
                    await asyncio.sleep(len(step) / speed)
            self._is_line_finished = keys.endswith((b"\r", b"\n", b"\x03"))

    async def send_break(self, use: DeviceUse) -> None:
        async with self._typing:
            line = await self._ready_line()
            with self._sending():
                await line.send_break(use.require_allowed)

    def _transcript_for(self, lease: Lease) -> Transcript:
        is_maintenance = lease.purpose == PURPOSE_MAINTENANCE
        if (kept := self._transcripts.get(is_maintenance)) and kept.owner == owner_of(lease):
            kept.note("What was printed while your lease had yielded, or the agent could not confirm it, is left out.")
            return kept
        self._transcripts[is_maintenance] = transcript = Transcript(owner_of(lease))
        granted_at = lease.granted_at.ToMicroseconds() / 1e6
        if granted_at < self._began:
            transcript.note("The agent opened this console after the lease began, and has nothing from before.")
        # An older lease may have been transferred since, and what was printed meanwhile was another holder's.
        if time.time() - granted_at < _LOOK_BACK.total_seconds():
            transcript.add(b"".join(output for heard_at, output in self._unowned if heard_at >= granted_at))
        return transcript

    def _connected(self, line: Line) -> None:
        if self.trouble:
            self._note("The console is connected again. Output may be missing.")
        elif self._has_hung_up:
            self._note("The agent reconnected, to drop input that had not been sent. Output may be missing.")
        self._line, self.trouble = line, ""
        if self._has_changed_hands_offline:
            self._drain()
        self._has_changed_hands_offline = False
        self._changed.set()

    def _disconnected(self, error: OSError) -> None:
        self._line, self._is_line_finished = None, False
        self._has_changed_hands_offline |= self._draining is not None
        self._has_hung_up = isinstance(error, ClosedByAgent)
        if not self.trouble and not self._has_hung_up:
            cause = error.strerror or str(error) or "it did not answer"
            self.trouble = f"The console at {self.port.url} is not connected: {cause}. The agent keeps trying."
            logs.warning("console_disconnected", console=self.port.url, cause=cause)
            self._note(self.trouble)

    def _heard(self, output: bytes) -> None:
        if not output:
            return
        self._active_at = time.monotonic()
        if self._draining:
            self._note("Output is left out here, since it may be from before you held the device.")
        elif self._transcript:
            self._transcript.add(output)
        else:
            self._unowned.append((time.time(), output))

    def _note(self, text: str) -> None:
        if self._transcript:
            self._transcript.note(text)

    def _drain(self) -> None:
        if self._draining:
            self._draining.cancel()
        self._draining = asyncio.create_task(self._wait_for_silence())

    async def _wait_for_silence(self) -> None:
        # Counted in turns of the event loop, so that a pause of this process is not taken for the device's silence.
        for _ in range(_LONGEST_DRAIN // _SILENCE):
            active_at = self._active_at
            for _ in range(3):
                await asyncio.sleep(_SILENCE.total_seconds() / 3)
            if self._active_at == active_at:
                break
        self._draining = None
        self._changed.set()

    async def _next_change(self) -> None:
        self._changed.clear()
        await self._changed.wait()

    async def _ready_line(self) -> Line:
        try:
            async with asyncio.timeout(_WAIT_FOR_LINE.total_seconds()):
                while self._line is None or self._draining:
                    await self._next_change()
        except TimeoutError:
            raise DeviceUnavailable(f"Your input was not sent. {self.trouble}".strip()) from None
        return self._line

    @contextmanager
    def _sending(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise DeviceUnavailable("The console's connection broke, so part of your input may be lost.") from error

    async def _become_typist(self, line: Line, use: DeviceUse) -> None:
        """The erasing waits for a key of the holder's own, since any key stops some boot loaders."""
        if self._typist == (owner := owner_of(use.lease)):
            return
        if self._typist:
            await line.write(_ERASE_LINE, use.require_allowed)
        try:
            write_durably(self._typist_file, owner)
        except OSError as error:
            raise Unavailable(f"The agent cannot write to its state folder: {error.strerror}.") from error
        self._typist = owner

    def _stop_typing(self, use: DeviceUse) -> None:
        has_dropped_some = self._line is not None and self._line.drop_unsent()
        if self._typist == owner_of(use.lease) and self._is_line_finished and not has_dropped_some:
            with suppress(OSError):  # The next holder's first key then erases an empty line.
                self._typist_file.unlink()
                self._typist = ""
