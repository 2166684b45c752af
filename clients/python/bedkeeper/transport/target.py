"""Which lab a client talks to, and as whom."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from bedkeeper.contract.statuses import ACT_FOR
from bedkeeper.errors import InvalidArgument, Unauthenticated
from bedkeeper.transport import remembered_labs
from bedkeeper.transport.bearers import Bearer, SignedIn
from bedkeeper.transport.channels import Transport
from bedkeeper.transport.remembered_labs import RememberedLab

DEFAULT_ADDRESS = "127.0.0.1:7400"
ACT_FOR_VARIABLE = "BEDKEEPER_ACT_FOR"
_NAME = re.compile(r"[!-~]{1,64}")
_ADDRESS = re.compile(r"(\[[0-9a-fA-F:.]+\]|[\w.-]+):[0-9]{1,5}")
_TOKEN = re.compile(r"[!-~]+")


@dataclass(frozen=True)
class Target:
    address: str
    token: str = field(repr=False)
    transport: Transport
    # The person for whom the token's user acts, if any.
    act_for: str = ""
    # Set, in place of `token`, if `login` gives the token.
    remembered: RememberedLab | None = None

    @property
    def acting(self) -> dict[str, str]:
        return {ACT_FOR: self.act_for} if self.act_for else {}

    def new_bearer(self) -> Bearer:
        if (lab := self.remembered) is None:
            return Bearer(self.token)
        return SignedIn(lab, self.transport) if lab.secret else Bearer(lab.token)


def find_target(
    address: str | None, token: str | None, ca: str | Path | None, insecure: bool | None, act_for: str | None = None
) -> Target:
    """What is not given is read from BEDKEEPER_ADDRESS, BEDKEEPER_TOKEN and so on, and then from what `login` left."""
    address = find_address(address)
    token = (token or os.getenv("BEDKEEPER_TOKEN") or "").strip()
    lab = remembered_labs.recall(address)
    if not token and lab is None:
        raise Unauthenticated(
            f"No token is set for {address}. Set BEDKEEPER_TOKEN, run `bedkeeper login ADDRESS`, or source the "
            "admin.env that `bedkeeperd up` wrote."
        )
    if token and not _TOKEN.fullmatch(token):
        raise Unauthenticated("The token holds a space or a character that no token has. Copy it again, whole.")
    act_for = os.getenv(ACT_FOR_VARIABLE) or None if act_for is None else act_for
    person = "" if act_for is None else checked_person(act_for)
    return Target(address, token, find_transport(ca, insecure, lab), person, None if token else lab)


def find_address(address: str | None) -> str:
    address = (
        address or os.getenv("BEDKEEPER_ADDRESS") or remembered_labs.current_address() or DEFAULT_ADDRESS
    ).strip()
    if not all(_ADDRESS.fullmatch(each.strip()) for each in address.split(",")):
        raise InvalidArgument(f"{address!r} is not HOST:PORT. Give an address like {DEFAULT_ADDRESS}.")
    return address


def find_transport(ca: str | Path | None, insecure: bool | None, lab: RememberedLab | None) -> Transport:
    ca = os.getenv("BEDKEEPER_CA") or (lab.ca if lab else "") if ca is None else ca
    if insecure is None:
        typed = os.getenv("BEDKEEPER_INSECURE", "").strip().lower()
        insecure = typed in ("1", "true", "yes", "on") if typed else bool(lab and lab.insecure)
    return Transport(Path(ca) if ca else None, insecure)


def checked_person(typed: str) -> str:
    """An empty name, as from a form left blank, must not make the call the service's own."""
    if not _NAME.fullmatch(typed.strip()):
        raise InvalidArgument(f"Cannot act for {typed[:80]!r}, which is not a user's name.")
    return typed.strip()
