"""Who is calling, and who may call what."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from enum import Enum, StrEnum, auto
from functools import cached_property
from typing import Any, TypeVar

from bedkeeper.api.identity.v1.identity_service_pb2 import ROLE_ADMIN, ROLE_USER, Feature, User
from bedkeeper.contract.brokers import LONE_BROKER, lone_broker_id
from bedkeeper.errors import NotAvailableToYou

# Carries the encoded User for whom a service acts. It is read only beside a service's token.
ON_BEHALF_OF = "bedkeeper-user-bin"


class Service(StrEnum):
    IDENTITY = auto()
    INVENTORY = auto()
    LEASES = auto()
    ORCHESTRATOR = auto()
    DISPATCH = auto()
    GATEWAY_ADAPTER = "gateway-adapter"
    # The name of a process. No call is accepted from a token of this service.
    BROKER = auto()


@dataclass(frozen=True)
class Caller:
    """A user, a service, a service acting for a user, or an agent. `user.name` is empty when there is no user."""

    user: User
    service: Service | None = None
    # With a ticket, the token that the ticket came from.
    token_id: str = ""
    # An earlier try of this call may still be on its way.
    has_lost_an_answer: bool = False
    # Set for an agent's own token. A host that takes over the name has another id.
    agent: str = ""
    agent_id: str = ""
    # The ticket that the caller showed, with which an agent proves to the hub who has called it.
    ticket: str = field(default="", repr=False, compare=False)

    @cached_property
    def name(self) -> str:
        """Who is responsible for the call. A user's name holds no colon, so the kinds never collide."""
        if self.agent:
            return f"{LONE_BROKER if self.is_lone_broker else 'agent:'}{self.agent}"
        return self.user.name or f"service:{self.service}"

    @cached_property
    def is_lone_broker(self) -> bool:
        """Its token is of an agent's kind, and is good for the instruments of its name alone."""
        return bool(self.agent) and self.agent_id == lone_broker_id(self.agent)

    @property
    def actor(self) -> str:
        """Who makes the call: a service, whichever user it acts for, or else the user."""
        return f"service:{self.service}" if self.service else self.name

    @property
    def is_admin(self) -> bool:
        return self.user.role == ROLE_ADMIN

    def has(self, feature: Feature.ValueType) -> bool:
        return self.is_admin or feature in self.user.features

    def has_all_rights_of(self, other: "Caller") -> bool:
        return (
            (self.is_admin or not other.is_admin)
            and all(map(self.has, other.user.features))
            and self.user.priority_ceiling >= other.user.priority_ceiling
        )


def acting_for(person: User, actor: User) -> User:
    """The person, as far as `actor` may be them: with the features that both have, and never as an admin."""
    shared = [each for each in Feature.values() if each and Caller(person).has(each) and Caller(actor).has(each)]
    return User(
        name=person.name,
        role=ROLE_USER,
        features=shared,
        priority_ceiling=person.priority_ceiling,
        acted_by=actor.name,
        teams=person.teams,
    )


# Who calls an RPC that is open to `Users.WITHOUT_TOKEN`.
ANONYMOUS = Caller(User(name=":anonymous"))


class Users(Enum):
    NONE = auto()
    ADMINS = auto()
    ALL = auto()
    # Anybody at all. The request holds a secret, which the RPC checks itself.
    WITHOUT_TOKEN = auto()


class Load(Enum):
    """How a call counts against its user's limits."""

    # Never counted, slowed or refused: a holder needs it to keep a lease, or to give one back.
    UNLIMITED = auto()
    ORDINARY = auto()
    # Its cost grows with the lab or its history, so only a few of one user's run at once.
    EXPENSIVE = auto()
    # It may stay open for long, so it takes no turn.
    WAITING = auto()


@dataclass(frozen=True)
class Policy:
    users: Users | Feature.ValueType
    services: frozenset[Service]
    empty_if_denied: bool
    may_wait: bool
    load: Load | Callable[[Any], Load] | None
    is_routine: bool
    agents: bool

    def admits(self, caller: Caller) -> bool:
        if self.users is Users.WITHOUT_TOKEN:
            return True
        if caller.agent:
            return self.agents
        if caller.service is not None:
            return caller.service in self.services
        if isinstance(self.users, Users):
            return self.users is Users.ALL or (self.users is Users.ADMINS and caller.is_admin)
        return caller.has(self.users)


_Method = TypeVar("_Method", bound=Callable[..., object])


def allow(
    users: Users | Feature.ValueType = Users.NONE,
    *,
    services: Collection[Service] = (),
    agents: bool = False,
    empty_if_denied: bool = False,
    may_wait: bool = False,
    load: Load | Callable[[Any], Load] | None = None,
    is_routine: bool = False,
) -> Callable[[_Method], _Method]:
    """Say who may call an RPC: some users, or those with a feature, and some services. A server needs one on each RPC.

    An agent's token is refused unless `agents` is set.

    A list sets `empty_if_denied`, and then answers everyone else with no rows. A change that may stand in a queue
    sets `may_wait`, and is then ended, as a stream is, when its caller loses their token or a right.

    `load` may be a function of the request. Without it, streams and calls that may wait are `WAITING`, and the rest
    `ORDINARY`. A poll or a heartbeat sets `is_routine`, and is then logged only when it fails.
    """

    def mark(method: _Method) -> _Method:
        vars(method)["policy"] = Policy(users, frozenset(services), empty_if_denied, may_wait, load, is_routine, agents)
        return method

    return mark


def not_available() -> NotAvailableToYou:
    """The one refusal for every lack of rights, so that its wording reveals nothing."""
    return NotAvailableToYou("This is not available to you. Ask an admin of the lab if you need it.")
