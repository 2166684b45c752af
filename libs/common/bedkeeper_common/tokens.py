"""The token format: a JWT signed with Ed25519. Identity signs, and every service verifies."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime

import jwt
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from google.protobuf import json_format

from bedkeeper.api.identity.v1.identity_service_pb2 import User
from bedkeeper.errors import Unauthenticated
from bedkeeper_common.callers import Caller, Service

_ALGORITHM = "EdDSA"
_ISSUER = "bedkeeper"
# The audience of an agent's own token. Release 0.1.0 refuses any token with an audience, and so never takes an agent
# or a ticket for a user.
_HUB = "hub"


@dataclass(frozen=True)
class Claims:
    """What a token says: its bearer with the rights they had when it was issued, and its end."""

    caller: Caller
    expires_at: datetime
    # Makes it a ticket: the id of the one agent that takes it.
    ticket_for: str = ""
    # Makes it one of a sign-in's short tokens.
    sign_in_ends_at: datetime | None = None


def own_rights(user: User) -> User:
    """Without the people whom they act for, who may be too many for a token or a header."""
    rights = User()
    rights.CopyFrom(user)
    rights.ClearField("acts_for")
    return rights


def sign(claims: Claims, *, key_id: str, key: Ed25519PrivateKey) -> str:
    """The same claims and key always give the same token, so a token need never be stored."""
    caller = claims.caller
    payload: dict[str, object] = {
        "iss": _ISSUER,
        "sub": caller.name,
        "jti": caller.token_id,
        "exp": int(claims.expires_at.timestamp()),
        "service": caller.service,
        "user": json_format.MessageToDict(caller.user, use_integers_for_enums=True),
    }
    if claims.sign_in_ends_at:
        payload["sign_in_exp"] = int(claims.sign_in_ends_at.timestamp())
    if claims.ticket_for:
        payload["aud"] = claims.ticket_for
    elif caller.agent:
        payload |= {"aud": _HUB, "agent": caller.agent, "agent_id": caller.agent_id}
    return jwt.encode(payload, key, algorithm=_ALGORITHM, headers={"kid": key_id})


def key_id_of(token: str) -> str:
    """The key that a token claims to be signed with."""
    try:
        return str(jwt.get_unverified_header(token).get("kid", ""))
    except jwt.InvalidTokenError as error:
        raise _forged() from error


def agent_id_of(token: str) -> str:
    """The agent or lone broker that a token claims to be for. Only for checking one's own settings."""
    try:
        return str(jwt.decode(token, options={"verify_signature": False}).get("agent_id", ""))
    except jwt.InvalidTokenError:
        return ""


def verify(token: str, public_keys: Mapping[str, bytes]) -> Claims:
    """The claims of a token that this lab signed. Audience, expiry and revocation are the caller's to check."""
    key_id = key_id_of(token)
    if key_id not in public_keys:
        raise _forged()
    try:
        payload = jwt.decode(
            token,
            Ed25519PublicKey.from_public_bytes(public_keys[key_id]),
            algorithms=[_ALGORITHM],
            issuer=_ISSUER,
            options={"verify_exp": False, "verify_aud": False, "require": ["exp", "jti"]},
        )
    except jwt.InvalidTokenError as error:
        raise _forged() from error
    user = json_format.ParseDict(payload["user"], User(), ignore_unknown_fields=True)
    service = Service(payload["service"]) if payload["service"] else None
    ticket_for = "" if payload.get("aud") == _HUB else payload.get("aud", "")
    caller = Caller(
        user,
        service,
        payload["jti"],
        agent=payload.get("agent", ""),
        agent_id=payload.get("agent_id", ""),
        ticket=token if ticket_for else "",
    )
    sign_in_ends_at = datetime.fromtimestamp(payload["sign_in_exp"], UTC) if "sign_in_exp" in payload else None
    return Claims(caller, datetime.fromtimestamp(payload["exp"], UTC), ticket_for, sign_in_ends_at)


def _forged() -> Unauthenticated:
    return Unauthenticated("The token was not issued by this lab. Check BEDKEEPER_TOKEN, or ask an admin for one.")
