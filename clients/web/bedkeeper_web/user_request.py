"""What a page or a form is given: who asks, what they typed, and the lab as that user."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, tzinfo
from functools import cached_property
from itertools import islice
from urllib.parse import unquote
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from starlette.requests import Request

from bedkeeper import Client
from bedkeeper.api.identity.v1.identity_service_pb2 import FEATURE_BEDS, ROLE_ADMIN, Feature, User
from bedkeeper.api.orchestrator.v1.wait_pb2 import DetachedWait
from bedkeeper.errors import NotAvailableToYou
from bedkeeper_web.auth import Credentials, address_of, local_page

_MOST_WAITS = 200


@dataclass
class UserRequest:
    request: Request
    credentials: Credentials
    lab: Client
    # The form's, or else the query's.
    fields: Mapping[str, str]

    def __getitem__(self, name: str) -> str:
        return self.fields.get(name, "").strip()

    @cached_property
    def me(self) -> User:
        return self.lab.users.me().user

    @cached_property
    def waits(self) -> list[DetachedWait]:
        """The user's own. One that has failed stays until its owner dismisses it."""
        return list(islice(self.lab.waits.all(owner=self.me.name, needs_attention=True), _MOST_WAITS))

    @cached_property
    def zone(self) -> tzinfo:
        """The browser's, which its script has put in a cookie."""
        try:
            return ZoneInfo(unquote(self.request.cookies.get("bedkeeper-zone", "")))
        except (ZoneInfoNotFoundError, OSError, ValueError):
            return UTC

    @property
    def address(self) -> str:
        return address_of(self.request)

    @property
    def back(self) -> str:
        """The page that the form was on."""
        return local_page(self["back"])

    @property
    def is_admin(self) -> bool:
        return self.me.role == ROLE_ADMIN

    def may(self, feature: Feature.ValueType) -> bool:
        """Only to choose which forms to show."""
        return self.is_admin or feature in self.me.features

    def require_beds_feature(self) -> None:
        """The hub would not say why, or would give an empty list that reads as "there are none"."""
        if not self.may(FEATURE_BEDS):
            raise NotAvailableToYou(
                "You do not have the beds feature, which this page needs. An admin can give it to you."
            )
