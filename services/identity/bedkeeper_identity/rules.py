"""What a user may be called, and what a new or changed user's rights are."""

from collections.abc import Collection
from datetime import timedelta

from bedkeeper.api.identity.v1 import identity_service_pb2 as api
from bedkeeper.contract.limits import HIGHEST_PRIORITY
from bedkeeper.errors import InvalidArgument, LimitExceeded
from bedkeeper_common.names import checked_name

DEFAULT_TOKEN_LIFETIME = timedelta(days=90)
# A hub must not stop because nobody renewed a service's token. It can be revoked like any other.
SERVICE_TOKEN_LIFETIME = timedelta(days=3650)
_MOST_ACTED_FOR = 10_000
_DEFAULT_FEATURES = (api.FEATURE_BEDS, api.FEATURE_JOBS)
# A user's teams travel in their token, and gRPC limits the size of headers.
_MOST_TEAMS = 32


def user_name(typed: str) -> str:
    return checked_name(typed, "user")


def team_names(typed: Collection[str]) -> list[str]:
    if len(typed) > _MOST_TEAMS:
        raise LimitExceeded(f"A user is in at most {_MOST_TEAMS} teams.")
    return sorted({checked_name(each, "team") for each in typed})


def new_user(request: api.CreateUserRequest) -> api.User:
    features = _features(request.assignment) if request.HasField("assignment") else _DEFAULT_FEATURES
    return api.User(
        name=user_name(request.name),
        role=_role(request.role) or api.ROLE_USER,
        features=features,
        revision=1,
        teams=team_names(request.teams),
    )


def updated(user: api.User, request: api.UpdateUserRequest) -> api.User:
    """The user with the request's set fields, at the next revision."""
    if request.priority_ceiling > HIGHEST_PRIORITY:
        raise LimitExceeded(f"A priority ceiling is at most {HIGHEST_PRIORITY:,}.")
    return api.User(
        name=user.name,
        role=_role(request.role) or user.role,
        features=_features(request.assignment) if request.HasField("assignment") else user.features,
        priority_ceiling=request.priority_ceiling if request.HasField("priority_ceiling") else user.priority_ceiling,
        revision=user.revision + 1,
        acts_for=_people(request.acts_for) if request.HasField("acts_for") else user.acts_for,
        teams=team_names(request.teams.names) if request.HasField("teams") else user.teams,
        disabled=user.disabled,
    )


def _people(typed: api.UserNames) -> list[str]:
    if len(typed.names) > _MOST_ACTED_FOR:
        raise LimitExceeded(f"A user acts for at most {_MOST_ACTED_FOR:,} people.")
    return sorted(set(map(user_name, typed.names)))


def _role(role: api.Role.ValueType) -> api.Role.ValueType:
    if role not in api.Role.values():
        raise InvalidArgument(f"There is no role number {role}. Give ROLE_USER or ROLE_ADMIN.")
    return role


def _features(assignment: api.Assignment) -> list[api.Feature.ValueType]:
    features = sorted(set(assignment.features))
    for feature in features:
        if feature == api.FEATURE_UNSPECIFIED or feature not in api.Feature.values():
            raise InvalidArgument(f"There is no feature number {feature}. Give one of the Feature values.")
    return features
