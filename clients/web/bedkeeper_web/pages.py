"""What a user can look at."""

import hashlib
import json
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import wraps
from itertools import islice

from starlette.responses import Response

from bedkeeper import NeedOptions
from bedkeeper.api.dispatch.v1.job_pb2 import Job
from bedkeeper.api.inventory.v1.bed_pb2 import AVAILABILITY_CLEANING, BedMatch
from bedkeeper.api.leases.v1.lease_pb2 import Lease
from bedkeeper.api.orchestrator.v1.wait_pb2 import DetachedWait
from bedkeeper.contract import keys
from bedkeeper.contract.keys import fold
from bedkeeper.contract.typed_values import pairs, whole_number
from bedkeeper.contract.usage import usage_of
from bedkeeper.errors import InvalidArgument, NoMatchingBed, Unavailable
from bedkeeper_web.auth import UserRequest
from bedkeeper_web.bed_table import Row, rows_of
from bedkeeper_web.rendering import page
from bedkeeper_web.timeline import timeline_of
from bedkeeper_web.topology import picture_of

PERIODS = {"1h": timedelta(hours=1), "24h": timedelta(hours=24), "7d": timedelta(days=7), "30d": timedelta(days=30)}
_MAX_SEARCH_ROWS, _MAX_JOBS, _MAX_LISTED = 1000, 200, 50
_BEDS_PER_PAGE = 200
_MAX_NOTICES, _NOTICES_SHOWN_FOR = 5, timedelta(hours=1)
_LONGEST_SHOWN = 256 * 1024
# A new manifest, a check, a notice and an absent agent are no lease events, so this is how late they may show.
_RENDER_EVERY_S = 15


