"""Runs the `bedkeeper` command in a process that is forked from a warm one, which spares most of its start-up."""

import atexit
import gc
import json
import os
import subprocess
import sys
import tempfile
import threading
from functools import cache
from importlib import import_module
from pathlib import Path

_ONE_AT_A_TIME = threading.Lock()
_IMPORTED_LATE = ("bedkeeper.client", "importlib.metadata", "rich.console", "rich.table", "typer._adapters")


def run_forked(arguments, env):
    with _ONE_AT_A_TIME, tempfile.TemporaryDirectory() as folder:
        out, err = Path(folder, "out"), Path(folder, "err")
        order = {"arguments": list(map(str, arguments)), "env": env, "output": [str(out), str(err)]}
        try:
            print(json.dumps(order), file=_parent().stdin, flush=True)
            code = int(_parent().stdout.readline())
        except BaseException:  # Or the next command would be given this one's answer.
            _parent().kill()
            _parent.cache_clear()
            raise
        return subprocess.CompletedProcess(arguments, code, out.read_text(), err.read_text())


@cache
def _parent():
    parent = subprocess.Popen(
        [sys.executable, "-P", __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )
    atexit.register(parent.communicate)
    return parent


def _serve():
    import typer

    from bedkeeper.cli import app, main

    for module in _IMPORTED_LATE:
        import_module(module)
    app.app = typer.main.get_command(app.app)
    gc.freeze()
    for order in map(json.loads, sys.stdin):
        if (child := os.fork()) == 0:
            for descriptor, path in enumerate([os.devnull, *order["output"]]):
                os.dup2(os.open(path, os.O_RDWR | os.O_CREAT), descriptor)
            os.environ.clear()
            os.environ.update(order["env"])
            sys.argv = ["bedkeeper", *order["arguments"]]
            main()
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)


if __name__ == "__main__":
    _serve()
