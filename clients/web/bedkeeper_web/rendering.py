"""Fills the templates. Every value is escaped, and no template marks one as safe."""

from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from typing import TypeAlias
from urllib.parse import urlencode
from uuid import uuid4

import jinja2
from starlette.responses import HTMLResponse, Response

from bedkeeper.api.dispatch.v1 import job_pb2
from bedkeeper.api.identity.v1 import identity_service_pb2
from bedkeeper.api.inventory.v1 import bed_pb2
from bedkeeper.api.leases.v1 import lease_pb2
from bedkeeper.contract.durations import format_duration
from bedkeeper.contract.enums import word_for
from bedkeeper.contract.health_words import shared_device_faults, way_back
from bedkeeper.contract.job_words import case_note, job_kind, job_status
from bedkeeper.contract.lease_words import ending_words, event_words, labels_in_words, labels_of
from bedkeeper.contract.reservation_words import reservation_status
from bedkeeper.contract.wait_words import wanted
from bedkeeper_web.auth import csrf_token_of
from bedkeeper_web.bed_table import state_of
from bedkeeper_web.job_tones import job_tone
from bedkeeper_web.output_text import readable, size_words
from bedkeeper_web.sentences import clock, for_the_board
from bedkeeper_web.user_request import UserRequest

Page: TypeAlias = Callable[[UserRequest], Response]


def link(path: str, /, **query: str) -> str:
    """Names go in the query, where even ".." is only a name."""
    return f"{path}?{urlencode(query)}" if query else path


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_TEMPLATES.globals |= {
    "link": link,
    "new_id": uuid4,
    "UTC": UTC,
    "beds": bed_pb2,
    "identity": identity_service_pb2,
    "jobs": job_pb2,
    "leases": lease_pb2,
}
_TEMPLATES.filters |= {
    "case_note": case_note,
    "clock": jinja2.pass_context(lambda context, at: clock(at, context["zone"])),
    "duration": lambda length: format_duration(length, parts=2),
    "ending_words": ending_words,
    "event_words": event_words,
    "labels_in_words": labels_in_words,
    "labels_of": labels_of,
    "reservation_status": reservation_status,
    "sentence": jinja2.pass_context(
        lambda context, text, labels={}, most=0: for_the_board(text, context["zone"], labels, most)
    ),
    "size": size_words,
    "job_kind": job_kind,
    "job_status": job_status,
    "job_tone": job_tone,
    "readable": readable,
    "state": state_of,
    "wanted": wanted,
    "way_back": way_back,
    "shared_device_faults": shared_device_faults,
    "word": lambda value, enum: word_for(enum, value).replace("_", " "),
}


def page(
    template: str, user_request: UserRequest | None, values: Mapping[str, object], status: int = 200
) -> HTMLResponse:
    shared = {
        "user_request": user_request,
        "seal": user_request and csrf_token_of(user_request.credentials),
        "actions": user_request and user_request.request.app.state.actions,
        "now": datetime.now(UTC),
        "zone": user_request.zone if user_request else UTC,
    }
    return HTMLResponse(_TEMPLATES.get_template(f"{template}.html").render(shared | dict(values)), status)
