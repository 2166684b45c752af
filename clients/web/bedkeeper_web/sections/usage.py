"""How much the beds were held, by bed, user and team."""

import shlex

from starlette.responses import Response

from bedkeeper.contract.durations import parse_duration
from bedkeeper.contract.usage import HIDDEN, usage_of
from bedkeeper.errors import InvalidArgument
from bedkeeper_web.forms import Action
from bedkeeper_web.numbered_pages import numbered_page
from bedkeeper_web.page_parts import read_part
from bedkeeper_web.rendering import Page, link, page
from bedkeeper_web.usage_chart import chart_of
from bedkeeper_web.user_request import UserRequest

_PERIODS = {"24h": "24 hours", "7d": "7 days", "30d": "30 days", "365d": "A year"}
_KINDS = ("bed", "user", "team")
_ROWS_IN_OVERVIEW, _ROWS_ALONE = 10, 50


def usage(user_request: UserRequest) -> Response:
    """Not live: it is dear in a large lab, and it says which period it covers."""
    user_request.require_beds_feature()
    since, by = user_request["since"] or "7d", user_request["by"] if user_request["by"] in _KINDS else ""
    find = user_request["find"]

    def address(**changes: object) -> str:
        query = {"since": since, "by": by, "find": find} | changes
        return link("/usage", **{name: str(value) for name, value in query.items() if value})

    shown = {
        "since": since,
        "by": by,
        "address": address,
        "period_choices": [(label, address(since=each), each == since) for each, label in _PERIODS.items()],
        "kind_choices": [
            (f"{each.title()}s" if each else "Overview", address(by=each), each == by) for each in ("", *_KINDS)
        ],
        "command": shlex.join(["bedkeeper", "report", "usage", "--since", since, "--csv"]),
        "hidden": HIDDEN,
    }
    try:
        report = user_request.lab.leases.usage(parse_duration(since))
    except InvalidArgument as error:
        return page("usage", user_request, shown | {"usage": None, "problem": error.message}, 400)
    names, problem = _bed_names(user_request) if by in ("", "bed") else ([], "")
    found, charts = usage_of(report, names), []
    for kind, rows in zip(_KINDS, (found.beds, found.users, found.teams), strict=True):
        if kind == by or (not by and (rows or kind != "team")):
            matching = [row for row in rows if find.casefold() in row.name.casefold()]
            part = numbered_page(matching, by and user_request["page"], _ROWS_ALONE if by else _ROWS_IN_OVERVIEW)
            charts.append(chart_of(kind, rows, part))
    return page("usage", user_request, shown | {"usage": found, "charts": charts, "problem": problem})


def _bed_names(user_request: UserRequest) -> tuple[list[str], str]:
    problems: dict[str, str] = {}
    if (names := read_part(problems, "beds", user_request.lab.bed_names)) is None:
        return [], f"The beds cannot be listed, so those that were idle are missing below. {problems['beds']}"
    return names, ""


PAGES: dict[str, Page] = {"/usage": usage}
ACTIONS: tuple[Action, ...] = ()
