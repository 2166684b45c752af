"""Forms. Each carries a request id, so sending it twice does it once, and one that ends someone's work asks first.

No form leaves a message behind. It leads to a page that says how the lab stands.
"""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from starlette.responses import RedirectResponse, Response

from bedkeeper.errors import InvalidArgument, LeaseStateConflict
from bedkeeper_web.rendering import link, page
from bedkeeper_web.user_request import UserRequest

# Every form has these. None belongs in an address, or in the next form.
_OWN_FIELDS = ("seal", "request_id", "agreed")


class OutOfDate(LeaseStateConflict):
    """What the form was about has changed, so the same form can never work, and is not offered again."""


@dataclass(frozen=True)
class Field:
    name: str
    label: str
    hint: str = ""
    kind: Literal["text", "checkbox", "datetime-local"] = "text"
    required: bool = False
    size: int = 12
    # The command's flag for the same thing. Where a refusal names it, the board names this field.
    flag: str = ""
    # The entry without which the field means nothing, and is left out.
    only_with: str = ""


REASON = Field("reason", "Reason", required=True, size=28, flag="--reason")


@dataclass(frozen=True)
class Action:
    name: str
    button: str
    # Gives the page to go to, or None for the one that the form was on.
    run: Callable[[UserRequest], str | None]
    fields: Sequence[Field] = ()
    # Says whose work the action would end now, or "" if nobody's. It raises if the action has lost its subject.
    # The user agrees to these very words, so they must change only when what is at stake does.
    consequence: Callable[[UserRequest], str] | None = None
    tone: Literal["", "main", "danger"] = ""

    def perform(self, user_request: UserRequest) -> Response:
        if not user_request["request_id"]:
            raise InvalidArgument("The form has no request id. Load its page again.")
        for field in self.fields:
            if field.required and not user_request[field.name]:
                raise InvalidArgument(f"Fill in “{field.label}”.")
        consequence = self._at_stake(user_request)
        if consequence and user_request["agreed"] != _digest(consequence):
            return RedirectResponse(link(f"/{self.name}", **entries_of(user_request)), 303)
        return RedirectResponse(self.run(user_request) or user_request.back, 303)

    def ask(self, user_request: UserRequest) -> Response:
        """A page of its own and a live one, so that the question is true after Back too."""
        consequence = self._at_stake(user_request)
        shown = {"action": self, "consequence": consequence, "agreed": _digest(consequence)}
        return page("confirm", user_request, shown | {"entries": entries_of(user_request)})

    def _at_stake(self, user_request: UserRequest) -> str:
        return self.consequence(user_request) if self.consequence else ""


def entries_of(user_request: UserRequest) -> dict[str, str]:
    return {name: value for name, value in user_request.fields.items() if name not in _OWN_FIELDS}


def _digest(consequence: str) -> str:
    return hashlib.sha256(consequence.encode()).hexdigest()
