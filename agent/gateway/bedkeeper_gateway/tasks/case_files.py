"""The names and marks that the default runner's plugin writes, and the report's reader looks for."""

import hashlib

# Beside the report: the ids of all the cases that the run set out to run, as a JSON list.
COLLECTED = "bedkeeper-collected.json"
# Properties of a case: pytest's id for it, and that the test itself passed, whatever its subtests skipped.
NODE_ID, CALL_PASSED = "bedkeeper.node_id", "bedkeeper.call_passed"


def end_marker(case_id: str) -> str:
    return f"end case: {case_id}"


def log_name(case_id: str) -> str:
    return f"logs/{hashlib.sha256(case_id.encode(errors='replace')).hexdigest()[:32]}.log"
