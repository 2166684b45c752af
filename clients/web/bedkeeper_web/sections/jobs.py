"""Jobs."""

import hashlib
import json
from contextlib import suppress

from starlette.responses import Response

from bedkeeper.contract.typed_values import whole_number
from bedkeeper_web.auth import UserRequest
from bedkeeper_web.forms import REASON, Action, Field
from bedkeeper_web.rendering import Page, page

_LONGEST_SHOWN = 256 * 1024


def job(user_request: UserRequest) -> Response:
    return page("job", user_request, {"job": user_request.lab.jobs.get(user_request["id"])})


def logs(user_request: UserRequest) -> Response:
    number = min(whole_number(user_request["page"] or "1", "page"), 2**32)
    logs = next(user_request.lab.jobs.report(user_request["job"], first_page=number - 1))
    return page("logs", user_request, {"job_id": user_request["job"], "logs": logs, "number": number})


def evidence(user_request: UserRequest) -> Response:
    content = user_request.lab.jobs.evidence(user_request["job"], user_request["digest"])
    if user_request["download"]:
        saved = {"Content-Disposition": 'attachment; filename="evidence.json"'}
        return Response(content, headers=saved, media_type="application/octet-stream")
    text = content[:_LONGEST_SHOWN].decode(errors="replace")
    with suppress(ValueError, RecursionError):
        text = json.dumps(json.loads(text), indent=2)
    shown = {"job_id": user_request["job"], "digest": hashlib.sha256(content).hexdigest(), "text": text}
    return page("evidence", user_request, shown | {"is_cut": len(content) > _LONGEST_SHOWN})


def dispose(user_request: UserRequest) -> None:
    job, reason, force = user_request["job"], user_request["reason"], bool(user_request["force"])
    user_request.lab.jobs.dispose(job, reason, force=force, request_id=user_request["request_id"])


_FORCE = Field("force", "Although its runner may live", kind="checkbox", flag="--force")
PAGES: dict[str, Page] = {"/job": job, "/logs": logs, "/evidence": evidence}
ACTIONS = (Action("dispose", "Dispose", dispose, [REASON, _FORCE], tone="danger"),)
