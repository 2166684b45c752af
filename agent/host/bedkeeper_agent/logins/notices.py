"""Shows the notices about a lease in a terminal that is open under it."""

import asyncio
import time
from contextlib import suppress
from datetime import timedelta

import asyncssh

from bedkeeper.api.orchestrator.v1.lab_host_service_pb2 import ReadNoticesRequest
from bedkeeper.errors import BedkeeperError
from bedkeeper_agent.hub import Hub

_FIRST_PAUSE, _PERIOD = timedelta(seconds=2), timedelta(seconds=10)


async def show_notices(channel: asyncssh.SSHServerChannel[bytes], hub: Hub, request: ReadNoticesRequest) -> None:
    began, pause = time.monotonic(), _FIRST_PAUSE
    shown: set[str] = set()
    while True:
        await asyncio.sleep(pause.total_seconds())
        if channel.is_closing():
            return
        pause = _PERIOD
        request.current_within.FromTimedelta(timedelta(seconds=time.monotonic() - began))
        with suppress(BedkeeperError, BrokenPipeError):
            for notice in reversed((await hub.peer.read(hub.api.ReadNotices, request)).notices):
                if notice.notice_id not in shown:
                    shown.add(notice.notice_id)
                    # On standard error, so that a script that parses the device's output never meets it.
                    channel.write_stderr(f"\r\nbedkeeper: {notice.message}\r\n".encode())
