"""Adds an index's credentials outside the job's isolation, since a package's build script can read all that uv has."""

import base64
import hmac
import re
import secrets
import ssl
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import httpx2

from bedkeeper_gateway.packages.sources import Sources, without_credentials

_TIMEOUT_S = 60
_SHUTDOWN_POLL_S = 0.01
_PACKAGE_FILE = re.compile(r".*\.(whl|zip|tgz|tar(\.\w+)?)(\.metadata)?")
_ASKED = ("Accept", "Range", "User-Agent")
_ANSWERED = ("Content-Type", "Content-Range", "Accept-Ranges")


@contextmanager
def relay_to(url: str, sources: Sources) -> Iterator[str]:
    """Gives a loopback URL to use in its place, with a password that is worth nothing afterwards."""
    with _client_for(url, sources) as client, _Relay(url, client) as relay:
        threading.Thread(target=relay.serve_forever, args=(_SHUTDOWN_POLL_S,), daemon=True).start()
        try:
            yield relay.origin.replace("://", f"://{relay.login}@") + urlsplit(url).path
        finally:
            relay.shutdown()


def _client_for(url: str, sources: Sources) -> httpx2.Client:
    parts, network = urlsplit(url), sources.network
    is_trusted = not {parts.hostname, f"{parts.hostname}:{parts.port}"}.isdisjoint(sources.trusted_hosts)
    tls = ssl.create_default_context(cafile=network.get("SSL_CERT_FILE"), capath=network.get("SSL_CERT_DIR"))
    direct = [each.strip().lstrip(".") for each in network.get("NO_PROXY", "").split(",")]
    is_direct = any(each == "*" or f".{parts.hostname}".endswith(f".{each}") for each in direct)
    return httpx2.Client(
        auth=(unquote(parts.username or ""), unquote(parts.password or "")),
        headers={"Accept-Encoding": "identity"},
        verify=False if is_trusted else tls,
        proxy=None if is_direct else network.get(f"{parts.scheme.upper()}_PROXY", network.get("ALL_PROXY")),
        timeout=_TIMEOUT_S,
        trust_env=False,
    )


class _Relay(ThreadingHTTPServer):
    # uv opens dozens of connections at once.
    request_queue_size = 128

    def __init__(self, url: str, client: httpx2.Client) -> None:
        super().__init__(("127.0.0.1", 0), _Request)
        parts = urlsplit(without_credentials(url))
        self.client = client
        self.upstream = f"{parts.scheme}://{parts.netloc}"
        self.origin = f"http://127.0.0.1:{self.server_port}"
        self.login = f"job:{secrets.token_hex()}"
        self._page = re.compile(re.escape(unquote(parts.path).rstrip("/")) + r"(/[\w.-]+)?/?")

    def serves(self, target: str) -> bool:
        """Packages and their lists alone: the rest of a server's API may reveal or renew the credentials."""
        path = unquote(urlsplit(target).path)
        is_plain = target.startswith("/") and not re.search(r"/\.\.|[;\\]", path)
        return is_plain and bool(self._page.fullmatch(path) or _PACKAGE_FILE.fullmatch(path))

    def with_own_links(self, text: bytes) -> bytes:
        scheme, host = map(re.escape, self.upstream.encode().split(b"://"))
        return re.sub(rb'%b://(?:[^/\s"]*@)?%b(?=/)' % (scheme, host), self.origin.encode(), text)


class _Request(BaseHTTPRequestHandler):
    server: _Relay

    def do_GET(self) -> None:
        expected = b"Basic " + base64.b64encode(self.server.login.encode())
        if not hmac.compare_digest(self.headers.get("Authorization", "").encode(), expected):
            self.send_error(HTTPStatus.UNAUTHORIZED)
        elif not self.server.serves(self.path):
            self.send_error(HTTPStatus.FORBIDDEN)
        else:
            with suppress(ConnectionError):
                self._forward()

    def do_HEAD(self) -> None:
        self.do_GET()

    def log_message(self, *_: object) -> None:
        pass

    def _forward(self) -> None:
        relay, headers = self.server, {name: self.headers[name] for name in _ASKED if name in self.headers}
        try:
            with relay.client.stream(self.command, relay.upstream + self.path, headers=headers) as answer:
                self._pass_on(answer)
        except httpx2.HTTPError as error:
            print(f"error: Cannot reach {relay.upstream}: {error or 'no answer'}", flush=True)

    def _pass_on(self, answer: httpx2.Response) -> None:
        self.send_response(answer.status_code)
        if location := answer.headers.get("Location"):
            self.send_header("Location", self.server.with_own_links(location.encode()).decode())
        for name in filter(answer.headers.__contains__, _ANSWERED):
            self.send_header(name, answer.headers[name])
        if not answer.is_success:  # An error's page may quote the request.
            self.end_headers()
        elif _PACKAGE_FILE.fullmatch(urlsplit(self.path).path):
            for name in filter(answer.headers.__contains__, ("Content-Length", "Content-Encoding")):
                self.send_header(name, answer.headers[name])
            self.end_headers()
            self.wfile.writelines(answer.iter_raw())
        else:
            page = self.server.with_own_links(answer.read())
            self.end_headers()
            self.wfile.write(page)
