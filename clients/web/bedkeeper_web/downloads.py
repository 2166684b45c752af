"""Passes bytes from the hub to a browser a piece at a time, and never lets a part pass for the whole."""

import logging
import re
from collections.abc import Callable, Generator, Iterator, Mapping
from itertools import chain
from urllib.parse import quote

from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from bedkeeper import Client
from bedkeeper.errors import BedkeeperError, Incomplete
from bedkeeper_web.user_request import UserRequest

_log = logging.getLogger(__name__)


def attachment(path: str) -> dict[str, str]:
    """The headers with which a browser saves a file and never runs it. Its name stays a name, whatever it holds."""
    name = "".join(each if each.isprintable() else "_" for each in path.rpartition("/")[2])
    plain = re.sub(r"[^A-Za-z0-9._ -]", "_", name)
    return {
        "Content-Type": "application/octet-stream",
        "Content-Disposition": f"attachment; filename=\"{plain}\"; filename*=UTF-8''{quote(name, safe='')}",
    }


class Download(StreamingResponse):
    """`read` must give `size` bytes. If it fails, the connection is closed short of them. `tag` names the content."""

    def __init__(
        self,
        user_request: UserRequest,
        read: Callable[[Client], Iterator[bytes]],
        size: int,
        tag: str,
        headers: Mapping[str, str],
    ) -> None:
        self._pieces = _pieces(user_request, read, size)
        own = {
            "Content-Length": str(size),
            # Compressing would drop the length.
            "Content-Encoding": "identity",
            # Without one, Chromium takes a download that is shorter than its length for complete.
            "ETag": f'"{tag}"',
            # Or nginx would spool it to its disk.
            "X-Accel-Buffering": "no",
        }
        # The first piece is read now, while a refusal can still be a page.
        super().__init__(chain([next(self._pieces, b"")], self._pieces), headers={**headers, **own})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        except BedkeeperError as error:
            _log.warning("A download broke off. %s", error.message)
        finally:
            self._pieces.close()


def _pieces(
    user_request: UserRequest, read: Callable[[Client], Iterator[bytes]], size: int
) -> Generator[bytes, None, None]:
    # The request's own client is closed before the first byte is sent.
    with user_request.request.app.state.connect(user_request.credentials.token) as lab:
        for piece in read(lab):
            size -= len(piece)
            if size < 0:
                break
            yield piece
            if not size:
                return
    if size:
        raise Incomplete("The hub's copy does not have the size that it listed.")
