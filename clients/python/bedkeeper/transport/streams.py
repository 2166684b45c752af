"""Follows a streaming RPC across breaks and changes of token."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import grpc
from google.protobuf.message import Message

from bedkeeper.errors import Unauthenticated, Unavailable
from bedkeeper.transport.cancellation import messages_of
from bedkeeper.transport.connection import Connection, span_of
from bedkeeper.transport.forks import is_forked_child, refuse_in_forked_child
from bedkeeper.transport.retries import Retries

# Connecting fails within 20 s, and pings find a dead peer sooner. A stream that breaks later was served, though it may
# have been silent until a proxy cut it.
_STREAM_WAS_SERVED_AFTER = timedelta(seconds=25)
_REFUSED_AT_ONCE = timedelta(seconds=1)


class Stream:
    """The messages of a streaming RPC. After a break it sends `request` again, as its reader has left it.

    It gives up when a break outlasts `retry_for`. A `request_id` says that the call changes something.
    """

    def __init__(
        self,
        connection: Connection,
        request: Message,
        *,
        request_id: str = "",
        retry_for: timedelta | None = None,
        agent: str = "",
    ) -> None:
        self.retry_for = connection.retry_for if retry_for is None else retry_for
        self._connection = connection
        self._request = request
        self._agent = agent
        self._request_id = request_id
        self._lock = threading.Lock()
        self._call: Any = None
        self._is_closed = False

    def __iter__(self) -> Iterator[Any]:
        refuse_in_forked_child()
        self._connection.make_contact()
        retries, give_up_at, refused_token = Retries(self._request_id), None, ""
        while True:
            began, is_second_token = time.monotonic(), bool(refused_token)
            try:
                if refused_token:
                    self._connection.bearer.replace(refused_token)
                    refused_token, began = "", time.monotonic()
                with self._lock:
                    if self._is_closed:
                        return
                    with span_of(self._request):
                        route, self._call = self._connection.open(
                            self._request, after_loss=retries.has_lost_an_answer, agent=self._agent
                        )
                for message in messages_of(self._call):
                    give_up_at = None
                    yield message
                    refuse_in_forked_child()
                return
            except grpc.RpcError as failure:
                error = self._connection.error_of(failure, route, changes=bool(self._request_id))
                # The hub ends a stream when the token that opened it expires. A new one that fails at once is final.
                is_final = is_second_token and time.monotonic() - began < _REFUSED_AT_ONCE.total_seconds()
                if isinstance(error, Unauthenticated) and self._connection.bearer.is_refreshed and not is_final:
                    refused_token, give_up_at = route.bearer, None
                    continue
            except (Unavailable, Unauthenticated) as no_ticket:
                error = no_ticket
            if self._is_closed:
                return
            if give_up_at is None or time.monotonic() - began > _STREAM_WAS_SERVED_AFTER.total_seconds():
                give_up_at = time.monotonic() + self.retry_for.total_seconds()
                retries.reset_backoff()
            retries.pause_or_raise(error, give_up_at)

    def close(self) -> None:
        """Ends the iteration, from any thread."""
        if is_forked_child():
            return
        with self._lock:
            self._is_closed = True
            if self._call is not None:
                self._call.cancel()
