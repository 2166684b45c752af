import pytest

from bedkeeper.api.dispatch.v1 import job_pb2 as api
from bedkeeper.contract.job_words import case_words, job_status
from bedkeeper_dispatch.notice_source import summary_of

RESULTS = [api.PREMISE_RESULTS_BELONG]


def test_a_case_with_no_result_and_no_end_is_called_unfinished():
    case = api.Case(verdict=api.VERDICT_NO_VERDICT, missing=api.CONDITION_END_MARKER, next_action="Read its log.")
    assert case_words(case) == "The run stopped before this case finished. Read `bedkeeper job logs`."
    case.raw_result = "PASS"
    assert case_words(case) == "The gateway says PASS. Integrity unproven, missing: end_marker. Read its log."


@pytest.mark.parametrize(
    ("fields", "status"),
    [
        ({"exit_code": 0, "shows": RESULTS, "succeeded": True}, "succeeded"),
        ({"exit_code": 1, "shows": RESULTS}, "failed"),
        ({"exit_code": 0, "shows": RESULTS}, "did not succeed"),
        ({"exit_code": 0, "shows": RESULTS, "uncertified": RESULTS}, "ran before certification"),
        ({"exit_code": 1, "shows": RESULTS, "uncertified": RESULTS}, "failed"),
        ({"exit_code": 0, "uncertified": RESULTS}, "did not succeed"),
    ],
)
def test_a_job_that_ran_has_the_same_status_in_its_notice(fields, status):
    job = api.Job(state=api.JOB_STATE_ENDED, outcome=api.OUTCOME_ACCEPTED, **fields)
    assert (job_status(job), job_status(summary_of(job))) == (status, status)
