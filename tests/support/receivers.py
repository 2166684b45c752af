"""Receivers of notices on loopback: a webhook that the reference library verifies, and a real SMTP server."""

import asyncio
import email
import email.policy
import threading
from contextlib import asynccontextmanager, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

from aiosmtpd.smtp import SMTP
from standardwebhooks import Webhook

SECRET = "whsec_" + "c2lnbi1tZS1pbi10aGUtdGVzdHMtb25seS0wMTIz"


@contextmanager
def running_webhook():
    """`tried` has every payload and `taken` those that got a 2xx. It answers only while `answering` is set."""
    hook = SimpleNamespace(tried=[], taken=[], status=204, answering=threading.Event())
    hook.answering.set()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            payload = Webhook(SECRET).verify(self.rfile.read(int(self.headers["content-length"])), dict(self.headers))
            assert payload["data"]["notice_id"] == self.headers["webhook-id"]
            status, is_answering = hook.status, hook.answering.is_set()
            hook.tried.append(payload)
            if not is_answering:
                hook.answering.wait()
                return
            if status < 300:
                hook.taken.append(payload)
            self.send_response(status)
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        hook.url = f"http://127.0.0.1:{server.server_port}/hook-path-is-secret"
        try:
            yield hook
        finally:
            hook.answering.set()
            server.shutdown()


@asynccontextmanager
async def running_mailbox():
    """`mails` has each message, and `url` is Apprise's for a copy to each user."""
    box = SimpleNamespace(mails=[])

    async def receive(_server, _session, envelope):
        mail = email.message_from_bytes(envelope.content, policy=email.policy.default)
        box.mails.append(SimpleNamespace(to=envelope.rcpt_tos, subject=mail["subject"], parts=_parts_of(mail)))
        return "250 OK"

    handler = SimpleNamespace(handle_DATA=receive)
    loop = asyncio.get_running_loop()
    async with await loop.create_server(lambda: SMTP(handler, hostname="localhost"), "127.0.0.1", 0) as server:
        port = server.sockets[0].getsockname()[1]
        box.url = f"mailto://127.0.0.1:{port}?smtp=127.0.0.1&mode=insecure&from=lab@lab.test&to={{user}}@lab.test"
        box.url += "&cto=600"  # Or Apprise would give up on a slow machine, and the mail could come twice.
        yield box


def _parts_of(mail):
    return {part.get_content_subtype(): part.get_content() for part in mail.walk() if not part.is_multipart()}
