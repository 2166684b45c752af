"""The client does no harm to the program that it is part of."""

import json
import subprocess

import pytest

from tests.support.lab import Shell


def printed_by(shell, script, *arguments):
    with shell.python(script, *arguments) as program:
        output = program.communicate()[0]
    assert program.returncode == 0, output
    return output


def test_an_import_changes_nothing_in_the_process():
    script = """
import gc, importlib, locale, logging, os, pkgutil, signal, subprocess, sys, threading

def state():
    return {
        "environment": subprocess.check_output(["env"]),
        "gc": (gc.isenabled(), gc.get_threshold(), gc.get_freeze_count()),
        "signals": [signal.getsignal(number) for number in signal.valid_signals()],
        "logging": (logging.root.level, logging.root.handlers[:], logging.getLoggerClass()),
        "threads": threading.enumerate(),
        "hooks": (sys.excepthook, threading.excepthook, sys.stdout, sys.stderr, sys.path[:]),
        "locale": locale.setlocale(locale.LC_ALL),
    }

before = state()
import bedkeeper
for module in pkgutil.walk_packages(bedkeeper.__path__, "bedkeeper."):
    if module.name != "bedkeeper.__main__":
        importlib.import_module(module.name)
print([name for name, now in state().items() if now != before[name]], "grpc" in sys.modules)
"""
    assert printed_by(Shell({}), script) == "[] True\n"


def test_a_program_with_grpc_of_its_own_can_still_use_that_in_a_forked_child(alice):
    script = """
import os, grpc
from bedkeeper import Client

def ask():
    with grpc.insecure_channel(os.environ["BEDKEEPER_ADDRESS"], [("grpc.enable_http_proxy", 0)]) as channel:
        return channel.unary_unary("/grpc.health.v1.Health/Check")(b"")

with Client() as lab:
    lab.beds()
    for _ in range(8):
        answer = ask()
        if (child := os.fork()) == 0:
            os._exit(ask() != answer)
        assert os.waitpid(child, 0)[1] == 0
"""
    printed_by(alice, script)


@pytest.mark.parametrize("own_grpc", ["", "import grpc"], ids=["alone", "beside the program's gRPC"])
def test_a_forked_child_is_refused_at_once_and_its_parent_keeps_the_lease(alice, own_grpc):
    script = f"""
import atexit, multiprocessing, os, sys
{own_grpc}
from bedkeeper import BedkeeperError, Client

USES = [
    lambda: lab.beds(), lambda: Client().beds(), lambda: next(iter(lab.leases.watch())), lambda: bed.fence(),
    lambda: bed.checkpoint(), lambda: bed.device("lb0").__enter__(), lambda: bed.release(), lambda: lab.release(bed),
]

def use(number):
    USES[number]()

with Client() as lab, lab.hold() as bed:
    atexit.register(lab.close)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        for number in range(len(USES)):
            try:
                pool.apply(use, [number])
            except BedkeeperError as error:
                assert "was forked" in error.message, error
            else:
                sys.exit(f"Use {{number}} was not refused")
    for way in ("leaves the block", "exits"):
        if (child := os.fork()) == 0:
            if way == "exits":
                sys.exit(0)
            break
        assert os.waitpid(child, 0)[1] == 0
        bed.fence()
print("parent" if child else "child")
"""
    output = printed_by(Shell(alice.env | {"GRPC_VERBOSITY": "error"}), script)
    assert output.splitlines() == ["child", "parent"]


def test_a_holders_subprocess_is_not_touched_by_grpc(alice):
    script = """
import subprocess
from bedkeeper import Client
with Client() as lab, lab.hold():
    for _ in range(20):
        assert b"GRPC_ENABLE" not in subprocess.check_output(["env"], preexec_fn=lambda: None)
"""
    assert "fork" not in printed_by(Shell(alice.env | {"GRPC_VERBOSITY": "info"}), script)


CONSOLE = {"OTEL_TRACES_EXPORTER": "console"}


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"OTEL_TRACES_EXPORTER": "zipkin"}, "'zipkin' is not installed"),
        ({"OTEL_PYTHON_TRACER_PROVIDER": "missing"}, "OTEL_PYTHON_TRACER_PROVIDER"),
        (CONSOLE | {"OTEL_ATTRIBUTE_COUNT_LIMIT": "many"}, "sends no traces"),
        (CONSOLE | {"OTEL_BSP_MAX_QUEUE_SIZE": "-1"}, "sends no traces"),
        ({"OTEL_TRACES_EXPORTER": "none, console", "OTEL_PROPAGATORS": "missing"}, '"name": "ListBeds"'),
    ],
    ids=str,
)
def test_no_opentelemetry_setting_stops_a_command_or_spoils_its_json(alice, settings, said):
    with Shell(alice.env | settings).running("bed", "list", "--json", stderr=subprocess.PIPE) as command:
        answer, warnings = command.communicate()
    assert (command.returncode, json.loads(answer)) == (0, alice.json("bed", "list")), warnings
    assert said in warnings


@pytest.mark.parametrize(
    "settings",
    [
        {"OTEL_TRACES_EXPORTER": "zipkin", "OTEL_PYTHON_TRACER_PROVIDER": "missing"},
        CONSOLE | {"OTEL_PROPAGATORS": "missing"},
    ],
    ids=str,
)
def test_no_opentelemetry_setting_stops_a_service(lab, alice, settings):
    with lab.replica("leases", **settings) as (address, _), alice.client(endpoints={"leases": address}) as client:
        assert list(client.leases.live()) == []
