"""Shows the holder's notices while a bed is held, as warnings of the logger `bedkeeper.notices`."""

import logging
import threading
import time
from contextlib import suppress
from datetime import timedelta

from bedkeeper.api.orchestrator.v1.notice_pb2 import NOTICE_KIND_WAIT_GRANTED
from bedkeeper.api.orchestrator.v1.notice_service_pb2 import ListNoticesRequest
from bedkeeper.contract.timestamps import to_duration
from bedkeeper.errors import BedkeeperError
from bedkeeper.transport.connection import Connection

log = logging.getLogger("bedkeeper.notices")

# A short hold makes no call at all.
FIRST_PAUSE, PERIOD = timedelta(seconds=3), timedelta(seconds=20)
_TIMEOUT = timedelta(seconds=5)


def show_notices(connection: Connection, lease_id: str, stop: threading.Event) -> None:
    began, pause = time.monotonic(), FIRST_PAUSE
    shown: set[str] = set()
    while not stop.wait(pause.total_seconds()):
        pause, age = PERIOD, timedelta(seconds=time.monotonic() - began)
        request = ListNoticesRequest(session_lease_id=lease_id, current_within=to_duration(age))
        with suppress(BedkeeperError, ValueError):  # gRPC raises ValueError if the client has just been closed.
            for notice in reversed(connection.once(request, _TIMEOUT).notices):
                if notice.notice_id not in shown and notice.kind != NOTICE_KIND_WAIT_GRANTED:
                    shown.add(notice.notice_id)
                    log.warning("bedkeeper: %s", notice.message, extra={"notice": notice})
