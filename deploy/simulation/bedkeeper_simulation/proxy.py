"""An HTTP proxy on loopback that stands in front of a gateway, and can lose or change what passes through it."""

import json
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPException
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, TypeAlias
from urllib.parse import parse_qsl, urlsplit

from bedkeeper.contract.job_files import COMPLETE_HEADER
from bedkeeper_common.ports import LOOPBACK

Message: TypeAlias = dict[str, Any]
# Given a JSON-RPC request and the way to pass one on, it gives the response. None hangs up with no answer.
Meddler: TypeAlias = Callable[[Message, Callable[[Message], Message]], Message | None]


class Proxy(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, upstream: str) -> None:
        super().__init__((LOOPBACK, 0), _Handler)
        self.upstream = urlsplit(upstream)
        self.url = f"http://{LOOPBACK}:{self.server_port}{self.upstream.path}"
        self.meddle: Meddler = lambda request, forward: forward(request)
        # Given a download's query and its chunks, it gives those to pass on. An OSError cuts the connection.
        self.meddle_download: Callable[[dict[str, str], Iterator[bytes]], Iterator[bytes]] = lambda _, chunks: chunks

    def lose_next_receipt(self, tool: str) -> None:
        """The gateway gets the call, and the caller never hears of it."""
        usual = self.meddle

        def lose(request: Message, forward: Callable[[Message], Message]) -> Message | None:
            response = usual(request, forward)
            if request.get("params", {}).get("name") != tool:
                return response
            self.meddle = usual
            return None

        self.meddle = lose


class _Handler(BaseHTTPRequestHandler):
    server: Proxy

    def do_POST(self) -> None:
        self._status = 200
        with suppress(OSError):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if (response := self.server.meddle(request, self._forward)) is not None:
                body = json.dumps(response).encode() if response else b""
                self.send_response(self._status)
                self.send_header("Content-Type", "application/json")
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body)

    def do_GET(self) -> None:
        """A download. Like the gateway's, its answer is in chunks, so that a cut cannot pass for its end."""
        with suppress(OSError, HTTPException), closing(HTTPConnection(self.server.upstream.netloc)) as connection:
            connection.request(self.command, self.path, headers=dict(self.headers))
            response = connection.getresponse()
            self.send_response(response.status)
            for name in ("Content-Type", COMPLETE_HEADER):
                if value := response.getheader(name):
                    self.send_header(name, value)
            self.send_header("Transfer-Encoding", "chunked")
            self.send_header("Connection", "close")
            self.end_headers()
            asked = dict(parse_qsl(urlsplit(self.path).query))
            for chunk in self.server.meddle_download(asked, iter(response.read1, b"")):
                self.wfile.write(b"%x\r\n%b\r\n" % (len(chunk), chunk))
            self.wfile.write(b"0\r\n\r\n")

    def do_DELETE(self) -> None:
        self.do_GET()

    def log_message(self, *_: Any) -> None:
        pass

    def _forward(self, request: Message) -> Message:
        headers = {name: value for name, value in self.headers.items() if name.lower() != "content-length"}
        with closing(HTTPConnection(self.server.upstream.netloc)) as connection:
            connection.request("POST", self.server.upstream.path, json.dumps(request), headers)
            response = connection.getresponse()
            self._status = response.status
            return dict(json.loads(response.read() or "{}"))


@contextmanager
def proxy_to(upstream: str) -> Iterator[Proxy]:
    with Proxy(upstream) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
