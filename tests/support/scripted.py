"""MCP servers that give answers which Bedkeeper's gateway never gives."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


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
