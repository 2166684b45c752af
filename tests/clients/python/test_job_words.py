from bedkeeper.api.dispatch.v1 import job_pb2 as api
from bedkeeper.contract.job_words import case_words


def test_a_case_with_no_result_and_no_end_is_called_unfinished():
    case = api.Case(verdict=api.VERDICT_NO_VERDICT, missing=api.CONDITION_END_MARKER, next_action="Read its log.")
    assert case_words(case) == "The run stopped before this case finished. Read `bedkeeper job logs`."
    case.raw_result = "PASS"
    assert case_words(case) == "The gateway says PASS. Integrity unproven, missing: end_marker. Read its log."
