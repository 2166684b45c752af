"""One HTTP request to a power controller, on a connection of its own, with no retry, redirect or proxy."""

import asyncio
import hashlib
import json
import ssl
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any

import httpx2

from bedkeeper.errors import CommandUnknown, DeviceUnavailable

_CONNECT_TIMEOUT = timedelta(seconds=10)
_LONGEST_ANSWER = 2**20


@dataclass(frozen=True)
class Answer:
    status: int
    body: bytes

    def at(self, *path: str) -> Any:
        """The value at a path in its JSON, or None."""
        try:
            value = json.loads(self.body)
            for name in path:
                value = value[name]
        except (ValueError, LookupError, TypeError, RecursionError):
            return None
        return value


class Controller:
    def __init__(self, name: str, url: str, fingerprint: str = "", login: tuple[str, str] | None = None) -> None:
        self.name = f"{name} at {url}"
        self._url, self._fingerprint, self._login = url, fingerprint, login

    async def ask(
        self, method: str, path: str, limit: timedelta, require_allowed: Callable[[], None] = lambda: None, **parts: Any
    ) -> Answer:
        """Raises DeviceUnavailable if it could not connect, and CommandUnknown if the answer was lost."""

        async def before_each_step(event: str, _: object) -> None:
            # Connecting can take long enough for the lease to end.
            if event.endswith("send_request_headers.started"):
                require_allowed()

        timeouts = httpx2.Timeout(None, connect=_CONNECT_TIMEOUT.total_seconds())
        http = httpx2.AsyncClient(verify=_tls(self._fingerprint), auth=self._login, timeout=timeouts, trust_env=False)
        try:
            async with (
                asyncio.timeout(limit.total_seconds()),
                http,
                http.stream(method, self._url + path, extensions={"trace": before_each_step}, **parts) as response,
            ):
                body = b""
                async for chunk in response.aiter_bytes():
                    if len(body := body + chunk) > _LONGEST_ANSWER:
                        raise CommandUnknown(f"The answer of {self.name} is over 1 MiB.")
                return Answer(response.status_code, body)
        except (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.InvalidURL) as error:
            cause = str(error).rstrip(".") or "it did not answer"
            if "CERTIFICATE_VERIFY_FAILED" in cause:
                cause += ". For Redfish, an admin can give its certificate_sha256 in the manifest"
            raise DeviceUnavailable(f"The agent cannot connect to {self.name}: {cause}.") from error
        except (httpx2.HTTPError, OSError) as error:
            raise CommandUnknown(f"The answer of {self.name} was lost, or did not come in time.") from error

    def require_accepted(self, answer: Answer, explanation: str = "") -> None:
        """A redirect is no refusal: a server may act and then point to the result."""
        if not 200 <= answer.status < 300:
            failure = DeviceUnavailable if 400 <= answer.status < 500 else CommandUnknown
            raise failure(f"The answer of {self.name} was HTTP {answer.status}. {explanation}".strip())


@cache
def _tls(fingerprint: str) -> ssl.SSLContext:
    if not fingerprint:
        return ssl.create_default_context()

    class Pinned(ssl.SSLObject):
        def do_handshake(self) -> None:
            super().do_handshake()
            if (shown := hashlib.sha256(self.getpeercert(binary_form=True) or b"").hexdigest()) != fingerprint:
                raise ssl.SSLError(ssl.SSL_ERROR_SSL, f"its certificate's SHA-256 is {shown}, not the manifest's")

    # A controller's own certificate is often self-signed, out of date and made for another name.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode, context.sslobject_class = False, ssl.CERT_NONE, Pinned
    return context
