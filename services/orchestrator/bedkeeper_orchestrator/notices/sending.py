"""One try at a webhook or at Apprise. Neither library is loaded until a destination needs it."""

import asyncio
import base64
import hmac
import json
import re
import sys
import time
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING

from bedkeeper.api.orchestrator.v1.notice_pb2 import Notice, NoticeKind
from bedkeeper.contract.destinations import SECRET_PREFIX, is_webhook, scheme_of
from bedkeeper.contract.enums import word_for
from bedkeeper.contract.json_form import json_form
from bedkeeper.errors import InvalidArgument
from bedkeeper_orchestrator.notices.destinations import Target

if TYPE_CHECKING:
    import httpx2

TRY_TIMEOUT = timedelta(seconds=20)
_SECRET_BYTES = range(24, 65)
_APPRISE_PROGRAM = Path(__file__).with_name("apprise_program.py")
# Where a chat service would see a mention: @name, <@id>, <!channel>, and @everyone even inside a word.
_MENTION = re.compile(r"(?<!\w)@|@(?=(?:everyone|here|channel|all|room)\b)|<(?=[!#])", re.IGNORECASE)


class Sender:
    """For one task at a time. It keeps its connection, or its process of Apprise, until it is closed."""

    def __init__(self) -> None:
        self._http: httpx2.AsyncClient | None = None
        self._apprise: asyncio.subprocess.Process | None = None

    async def aclose(self) -> None:
        if self._http:
            await self._http.aclose()
        await self._stop_apprise()

    async def require_usable(self, target: Target) -> None:
        """Sends nothing. No error quotes the URL, since refusals are logged."""
        if not scheme_of(target.url):
            raise InvalidArgument("A destination's URL starts with a scheme, such as https:// or mailtos://.")
        if is_webhook(target.url):
            _key_in(target.secret)
            await asyncio.to_thread(_require_webhook_url, target.url)
            return
        if target.secret:
            raise InvalidArgument("Only a webhook has a secret. Put Apprise's credentials in its URL.")
        failure = "Apprise did not answer."
        with suppress(TimeoutError):
            async with asyncio.timeout(TRY_TIMEOUT.total_seconds()):
                failure = await self._ask_apprise({"url": target.url})
        if failure:
            raise InvalidArgument(failure)

    async def send(self, target: Target, notice: Notice) -> str:
        """Why it failed, or nothing if the destination took it."""
        try:
            async with asyncio.timeout(TRY_TIMEOUT.total_seconds()):
                if is_webhook(target.url):
                    return await self._post(target, notice)
                # The title holds nothing that a user typed, since services escape only the body.
                title = f"Bedkeeper: {word_for(NoticeKind, notice.kind).replace('_', ' ')}"
                body = _MENTION.sub("\\g<0>\N{ZERO WIDTH SPACE}", notice.message) + f"\n\nNotice {notice.notice_id}"
                return await self._ask_apprise({"url": target.url, "title": title, "body": body})
        except TimeoutError:
            await self._stop_apprise()
            return f"No answer came within {TRY_TIMEOUT.seconds} s."

    async def _post(self, target: Target, notice: Notice) -> str:
        http = self._http = self._http or await asyncio.to_thread(_http_client)
        import httpx2

        data = json_form(notice)
        body = json.dumps({"type": f"notice.{data['kind']}", "timestamp": data["at"], "data": data}).encode()
        now = str(int(time.time()))
        signature = hmac.digest(_key_in(target.secret), f"{notice.notice_id}.{now}.".encode() + body, "sha256")
        headers = {
            "content-type": "application/json",
            "webhook-id": notice.notice_id,
            "webhook-timestamp": now,
            "webhook-signature": f"v1,{base64.b64encode(signature).decode()}",
        }
        try:
            # As a stream, so that an answer of any size is left unread.
            async with http.stream("POST", target.url, content=body, headers=headers) as response:
                return "" if response.is_success else f"It answered HTTP {response.status_code}."
        except (httpx2.HTTPError, httpx2.InvalidURL) as error:
            return f"{type(error).__name__}: {error}"[:300]

    async def _ask_apprise(self, request: dict[str, str]) -> str:
        process = self._apprise = self._apprise or await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", _APPRISE_PROGRAM),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.DEVNULL,
        )
        assert process.stdin
        assert process.stdout
        if process.returncode is None:
            process.stdin.write(json.dumps(request).encode() + b"\n")
        if answer := await process.stdout.readline():
            return str(json.loads(answer))
        await self._stop_apprise()
        return "Apprise stopped without an answer. Check that it is installed on the hub."

    async def _stop_apprise(self) -> None:
        process, self._apprise = self._apprise, None
        if process:
            with suppress(ProcessLookupError):
                process.kill()
            await process.communicate()


def _http_client() -> "httpx2.AsyncClient":
    import httpx2

    return httpx2.AsyncClient(timeout=None)


def _require_webhook_url(url: str) -> None:
    import httpx2

    with suppress(httpx2.InvalidURL, ValueError):
        parsed = httpx2.URL(url)
        if parsed.host and 0 < (80 if parsed.port is None else parsed.port) < 2**16:
            return
    raise InvalidArgument("The webhook's URL has no valid host and port.")


def _key_in(secret: str) -> bytes:
    with suppress(ValueError):
        key = base64.b64decode(secret.removeprefix(SECRET_PREFIX), validate=True)
        if secret.startswith(SECRET_PREFIX) and len(key) in _SECRET_BYTES:
            return key
    raise InvalidArgument(f'A webhook\'s secret is "{SECRET_PREFIX}" and the base64 of 24 to 64 random bytes.')
