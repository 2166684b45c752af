"""What a search asks of a bed, as it travels in addresses and forms."""

from collections import Counter

from bedkeeper import NeedOptions
from bedkeeper.contract.typed_values import pairs, whole_number
from bedkeeper_web.user_request import UserRequest

_FIELDS = ("devices", "build", "labels", "where")


def typed_need(user_request: UserRequest) -> dict[str, str]:
    """The fields that are filled in, to pass on to the next page or form."""
    return {name: user_request[name] for name in _FIELDS if user_request[name]}


def need_in(user_request: UserRequest) -> NeedOptions:
    counts: Counter[str] = Counter()
    for typed in _listed(user_request["devices"]):
        kind, has_count, count = typed.partition("=")
        counts[kind.strip()] += whole_number(count, "the devices") if has_count else 1
    return {
        "need": dict(sorted(counts.items())),
        "build": user_request["build"],
        "labels": pairs(_listed(user_request["labels"]), "The label", "site=north"),
        "where": user_request["where"] or None,
    }


def _listed(typed: str) -> list[str]:
    return [each.strip() for each in typed.split(",") if each.strip()]