def _unless_unchanged(render: "Callable[[Pages, UserRequest], Response]") -> "Callable[[Pages, UserRequest], Response]":
    """An open page asks every two seconds. In a quiet lab that costs three small reads, however many beds it has."""

    @wraps(render)
    def answer(pages: "Pages", user_request: UserRequest) -> Response:
        newest = next(user_request.lab.leases.history(), None)
        queue = [(waiter.label, waiter.user, waiter.position) for waiter in user_request.lab.leases.queue()]
        waits = [(wait.wait_id, wait.state) for wait in _own_waits(user_request)]
        state = (newest and newest.sequence, queue, waits, time.time() // _RENDER_EVERY_S)
        tag = f'"{hashlib.sha256(repr(state).encode()).hexdigest()[:32]}"'
        response = (
            Response(None, 304)
            if user_request.request.headers.get("if-none-match") == tag
            else render(pages, user_request)
        )
        response.headers.setdefault("ETag", tag)
        return response

    return answer


def _following_cleaning(beds: Sequence[BedMatch], response: Response) -> Response:
    """The end of cleaning is no event either, so a page that shows any gets a tag that never matches."""
    if any(match.availability == AVAILABILITY_CLEANING for match in beds):
        response.headers["ETag"] = '"cleaning"'
    return response


def _own_waits(user_request: UserRequest, bed: str | None = None) -> list[DetachedWait]:
    """One that has failed is shown until its owner dismisses it."""
    own = user_request.lab.waits.all(owner=user_request.me.name, needs_attention=True)
    return list(
        islice(
            (
                each
                for each in own
                if bed is None or fold(bed) in map(fold, (each.acquire.booking.bed, *each.acquire.booking.other_beds))
            ),
            _MAX_LISTED,
        )
    )


class Pages:
    @_unless_unchanged
    def board(self, user_request: UserRequest) -> Response:
        lab = user_request.lab
        listing = lab.page_of_beds(_BEDS_PER_PAGE, user_request["page"])
        rows = _rows(user_request, listing.beds)
        shown = {"rows": rows, "counts": Counter(row.state for row in rows), "unknowns": listing.unknowns}
        paging = {"is_first_page": not user_request["page"], "next_page": listing.next_page_token}
        shown["own_notices"] = list(islice(lab.notices.all(current_within=_NOTICES_SHOWN_FOR), _MAX_NOTICES))
        response = page("board", user_request, {**shown, **paging, "waits": _own_waits(user_request)})
        return _following_cleaning(listing.beds, response)

    def search(self, user_request: UserRequest) -> Response:
        """Not live, since each search is stored as a run."""
        lab = user_request.lab
        try:
            found = lab.search(limit=_MAX_SEARCH_ROWS, **need_in(user_request))
        except (NoMatchingBed, InvalidArgument) as refusal:
            return page("search", user_request, {"rows": [], "refusal": refusal.message})
        rows = _rows(user_request, found)
        return page("search", user_request, {"rows": rows, "refusal": "", "is_cut": len(rows) == _MAX_SEARCH_ROWS})

    @_unless_unchanged
    def bed(self, user_request: UserRequest) -> Response:
        lab, period = user_request.lab, user_request["period"] if user_request["period"] in PERIODS else "24h"
        found = lab.bed(user_request["name"])
        name = found.facts.bed
        report, jobs = lab.leases.usage(PERIODS[period], bed=name), _jobs_on(user_request, name)
        shown = {
            "bed": found,
            "picture": picture_of(found.facts),
            "period": period,
            "periods": PERIODS,
            "report": report,
            "timeline": timeline_of(report, jobs or ()),
            "use": usage_of(report, [name]).beds[0],
            "past": _latest_leases(user_request, name, PERIODS[period]),
            "bed_jobs": jobs and jobs[:_MAX_LISTED],
            "waits": _own_waits(user_request, name),
        }
        return _following_cleaning([found.status], page("bed", user_request, shown))

    def job(self, user_request: UserRequest) -> Response:
        return page("job", user_request, {"job": user_request.lab.jobs.get(user_request["id"])})

    def logs(self, user_request: UserRequest) -> Response:
        number = min(whole_number(user_request["page"] or "1", "page"), 2**32)
        logs = next(user_request.lab.jobs.report(user_request["job"], first_page=number - 1))
        return page("logs", user_request, {"job_id": user_request["job"], "logs": logs, "number": number})

    def evidence(self, user_request: UserRequest) -> Response:
        content = user_request.lab.jobs.evidence(user_request["job"], user_request["digest"])
        if user_request["download"]:
            saved = {"Content-Disposition": 'attachment; filename="evidence.json"'}
            return Response(content, headers=saved, media_type="application/octet-stream")
        text = content[:_LONGEST_SHOWN].decode(errors="replace")
        with suppress(ValueError, RecursionError):
            text = json.dumps(json.loads(text), indent=2)
        shown = {"job_id": user_request["job"], "digest": hashlib.sha256(content).hexdigest(), "text": text}
        return page("evidence", user_request, shown | {"is_cut": len(content) > _LONGEST_SHOWN})


def _rows(user_request: UserRequest, beds: Sequence[BedMatch]) -> list[Row]:
    leases = user_request.lab.leases
    return rows_of(beds, leases.live(beds=[match.bed for match in beds]), leases.queue()) if beds else []


def need_in(user_request: UserRequest) -> NeedOptions:
    counts: Counter[str] = Counter()
    for typed in _listed(user_request["devices"]):
        kind, has_count, count = typed.partition("=")
        counts[kind] += whole_number(count, "the devices") if has_count else 1
    return {
        "need": counts,
        "build": user_request["build"],
        "labels": pairs(_listed(user_request["labels"]), "The label", "site=north"),
        "where": user_request["where"].strip() or None,
    }


def _listed(typed: str) -> list[str]:
    return [each.strip() for each in typed.split(",") if each.strip()]


def _latest_leases(user_request: UserRequest, bed: str, period: timedelta) -> list[Lease]:
    leases, prefix = user_request.lab.leases, keys.bed_prefix(bed)
    found = {lease.lease_id: lease for lease in leases.live(key_prefix=prefix)}
    for event in leases.history(key_prefix=prefix, within=period):
        if len(found) >= _MAX_LISTED:
            break
        if event.HasField("lease"):
            found.setdefault(event.lease.lease_id, event.lease)
    return sorted(found.values(), key=lambda lease: -lease.granted_at.ToMicroseconds())[:_MAX_LISTED]


def _jobs_on(user_request: UserRequest, bed: str) -> list[Job] | None:
    """None while dispatch is down, and in a lab that has none."""
    with suppress(Unavailable, InvalidArgument):
        return list(islice(user_request.lab.jobs.all(bed=bed), _MAX_JOBS))
    return None
