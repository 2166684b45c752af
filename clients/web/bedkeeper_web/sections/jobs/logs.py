"""One case's log, and a gateway's replies."""

import hashlib
import json
from contextlib import suppress

from starlette.responses import Response

from bedkeeper.api.dispatch.v1.dispatch_service_pb2 import CaseLog
from bedkeeper.contract.typed_values import whole_number
from bedkeeper.errors import NotFound
from bedkeeper_web.downloads import attachment
from bedkeeper_web.output_text import LONGEST_SHOWN
from bedkeeper_web.rendering import page
from bedkeeper_web.sections.jobs.cases import next_bad_case, place_of_log
from bedkeeper_web.user_request import UserRequest


def case(user_request: UserRequest) -> Response:
    job, number = (
        user_request.lab.jobs.get(user_request["job"]),
        whole_number(user_request["number"], "the case's number"),
    )
    if number > len(job.cases):
        raise NotFound(f"The job has no case {number:,}. It has {len(job.cases):,}.")
    found, (report_page, place) = job.cases[number - 1], place_of_log(job.cases, number)
    logs = next(user_request.lab.jobs.report(job, first_page=report_page)).cases
    is_stored = place < len(logs) and logs[place].case_id == found.case_id
    texts = _texts(logs[place]) if is_stored else []
    if user_request["download"]:
        if not is_stored:
            raise NotFound("The case's log has been pruned.")
        whole = "".join(f"== {title}\n{text}\n" for title, text in texts)
        return Response(whole, headers=attachment(f"{job.job_id[:8]}-case-{number}.txt"))
    shown = {"job": job, "case": found, "number": number, "texts": texts, "is_stored": is_stored}
    return page("case", user_request, shown | {"next_number": next_bad_case(job.cases, number)})


def _texts(log: CaseLog) -> list[tuple[str, str]]:
    """What the runner's report says comes first, unless the log has it too."""
    said = [(each.kind.capitalize(), each.text or each.message) for entry in log.entries for each in entry.messages]
    for entry in log.entries:
        said += [("Output", entry.output), ("Error output", entry.error_output)]
    texts = [
        *(each for each in said if each[1].strip() not in log.log),
        ("Log", log.log),
        *sorted(log.sessions.items()),
    ]
    return [(title, text) for title, text in texts if text]


def evidence(user_request: UserRequest) -> Response:
    content = user_request.lab.jobs.evidence(user_request["job"], user_request["digest"])
    if user_request["download"]:
        return Response(content, headers=attachment("evidence.json"))
    text = content[:LONGEST_SHOWN].decode(errors="replace")
    with suppress(ValueError, RecursionError):
        text = json.dumps(json.loads(text), indent=2)
    shown = {"job_id": user_request["job"], "digest": hashlib.sha256(content).hexdigest(), "text": text}
    return page("evidence", user_request, shown | {"is_cut": len(content) > LONGEST_SHOWN})
