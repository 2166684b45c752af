"""TCP relays on loopback, which can delay or lose what passes over the connections that are open."""

import asyncio
import threading
from contextlib import contextmanager, suppress

from bedkeeper_common.ports import LOOPBACK


class Link:
    def __init__(self, caller, server):
        self.caller, self.server = caller, server
        # Whether requests and replies pass.
        self.up, self.down = asyncio.Event(), asyncio.Event()
        self.up.set()
        self.down.set()
        self.has_held_a_request = asyncio.Event()


class Relay:
    """Its troubles block for as long as they last."""

    def __init__(self, loop, port):
        self._loop, self.target, self._links, self._tasks = loop, port, set(), set()
        self._is_off, self._is_awake = False, asyncio.Event()
        self._is_awake.set()
        self._server = self._await(asyncio.start_server(self._serve, LOOPBACK, 0))
        self.port = self._server.sockets[0].getsockname()[1]

    def delay_replies(self, seconds):
        self._await(self._hold_replies(seconds, cuts=False))

    def drop_replies(self, seconds):
        """The server gets the requests, and the callers then lose their connections."""
        self._await(self._hold_replies(seconds, cuts=True))

    def deliver_late(self, seconds):
        """The callers lose their connections, and the server gets what they had sent that much later."""
        self._await(self._deliver_late(seconds))

    def switch_off(self, seconds):
        """Open connections are cut, and so are new ones."""
        self._await(self._switch_off(seconds))

    def hang(self, seconds):
        """No connection gets an answer, new or open."""
        self._await(self._hang(seconds))

    def close(self):
        self._await(self._close())

    def _await(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def _hold_replies(self, seconds, *, cuts):
        for link in (links := list(self._links)):
            link.down.clear()
        await asyncio.sleep(seconds)
        for link in links:
            if cuts:
                link.caller.transport.abort()
            link.down.set()

    async def _switch_off(self, seconds):
        self._is_off = True
        for link in self._links:
            link.caller.transport.abort()
        await asyncio.sleep(seconds)
        self._is_off = False

    async def _hang(self, seconds):
        self._is_awake.clear()
        await self._hold_replies(seconds, cuts=False)
        self._is_awake.set()

    async def _deliver_late(self, seconds):
        async def on(link):
            link.up.clear()
            link.has_held_a_request.clear()
            with suppress(TimeoutError):
                await asyncio.wait_for(link.has_held_a_request.wait(), 1)
                await asyncio.sleep(0.05)
                link.caller.transport.abort()
                await asyncio.sleep(seconds)
            link.up.set()

        await asyncio.gather(*map(on, self._links))

    async def _serve(self, from_caller, caller):
        self._tasks.add(task := asyncio.current_task())
        task.add_done_callback(self._tasks.discard)
        try:
            with suppress(OSError, asyncio.CancelledError):
                await self._is_awake.wait()
                if self._is_off:
                    return
                from_server, server = await asyncio.open_connection(LOOPBACK, self.target)
                self._links.add(link := Link(caller, server))
                try:
                    await asyncio.gather(_pass_requests(from_caller, link), _pass_replies(from_server, link))
                finally:
                    self._links.discard(link)
                    server.transport.abort()
        finally:
            caller.transport.abort()

    async def _close(self):
        self._server.close()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await asyncio.sleep(0)  # In which the transports close their sockets.


async def _pass_requests(reader, link):
    was_late = False
    with suppress(OSError):
        while chunk := await reader.read(1 << 20):
            if not link.up.is_set():
                was_late = True
                link.has_held_a_request.set()
                await link.up.wait()
            link.server.write(chunk)
    # A server that hears the hang-up with the request would drop the request.
    await asyncio.sleep(1 if was_late else 0)
    link.server.close()


async def _pass_replies(reader, link):
    with suppress(OSError):
        while chunk := await reader.read(1 << 20):
            await link.down.wait()
            if not link.caller.is_closing():
                link.caller.write(chunk)
    link.caller.close()


@contextmanager
def relaying():
    """Gives a function from a port to a new relay in front of it."""
    loop, relays = asyncio.new_event_loop(), []
    thread = threading.Thread(target=loop.run_forever)
    thread.start()

    def relay_to(port):
        relays.append(Relay(loop, port))
        return relays[-1]

    try:
        yield relay_to
    finally:
        for relay in relays:
            relay.close()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
