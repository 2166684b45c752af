"""What a visitor can look at."""

import hashlib
import json
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import wraps
from itertools import islice

from starlette.responses import Response

from bedkeeper import NeedOptions
from bedkeeper.api.dispatch.v1.job_pb2 import Job
from bedkeeper.contract import keys
from bedkeeper.contract.typed_values import pairs, whole_number
from bedkeeper.contract.usage import usage_of
from bedkeeper.errors import InvalidArgument, NoMatchingBed, Unavailable
from bedkeeper_web.bed_table import rows_of
from bedkeeper_web.rendering import page
from bedkeeper_web.timeline import timeline_of
from bedkeeper_web.topology import picture_of
from bedkeeper_web.visitors import Visit
from bedkeeper_web.waits import Waits

PERIODS = {"1h": timedelta(hours=1), "24h": timedelta(hours=24), "7d": timedelta(days=7), "30d": timedelta(days=30)}
_MOST_FOUND, _MOST_JOBS, _MOST_LISTED = 1000, 200, 50
_LONGEST_SHOWN = 256 * 1024
# A new manifest is no lease event, so this is how late it may show.
_RENDER_EVERY_S = 15


def _unless_unchanged(render: "Callable[[Pages, Visit], Response]") -> "Callable[[Pages, Visit], Response]":
    """An open page asks every two seconds. In a quiet lab that costs two small reads, however many beds it has."""

    @wraps(render)
    def answer(pages: "Pages", visit: Visit) -> Response:
        newest = next(visit.lab.leases.history(), None)
        queue = [(waiter.label, waiter.user, waiter.position) for waiter in visit.lab.leases.queue()]
        state = (newest and newest.sequence, queue, time.time() // _RENDER_EVERY_S)
        tag = f'"{hashlib.sha256(repr(state).encode()).hexdigest()[:32]}"'
        response = Response(None, 304) if visit.request.headers.get("if-none-match") == tag else render(pages, visit)
        response.headers["ETag"] = tag
        return response

    return answer


class Pages:
    def __init__(self, waits: Waits) -> None:
        self._waits = waits

    @_unless_unchanged
    def board(self, visit: Visit) -> Response:
        lab = visit.lab
        listing = lab.beds()
        rows = rows_of(listing.beds, lab.leases.live(), lab.leases.queue())
        shown = {"rows": rows, "counts": Counter(row.state for row in rows), "unknowns": listing.unknowns}
        return page("board", visit, shown | {"waits": self._waits.of(visit.me.name)})

    def search(self, visit: Visit) -> Response:
        """Not live, since each search is stored as a run."""
        lab = visit.lab
        try:
            found = lab.search(limit=_MOST_FOUND, **need_in(visit))
        except (NoMatchingBed, InvalidArgument) as refusal:
            return page("search", visit, {"rows": [], "refusal": refusal.message})
        rows = rows_of(found, lab.leases.live(), lab.leases.queue())
        return page("search", visit, {"rows": rows, "refusal": "", "is_cut": len(rows) == _MOST_FOUND})

    @_unless_unchanged
    def bed(self, visit: Visit) -> Response:
        lab, period = visit.lab, visit["period"] if visit["period"] in PERIODS else "24h"
        found = lab.bed(visit["name"])
        name = found.facts.bed
        since, until, histories = lab.leases.histories(PERIODS[period], keys.bed_prefix(name))
        jobs = _jobs_on(visit, name)
        histories.sort(key=lambda events: -events[0].sequence)
        shown = {
            "bed": found,
            "picture": picture_of(found.facts),
            "period": period,
            "periods": PERIODS,
            "timeline": timeline_of(histories, jobs or (), since, until),
            "use": next(use for use in usage_of(histories, [name], since, until).beds if use.name == name),
            "past": [events[-1].lease for events in histories[:_MOST_LISTED]],
            "bed_jobs": jobs and jobs[:_MOST_LISTED],
            "waits": self._waits.of(visit.me.name, name),
        }
        return page("bed", visit, shown)

    def job(self, visit: Visit) -> Response:
        return page("job", visit, {"job": visit.lab.jobs.get(visit["id"])})

    def logs(self, visit: Visit) -> Response:
        return page("logs", visit, {"job_id": visit["job"], "logs": visit.lab.jobs.logs(visit["job"])})

    def evidence(self, visit: Visit) -> Response:
        content = visit.lab.jobs.evidence(visit["job"], visit["digest"])
        if visit["download"]:
            saved = {"Content-Disposition": 'attachment; filename="evidence.json"'}
            return Response(content, headers=saved, media_type="application/octet-stream")
        text = content[:_LONGEST_SHOWN].decode(errors="replace")
        with suppress(ValueError, RecursionError):
            text = json.dumps(json.loads(text), indent=2)
        shown = {"job_id": visit["job"], "digest": hashlib.sha256(content).hexdigest(), "text": text}
        return page("evidence", visit, shown | {"is_cut": len(content) > _LONGEST_SHOWN})


def need_in(visit: Visit) -> NeedOptions:
    counts: Counter[str] = Counter()
    for typed in _listed(visit["devices"]):
        kind, has_count, count = typed.partition("=")
        counts[kind] += whole_number(count, "the devices") if has_count else 1
    return {
        "need": counts,
        "build": visit["build"],
        "labels": pairs(_listed(visit["labels"]), "The label", "site=north"),
    }


def _listed(typed: str) -> list[str]:
    return [each.strip() for each in typed.split(",") if each.strip()]


def _jobs_on(visit: Visit, bed: str) -> list[Job] | None:
    """None while dispatch is down, and in a lab that has none."""
    with suppress(Unavailable, InvalidArgument):
        return list(islice(visit.lab.jobs.all(bed=bed), _MOST_JOBS))
    return None
