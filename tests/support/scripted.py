"""MCP servers that give answers which Bedkeeper's gateway never gives."""

import base64
import hashlib
import json
import threading
import time
from contextlib import contextmanager, suppress
from datetime import datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.jobs import answering


@contextmanager
def http_server(respond, tls=None):
    """`respond(request, headers)` gives a JSON value, or (status, headers, body). It speaks HTTP/1.0. Gives its URL."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            answer = respond(json.loads(self.rfile.read(int(self.headers["Content-Length"]))), self.headers)
            is_raw = isinstance(answer, tuple)
            status, headers, body = (
                answer if is_raw else (200, {"Content-Type": "application/json"}, json.dumps(answer).encode())
            )
            with suppress(ConnectionError):
                self.send_response(status)
                for name, value in headers.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http{'s' * bool(tls)}://127.0.0.1:{server.server_port}/mcp"
        finally:
            server.shutdown()


def mcp(pages, call, version="1"):
    """A `respond` for a server that lists its tools on these pages."""

    def respond(request, headers):
        params = request.get("params", {})
        if request["method"] == "tools/call":
            return call(request, headers)
        if request["method"] == "initialize":
            result = {"protocolVersion": params["protocolVersion"], "serverInfo": {"name": "other", "version": version}}
        elif request["method"] == "tools/list":
            page = int(params.get("cursor", 0))
            result = {"tools": [{"name": name} for name in pages[page]]}
            result |= {"nextCursor": str(page + 1)} if page + 1 < len(pages) else {}
        else:
            return 202, {}, b""
        return {"jsonrpc": "2.0", "id": request["id"], "result": result}

    return respond


class Cexg:
    """The other gateway, as its protocol is described. A workbook here is b"PK" and a word for how its run goes."""

    def __init__(self, version):
        self.is_new = version >= "0.4.3"
        self.records, self.runs, self.sequences, self.heard = {}, [], [], []
        self.loses_submits = False
        self.skew = 0
        tools = [name for name in dir(self) if name.startswith(("lease_", "bed_", "probe_", "case_"))]
        self.respond = mcp([tools + ["build_install"] * (version >= "0.4.4")], self._call, version)

    def _call(self, request, headers):
        self.heard.append(tool := request["params"]["name"])
        if tool == "case_submit" and self.loses_submits:
            self.skew += 200
            return 502, {}, b""
        self.subject = f"run:{headers['X-Circle-Hub-Actor']}"
        return answering(request, {"ok": True} | getattr(self, tool)(**request["params"]["arguments"]))

    def lease_acquire(self):
        return {"lease_id": "L", "token": 7}

    def lease_release(self, lease_id, token):
        return {"released": (lease_id, token) == ("L", 7)}

    def bed_topology(self, lease_id, token):
        return {
            "topology": {"devices": [{"name": "LB0", "type": "负载均衡", "ipv4": ["198.51.100.150/28"], "ipv6": []}]}
        }

    def probe_show(self, lease_id, token, command, device_index):
        return {"output": {"show version": "Build: X1", "show ip address": "port1 198.51.100.150/28"}[command]}

    def case_submit(self, lease_id, token, xlsx_b64, request_id, not_after, **newer):
        assert newer.keys() == ({"dispatch_sequence", "sequence_scope"} if self.is_new else set())
        self.sequences += [newer["dispatch_sequence"]] if self.is_new else []
        workbook = base64.b64decode(xlsx_b64)
        digest, note = hashlib.sha256(workbook).hexdigest(), {"not_after_ignored": True} if self.is_new else {}
        if request_id in self.records:
            return {
                "ok": False,
                "error": "taken",
                "stage": "duplicate" if self.is_new else "admission",
                "reached_device": None,
            }
        is_late = not self.is_new and datetime.fromisoformat(not_after).timestamp() < time.time()
        stage = "admission" if is_late else None if workbook.startswith(b"PK") else "precheck"
        record = {"request_id": request_id, "xlsx_sha256": digest, "stage": stage, "reached_device": stage is None}
        self.records[request_id] = record | {"state": "rejected" if stage else "started", "task_id": request_id}
        if stage:
            return {"ok": False, "error": "refused", "stage": stage, "reached_device": False} | note
        self.runs.append(workbook)
        return {"task_id": request_id, "request_id": request_id, "sha256": digest} | note

    def case_request(self, request_id):
        times = {"gateway_time": time.time() + self.skew, "gc_before": 0, "journal_id": "J", "subject": self.subject}
        return {"found": request_id in self.records} | times | self.records.get(request_id, {})

    def case_status(self, task_id):
        return {"state": "done", "rc": 124 if self.runs[-1] == b"PK hangs" else 0, "log_tail": ""}

    def case_results(self, task_id):
        if self.runs[-1] == b"PK hangs":
            return {"channel": "not_completed"}
        words = {"1": "pass", "2": "FAIL", "3": None}
        cases = [
            {"case_id": n, "result": word, "log": f"end case: {n}\n", "log_stale": False} for n, word in words.items()
        ]
        return self.records[task_id] | {"channel": "ready", "ownership": "staging_directory", "cases": cases}
