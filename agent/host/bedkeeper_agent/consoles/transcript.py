"""What a console has printed for one holder."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator

KEPT_BYTES = 2**20
_KEPT_NOTES = 100
_CHUNK = 32 * 1024


class Transcript:
    """It keeps the newest output, and the agent's notes on where some is missing."""

    def __init__(self, owner: str) -> None:
        self.owner = owner
        self._kept = bytearray()
        self._dropped = 0
        # Each with its number, and the count of bytes before it.
        self._notes: deque[tuple[int, int, str]] = deque(maxlen=_KEPT_NOTES)
        self._readers: set[asyncio.Event] = set()

    @property
    def length(self) -> int:
        return self._dropped + len(self._kept)

    def add(self, output: bytes) -> None:
        self._kept += output
        if (excess := len(self._kept) - KEPT_BYTES) > 0:
            del self._kept[:excess]
            self._dropped += excess
        self._wake()

    def note(self, text: str) -> None:
        number, *last = self._notes[-1] if self._notes else (0,)
        if last != [self.length, text]:
            self._notes.append((number + 1, self.length, text))
            self._wake()

    async def follow(self, end: asyncio.Future[int]) -> AsyncGenerator[bytes | str, None]:
        """Output and notes from the start, until `end` has a length and that has been given. A slow reader skips."""
        self._readers.add(has_news := asyncio.Event())
        end.add_done_callback(lambda _: has_news.set())
        at = last_note = 0
        try:
            while True:
                note = next((each for each in self._notes if each[0] > last_note and each[1] >= at), None)
                if at < self._dropped:
                    missing, at = self._dropped - at, self._dropped
                    yield f"{missing:,} bytes were dropped here. The agent keeps only the last {KEPT_BYTES >> 20} MiB."
                elif note and note[1] == at:
                    last_note = note[0]
                    yield note[2]
                elif end.done() and at >= end.result():
                    return
                elif at < self.length:
                    start, at = at, min(at + _CHUNK, note[1] if note else self.length)
                    yield bytes(self._kept[start - self._dropped : at - self._dropped])
                else:
                    has_news.clear()
                    await has_news.wait()
        finally:
            self._readers.discard(has_news)

    def _wake(self) -> None:
        for reader in self._readers:
            reader.set()
