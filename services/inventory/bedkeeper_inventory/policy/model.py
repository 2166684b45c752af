"""A checked policy, and whom its pools keep from a bed."""

import json
from collections.abc import Collection, Iterable
from dataclasses import asdict, dataclass
from functools import cached_property

from bedkeeper.contract.condition_parser import parse_conditions
from bedkeeper.contract.conditions import Condition

ANYONE = "*"


@dataclass(frozen=True)
class Pool:
    name: str
    where: tuple[str, ...]
    # Anybody if empty.
    teams: tuple[str, ...] = ()
    only_if_asked: bool = False
    longest_seconds: float | None = None

    @cached_property
    def conditions(self) -> list[Condition]:
        return parse_conditions(self.where)

    def admits(self, teams: Collection[str]) -> bool:
        return not self.teams or any(team in self.teams for team in teams)

    def is_asked_for_by(self, conditions: Collection[Condition]) -> bool:
        """A need must name each of its labels. `env!=demo` does not ask for `env=soak`."""
        return all(
            any(each.subject == own.subject and (own.is_negated or not each.is_negated) for each in conditions)
            for own in self.conditions
        )


@dataclass(frozen=True)
class Limit:
    is_team: bool
    name: str
    beds: int


@dataclass(frozen=True)
class Policy:
    pools: tuple[Pool, ...] = ()
    limits: tuple[Limit, ...] = ()

    def encoded(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def decoded(cls, text: str) -> "Policy":
        stored = json.loads(text)
        pools = (
            Pool(**each | {"where": tuple(each["where"]), "teams": tuple(each["teams"])}) for each in stored["pools"]
        )
        return cls(tuple(pools), tuple(Limit(**each) for each in stored["limits"]))


def pool_to_ask_for(pools: Iterable[Pool], conditions: Collection[Condition]) -> Pool | None:
    return next((pool for pool in pools if pool.only_if_asked and not pool.is_asked_for_by(conditions)), None)
