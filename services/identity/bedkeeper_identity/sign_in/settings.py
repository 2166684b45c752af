"""The file that BEDKEEPER_SIGN_IN_FILE names: the provider, what its groups give, and the rules for CI jobs."""

import re
from collections.abc import Collection, Mapping
from datetime import timedelta
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

import yaml
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SecretStr,
    ValidationError,
    model_validator,
)

from bedkeeper.api.identity.v1 import identity_service_pb2 as api
from bedkeeper.contract.addresses import is_loopback
from bedkeeper.errors import InvalidArgument
from bedkeeper_common.durations import PositiveDuration
from bedkeeper_common.names import checked_name
from bedkeeper_definitions.files import UniqueKeyLoader
from bedkeeper_identity import rules

# The claims of GitHub and GitLab that say whose repository it is, and the patterns for each that fix the owner.
_EXACT, _UNDER_AN_OWNER = r"[^*]+", r"[^*/]+/.+"
_OWNER_CLAIMS = {
    "repository_owner_id": _EXACT,
    "repository_id": _EXACT,
    "repository_owner": _EXACT,
    "repository": _UNDER_AN_OWNER,
    "namespace_id": _EXACT,
    "project_id": _EXACT,
    "namespace_path": f"{_EXACT}|{_UNDER_AN_OWNER}",
    "project_path": _UNDER_AN_OWNER,
    # A repository can choose which claims make up its subject, so not even an exact one fixes the owner.
    "sub": f"(repo|project_path):{_UNDER_AN_OWNER}",
}
_PUBLIC_HOSTS = ("token.actions.githubusercontent.com", "gitlab.com")


def checked_url(url: str) -> str:
    parts = urlsplit(url)
    is_safe = parts.scheme == "https" or (parts.scheme == "http" and is_loopback(f"{parts.hostname}:0"))
    if not (is_safe and parts.hostname and parts.port != 0 and re.fullmatch(r"[!-~]+", url)):
        raise ValueError(f"{url[:200]!r} is not an https URL, or an http one on loopback")
    return url


def _name(typed: str) -> str:
    try:
        return checked_name(typed, "valid")
    except InvalidArgument as error:
        raise ValueError(error.message.rstrip(".")) from error


def _claim_text(value: object) -> object:
    """CI systems send numbers and booleans as text, and YAML reads them as what they look like."""
    return str(value).lower() if isinstance(value, int) else value


_Url = Annotated[str, AfterValidator(checked_url)]
_Name = Annotated[str, AfterValidator(_name)]
_Text = Annotated[str, Field(min_length=1)]
_Feature = Literal["beds", "jobs", "upgrades", "instruments", "maintenance"]


class _Model(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Group(_Model):
    role: Literal["user", "admin"] = "user"
    features: tuple[_Feature, ...] = ("beds", "jobs")
    teams: tuple[_Name, ...] = ()


class ProviderSettings(_Model):
    issuer: _Url
    client_id: _Text
    client_secret: SecretStr | None = None
    board_url: _Url | None = None
    scopes: tuple[_Text, ...] = ("profile", "groups", "offline_access")
    name_claim: _Text = "preferred_username"
    groups_claim: _Text = "groups"
    # Counted from when the provider last confirmed the person.
    lifetime: PositiveDuration = timedelta(days=14)
    groups: dict[_Text, Group] = Field(min_length=1)

    def rights_of(self, groups: Collection[str]) -> api.UpdateUserRequest | None:
        """All that these groups give, or None if none of them is mapped."""
        if not (mapped := [group for name, group in self.groups.items() if name in groups]):
            return None
        features = {api.Feature.Value(f"FEATURE_{each.upper()}") for group in mapped for each in group.features}
        return api.UpdateUserRequest(
            role=api.ROLE_ADMIN if any(group.role == "admin" for group in mapped) else api.ROLE_USER,
            assignment=api.Assignment(features=features),
            teams=api.TeamNames(names=rules.team_names({team for group in mapped for team in group.teams})),
        )


class CiRule(_Model):
    issuer: _Url
    audience: _Text
    claims: dict[_Text, Annotated[_Text, BeforeValidator(_claim_text)]]
    user: _Name
    lifetime: PositiveDuration = Field(default=timedelta(hours=6), le=timedelta(days=7))
    # For a CI system whose claims are not GitHub's or GitLab's.
    owner_claim: _Text | None = None

    @model_validator(mode="after")
    def _require_an_owner(self) -> Self:
        owners = dict(_OWNER_CLAIMS)
        if self.owner_claim and urlsplit(self.issuer).hostname not in _PUBLIC_HOSTS:
            owners[self.owner_claim] = _EXACT
        if not any(re.fullmatch(shape, self.claims.get(claim, "")) for claim, shape in owners.items()):
            raise ValueError(
                "anyone's repository could meet this rule. Add a claim that fixes the owner, such as "
                "repository_owner_id on GitHub or namespace_id on GitLab"
            )
        return self

    def is_met_by(self, claims: Mapping[str, object]) -> bool:
        audience = claims["aud"]
        return (
            claims["iss"] == self.issuer
            and self.audience in (audience if isinstance(audience, list) else [audience])
            and all(_matches(pattern, _claim_text(claims.get(name))) for name, pattern in self.claims.items())
        )


class SignInSettings(_Model):
    provider: ProviderSettings | None = None
    ci: dict[_Name, CiRule] = {}
    token_lifetime: PositiveDuration = Field(
        default=timedelta(minutes=15), ge=timedelta(seconds=2), le=timedelta(days=1)
    )
    # Trusted for the issuers, in place of the system's authorities.
    ca: Path | None = None


def read(file: Path) -> SignInSettings:
    """No error quotes the file, which holds the client's secret."""
    where = f"BEDKEEPER_SIGN_IN_FILE, {file}"
    try:
        return SignInSettings.model_validate(yaml.load(file.read_bytes(), UniqueKeyLoader))
    except OSError as error:
        raise InvalidArgument(f"Cannot read {where}: {error.strerror}.") from error
    except ValidationError as error:
        problems = (
            f"{'.'.join(map(str, each['loc'])) or 'the file'}: {each['msg'].removeprefix('Value error, ')}"
            for each in error.errors()
        )
        raise InvalidArgument(f"Check {where}. {'; '.join(problems)}.") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InvalidArgument(f"Check {where}. It is not YAML at line {line}: {error.problem}.") from None
    except (yaml.YAMLError, ValueError):
        raise InvalidArgument(
            f"Check {where}. Save it as UTF-8, and put quotes around what looks like a date."
        ) from None


def _matches(pattern: str, value: object) -> bool:
    """Only `*` is special, and stands for any text."""
    return isinstance(value, str) and fnmatchcase(value, re.sub(r"[?\[]", r"[\g<0>]", pattern))
