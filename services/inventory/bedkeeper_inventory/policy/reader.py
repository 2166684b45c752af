"""Reads and checks a policy. A slip would open a pool or lift a limit, so nothing in it is ignored."""

from collections.abc import Collection
from datetime import timedelta

from bedkeeper.contract.condition_parser import parse_conditions
from bedkeeper.contract.durations import parse_duration
from bedkeeper.errors import InvalidArgument, LimitExceeded, NoMatchingBed
from bedkeeper_common.names import checked_name
from bedkeeper_inventory.condition_index import ConditionIndex
from bedkeeper_inventory.manifest import files
from bedkeeper_inventory.manifest.nodes import Fields, Names, Node, field_name, is_ignored, nearest
from bedkeeper_inventory.manifest.report import Report, quoted
from bedkeeper_inventory.policy.membership import beds_in
from bedkeeper_inventory.policy.model import ANYONE, Limit, Policy, Pool

SCHEMA = "lab-policy@1"
_MOST_POOLS, _MOST_LIMITS, _MOST_BEDS = 1000, 10_000, 1_000_000
_SHORTEST_TERM, _LONGEST_TERM = timedelta(minutes=1), timedelta(days=366)
_BOOLEANS = {"true": True, "false": False}


def read_policy(content: bytes, index: ConditionIndex | None, report: Report) -> Policy:
    """`index` is of the present manifest, if the lab has one."""
    if not (parsed := files.parse(content, report)) or not (root := Node(parsed.tree, report)).is_mapping("a policy"):
        return Policy()
    fields = _fields(root, ("schema", "pools", "limits"))
    if (schema := fields["schema"].text()).lower() != SCHEMA:
        found = f"The schema {quoted(schema)} is unknown." if schema else "The schema is missing."
        fields["schema"].error(found, f"Write 'schema: {SCHEMA}'.")
    names, subjects = Names("pool"), Names("limit for")
    pools = [_pool(item, names, index) for item in _items(fields["pools"], "a pool", _MOST_POOLS)]
    limits = [_limit(item, subjects) for item in _items(fields["limits"], "a limit", _MOST_LIMITS)]
    return Policy(tuple(pools), tuple(limits))


def warn_of_empty_teams(policy: Policy, teams: Collection[str], report: Report) -> None:
    """A limit for a misspelt team holds nobody back, and a pool for one admits nobody."""
    named = [(f"/pools/{number}/teams", team) for number, pool in enumerate(policy.pools) for team in pool.teams]
    named += [(f"/limits/{number}/team", each.name) for number, each in enumerate(policy.limits) if each.is_team]
    for pointer, team in named:
        if team != ANYONE and team not in teams and report.takes_warnings:
            advice = nearest(team, teams).strip() or (
                f"Add members with `bedkeeper user set NAME --team {team}`, or map a provider's group to it."
            )
            report.warn(pointer, f"No user with a valid token is in the team {quoted(team)}.", advice)


def _fields(node: Node, known: Collection[str]) -> Fields:
    unknown = [each for each in node.entries() if field_name(each.key) not in known and not is_ignored(each.key)]
    for entry in unknown:
        advice = nearest(field_name(entry.key), known) or f"The known keys are {', '.join(known)}."
        entry.error(f"The key {quoted(entry.key)} is unknown.", advice.strip())
    return node.fields(known, set_aside={field_name(entry.key) for entry in unknown})


def _items(node: Node, what: str, most: int) -> list[Node]:
    if len(items := node.items()) > most:
        node.error(f"This list has over {most:,} entries.", "Shorten it.")
        return []
    return [item for item in items if item.is_mapping(what)]


def _pool(node: Node, names: Names, index: ConditionIndex | None) -> Pool:
    problems = len(node.report.problems)
    fields = _fields(node, ("name", "where", "teams", "only_if_asked", "longest"))
    names.is_new(name := fields["name"].name(), fields["name"])
    where = tuple(_condition(item, index) for item in fields["where"].items())
    if not where:
        fields["where"].error("The pool has no conditions.", "Say which beds are in it, such as [env=demo].")
    teams = tuple(sorted({_name(item, "team") for item in fields["teams"].items()}))
    if "teams" in fields and not teams:
        fields["teams"].error("The list of teams is empty.", "Name a team, or leave the key out to admit everyone.")
    only_if_asked = "only_if_asked" in fields and fields["only_if_asked"].choice("value", _BOOLEANS)
    pool = Pool(name, where, teams, bool(only_if_asked), _seconds(fields["longest"]) if "longest" in fields else None)
    if len(node.report.problems) == problems and pool.conditions and index and not beds_in(pool, index):
        fields["where"].warn(f"No bed is in the pool {quoted(name)}.", "Check its conditions.")
    return pool


def _condition(node: Node, index: ConditionIndex | None) -> str:
    if not (text := node.required("condition")):
        return text
    try:
        conditions = parse_conditions([text])
        if other := next((each for each in conditions if not each.subject.is_bed_label), None):
            node.error(
                f"{quoted(other.typed)} is not about a label of the bed.", "Give the beds a label, and use that."
            )
        elif index:
            index.require_known_names(conditions)
    except (InvalidArgument, LimitExceeded, NoMatchingBed) as error:
        node.error(error.message, "")
    return text


def _seconds(node: Node) -> float | None:
    try:
        term = parse_duration(text) if (text := node.required("duration")) else None
    except (InvalidArgument, LimitExceeded) as error:
        node.error(error.message, "")
        return None
    if term is not None and not _SHORTEST_TERM <= term <= _LONGEST_TERM:
        node.error(f"{quoted(text)} is out of range.", f"Give from one minute to {_LONGEST_TERM.days} days.")
    return term.total_seconds() if term else None


def _limit(node: Node, subjects: Names) -> Limit:
    fields = _fields(node, ("user", "team", "beds"))
    kind, name = "team" if "team" in fields else "user", ""
    if ("user" in fields) == ("team" in fields):
        node.error("A limit is for one user or one team.", "Give either 'user' or 'team'.")
    elif name := ANYONE if fields[kind].value == ANYONE else _name(fields[kind], kind):
        subjects.is_new(f"{kind} {name}", fields[kind])
    text = fields["beds"].required("number of beds")
    is_count = text.isascii() and text.isdigit() and int(text) <= _MOST_BEDS
    if text and not is_count:
        fields["beds"].error(f"{quoted(text)} is not a count.", f"Write a whole number from 0 to {_MOST_BEDS:,}.")
    return Limit(kind == "team", name, int(text) if is_count else 0)


def _name(node: Node, kind: str) -> str:
    try:
        return checked_name(text, kind) if (text := node.required(kind)) else ""
    except InvalidArgument as error:
        node.error(error.message, "")
        return ""
