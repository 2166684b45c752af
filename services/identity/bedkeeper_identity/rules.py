"""What a user may be called, and what a new or changed user's rights are."""

import re
from datetime import timedelta

from bedkeeper.api.identity.v1 import identity_service_pb2 as api
from bedkeeper.contract.limits import HIGHEST_PRIORITY
from bedkeeper.errors import InvalidArgument, LimitExceeded

DEFAULT_TOKEN_LIFETIME = timedelta(days=90)
# A hub must not stop because nobody renewed a service's token. It can be revoked like any other.
SERVICE_TOKEN_LIFETIME = timedelta(days=3650)
_MOST_ACTED_FOR = 10_000
_DEFAULT_FEATURES = (api.FEATURE_BEDS, api.FEATURE_JOBS)
# The name also goes into a gateway's actor header, which takes no other characters.
_NAME = re.compile(r"[a-z0-9][a-z0-9._@-]{0,63}")


def user_name(typed: str) -> str:
    name = typed.strip().lower()
    if not (typed.strip().isascii() and _NAME.fullmatch(name)):
        raise InvalidArgument(
            f"{typed[:80]!r} is not a user name. Use 1 to 64 of a-z, 0-9 and . _ @ -, starting with a letter or digit."
        )
    return name


def new_user(request: api.CreateUserRequest) -> api.User:
    features = _features(request.assignment) if request.HasField("assignment") else _DEFAULT_FEATURES
    return api.User(
        name=user_name(request.name), role=_role(request.role) or api.ROLE_USER, features=features, revision=1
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
