"""The adapter, against servers that misbehave."""

import json
import ssl
from datetime import timedelta

import pytest

from bedkeeper_common.callers import Service
from tests.support.certificates import self_signed
from tests.support.hub import running_hub
from tests.support.jobs import answering
from tests.support.scripted import http_server, mcp

KEY = "s3cret/key"
GATEWAY = {
    "credential": "${secret:key}",
    "actor_header": "X-Actor",
    "actor_pattern": "[a-z/]+",
    "refused_tools": ["wipe"],
}


@pytest.fixture(scope="module")
async def adapter(postgres, tmp_path_factory):
    secrets = tmp_path_factory.mktemp("secrets")
    (secrets / "key").write_text(f"\ufeff{KEY}\r\n")
    async with running_hub(postgres.new_database(), Service.GATEWAY_ADAPTER, secrets=secrets) as hub:
        yield (await hub.service(Service.DISPATCH)).adapter


@pytest.fixture
def call(adapter):
    async def call(answer=None, *, pages=(["submit"],), actor="alice/job", tls=None, timeout=60, **gateway):
        """Gives the adapter's response, and the method of each request that the server got."""
        heard, respond = [], mcp(pages, answer or (lambda request, _: answering(request, {})))
        with http_server(
            lambda request, headers: heard.append(request["method"]) or respond(request, headers), tls
        ) as url:
            response = await adapter.CallTool(
                gateway=GATEWAY | {"target": url} | gateway,
                actor=actor,
                tool="submit",
                arguments=b"{}",
                timeout=timedelta(seconds=timeout),
            )
        assert KEY not in str(response)
        return response, heard

    return call


async def test_a_refused_tool_on_any_page_stops_the_call(call):
    response, heard = await call(pages=[["submit"], [], ["wipe"]])
    assert ("exceeds run permission" in response.not_sent, heard.count("tools/list"), "tools/call" in heard) == (
        True,
        3,
        False,
    )


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"actor": "alice:job"}, "does not fit"),
        ({"actor": "alice\n", "actor_pattern": "(?s).*"}, "does not fit"),
        ({"credential": "${secret:other}"}, "BEDKEEPER_SECRET_OTHER"),
        ({"target": "http://127.0.0.1:99999/${secret:key}"}, "no possible port"),
        ({"ca": "not PEM"}, "not PEM"),
    ],
)
async def test_what_cannot_be_right_causes_no_request(call, options, words):
    response, heard = await call(**options)
    assert (words in response.not_sent, heard) == (True, [])


async def test_plain_http_needs_loopback_or_leave(call, monkeypatch):
    monkeypatch.setattr("bedkeeper_gateway_adapter.rpc.is_loopback", lambda _: False)
    assert "in the clear" in (await call())[0].not_sent
    assert (await call(insecure=True))[0].reply


async def test_a_reply_comes_back_raw_with_the_key_masked_also_from_an_event_stream(call):
    def echo(request, headers):
        reply = json.dumps(
            answering(request, {"ok": False, "error": headers["Authorization"], "actor": headers["X-Actor"]})
        )
        return 200, {"Content-Type": "text/event-stream"}, f'data: {{"method": "note"}}\n\ndata: {reply}\n\n'.encode()

    answer = json.loads((await call(echo))[0].reply)["result"]["structuredContent"]
    assert answer == {"ok": False, "error": "Bearer ***", "actor": "alice/job"}


@pytest.mark.parametrize(
    ("status", "headers", "body", "words"),
    [
        (307, {"Location": "/mcp"}, b"", "a redirect"),
        (502, {}, b"", "HTTP 502"),
        (200, {}, b'{"id": 99, "result": {}}', "not a JSON-RPC response"),
        (200, {}, b"[" * 100_000, "not a JSON-RPC response"),
        (200, {"Content-Length": "9"}, b"{", "connection broke"),
        (200, {"Content-Encoding": "gzip"}, b"", "compressed"),
        (200, {}, 61 * 2**20, "over 60 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_call_with_no_usable_reply_may_have_been_sent_and_is_not_sent_again(call, status, headers, body, words):
    response, heard = await call(lambda *_: (status, headers, bytes(body)))
    assert (words in response.may_have_been_sent, heard.count("tools/call")) == (True, 1)


async def test_a_gateway_under_tls_must_have_the_named_issuer(call, tmp_path):
    (certificate, key), (other, _) = self_signed(tmp_path / "right"), self_signed(tmp_path / "other")
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    assert (await call(tls=tls, ca=certificate.read_text()))[0].reply
    response, heard = await call(tls=tls, ca=other.read_text())
    assert ("CERTIFICATE_VERIFY_FAILED" in response.not_sent, heard) == (True, [])
