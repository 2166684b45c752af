"""Wheels, a project with a build script, and an index that wants a password."""

import base64
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from bedkeeper_common.ports import Ports
from tests.support.gateway import zipped

PASSWORD = "s3cret/of-the-index"


def wheel(name, version="1.0", code="", *, metadata="", entry_points=""):
    """Its file name and its content."""
    info = f"{name}-{version}.dist-info"
    files = {
        f"{name}/__init__.py": f"VERSION = {version!r}\n{code}",
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{metadata}",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/entry_points.txt": entry_points,
    }
    files[f"{info}/RECORD"] = "".join(f"{each},,\n" for each in [*files, f"{info}/RECORD"])
    return f"{name}-{version}-py3-none-any.whl", zipped(files)


def project(script=""):
    """A bundle's files for the package `built`, whose build runs `script` and stores its `SEEN`."""
    backend = f"""
import os, time, zipfile
def build_wheel(folder, *_, **__):
    SEEN = None
    {script}
    with zipfile.ZipFile(f"{{folder}}/built-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("built.py", f"SEEN = {{SEEN!r}}")
        wheel.writestr("built-1.dist-info/METADATA", "Metadata-Version: 2.1\\nName: built\\nVersion: 1\\n")
        wheel.writestr("built-1.dist-info/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any\\n")
        wheel.writestr("built-1.dist-info/RECORD", "")
    open("test_litter.py", "w").write("def test_litter(): assert False")
    return "built-1-py3-none-any.whl"
"""
    settings = '[project]\nname = "built"\nversion = "1"\n'
    settings += '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
    return {"pyproject.toml": settings, "backend.py": backend}


@contextmanager
def private_index(wheels):
    """Gives its URL, with the login, and the paths that it has been asked for."""
    asked = []

    class Request(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            name = self.path.strip("/").rpartition("/")[2]
            own = [each for each in wheels if each.startswith(f"{name}-")]
            links = "".join(f'<a href="http://127.0.0.1:{port}/files/{each}">{each}</a>' for each in own)
            body = wheels.get(name, links.encode())
            is_known = self.headers["Authorization"] == "Basic " + base64.b64encode(f"lab:{PASSWORD}".encode()).decode()
            self.send_response((200 if body else 404) if is_known else 401)
            self.send_header("Content-Type", "application/zip" if name in wheels else "text/html")
            self.end_headers()
            self.wfile.write(body if is_known and self.command == "GET" else b"")

        def do_HEAD(self):
            self.do_GET()

        def log_message(self, *_):
            pass

    with Ports() as ports, ThreadingHTTPServer(("127.0.0.1", port := ports.any()), Request) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        try:
            yield f"http://lab:{PASSWORD.replace('/', '%2F')}@127.0.0.1:{port}/simple", asked
        finally:
            server.shutdown()
