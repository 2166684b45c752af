"""The order in which a job's cases are shown, and where each one's log is."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

from bedkeeper.api.dispatch.v1 import job_pb2 as api
from bedkeeper.api.dispatch.v1.job_pb2 import Case
from bedkeeper.contract.enums import word_for

_WORST_FIRST = (api.VERDICT_FAIL, api.VERDICT_NO_VERDICT, api.VERDICT_SKIPPED, api.VERDICT_PASS)
_BAD = _WORST_FIRST[:2]


def failures_first(cases: Sequence[Case], containing: str = "") -> list[tuple[int, Case]]:
    """Each with its number in the job, from 1. Ids may repeat, so the number is what names a case."""
    wanted = containing.casefold()
    numbered = [(number, case) for number, case in enumerate(cases, 1) if wanted in case.case_id.casefold()]
    # In a run that was stopped no case has a verdict, and those that claim to have passed matter least.
    return sorted(
        numbered, key=lambda each: (_WORST_FIRST.index(each[1].verdict), each[1].raw_result.lower() == "pass")
    )


def verdict_counts(cases: Sequence[Case]) -> dict[str, int]:
    counts = Counter(case.verdict for case in cases)
    return {word_for(api.Verdict, verdict): counts[verdict] for verdict in _WORST_FIRST if counts[verdict]}


def next_bad_case(cases: Sequence[Case], number: int) -> int | None:
    """The number of the case that is listed after this one, if both failed or have no verdict."""
    bad = [each for each, case in failures_first(cases) if case.verdict in _BAD]
    return dict(pairwise(bad)).get(number)


def place_of_log(cases: Sequence[Case], number: int) -> tuple[int, int]:
    """The page of the job's report, and the place on it, both from 0. Each page came in one reply."""
    replies = [case.evidence for case in cases[:number]]
    return list(dict.fromkeys(replies)).index(replies[-1]), replies.count(replies[-1]) - 1
