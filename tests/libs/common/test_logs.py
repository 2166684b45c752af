import json
import subprocess
import sys

_PROGRAM = """
import logging
from bedkeeper_common import logs

logs.configure("leases")
grpc_log = logging.getLogger("grpc._cython.cygrpc")
grpc_log.error("ExecuteBatchError raised in core by servicer method [/LeaseService/ListLeases]")
grpc_log.error("Unexpected [KeyError] raised by servicer method [/LeaseService/ListLeases]")
"""


def test_a_caller_that_hangs_up_on_its_answer_is_no_error_and_grpcs_other_errors_are():
    written = subprocess.run([sys.executable, "-c", _PROGRAM], capture_output=True, text=True, check=True).stderr
    lines = map(json.loads, written.splitlines())
    assert [(line["level"], line["event"].split()[0]) for line in lines] == [("error", "Unexpected")]
