import re

from google.rpc import code_pb2

from bedkeeper import errors
from bedkeeper.api.errors.v1.errors_pb2 import Reason
from tests.support.tools import ROOT

REASONS = Reason.keys()[1:]


def test_each_reason_has_its_own_class_and_the_code_that_the_proto_and_the_docs_state():
    proto = (ROOT / "proto/bedkeeper/api/errors/v1/errors.proto").read_text()
    stated = {reason: code for code, reason in re.findall(r";\n+  // ([A-Z_]+)\.[^=]*?\n  (REASON_\w+) =", proto)}
    documented = dict(
        re.findall(r"^\| `(\w+)` \| (\w+) \|", (ROOT / "docs/reference/api.md").read_text(), re.MULTILINE)
    )
    found = {reason: errors.error_for(reason, "") for reason in REASONS}
    assert {reason: code_pb2.Code.Name(error.code) for reason, error in found.items()} == stated
    assert documented == {reason.removeprefix("REASON_"): code for reason, code in stated.items()}
    assert len({type(error) for error in found.values()}) == len(REASONS)


def test_a_reason_from_a_newer_server_is_kept_and_not_taken_for_a_refusal():
    error = errors.error_for("SOMETHING_NEW", "words")
    assert (error.reason, isinstance(error, errors.Refused)) == ("SOMETHING_NEW", False)
