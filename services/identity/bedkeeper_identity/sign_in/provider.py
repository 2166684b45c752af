"""The OAuth flows with the provider that people sign in through.

`Unauthenticated` is the provider's definite no about a person. Anything else that goes wrong is `Unavailable`.
"""

import hmac
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any
from urllib.parse import parse_qsl

import httpx2
from authlib.integrations.base_client import OAuthError
from authlib.integrations.httpx_client import AsyncOAuth2Client

from bedkeeper.api.identity.v1 import sign_in_service_pb2 as api
from bedkeeper.contract.timestamps import to_duration
from bedkeeper.errors import NotFound, Unauthenticated
from bedkeeper_identity.sign_in.crypto import derived
from bedkeeper_identity.sign_in.issuer import Issuer, object_in
from bedkeeper_identity.sign_in.settings import ProviderSettings, checked_url

_DEVICE_GRANT = "urn:ietf:params:oauth:grant-type:device_code"
# The other errors are about the hub, such as a wrong client secret, and must not sign everyone out.
_DEFINITE_NOES = ("invalid_grant", "access_denied", "expired_token", "authorization_declined")


class Pending(Exception):
    """The person has not answered yet."""

    def __init__(self, *, slow_down: bool) -> None:
        self.slow_down = slow_down


@dataclass(frozen=True, repr=False)
class Grant:
    """What the token endpoint gave, unchecked."""

    access_token: str
    id_token: str
    refresh_token: str


@dataclass(frozen=True)
class Account:
    subject: str
    # Empty if the provider gives none, or does not vouch for it.
    name: str
    groups: list[str]


class Provider:
    def __init__(self, settings: ProviderSettings, issuer: Issuer) -> None:
        self.settings, self._issuer = settings, issuer
        self._scope = " ".join(dict.fromkeys(("openid", *settings.scopes)))

    @property
    def is_silent(self) -> bool:
        return self._issuer.is_silent

    async def start_device(self) -> api.StartDeviceSignInResponse:
        url = await self._issuer.endpoint("device_authorization")
        async with self._client() as client:
            form = {"scope": self._scope} | ({"client_id": client.client_id} if client.client_secret is None else {})
            auth = client.client_auth(client.token_endpoint_auth_method) if client.client_secret else None
            response = await client.request("POST", url, withhold_token=True, data=form, auth=auth)
            if response.status_code in (400, 401):
                raise self._issuer.unusable(f"it refuses the hub's client ({response.json()['error']})")
            answer = object_in(response)
            complete = answer.get("verification_uri_complete")
            return api.StartDeviceSignInResponse(
                # The attempt carries all that is needed, so callers without a token store nothing in the hub.
                attempt=f"{secrets.token_urlsafe()}.{answer['device_code']}",
                verification_url=checked_url(answer["verification_uri"]),
                user_code=answer["user_code"],
                complete_url=checked_url(complete) if complete else "",
                poll_period=to_duration(timedelta(seconds=int(answer.get("interval", 5)))),
                lifetime=to_duration(timedelta(seconds=int(answer["expires_in"]))),
            )

    async def finish_device(self, attempt: str) -> Grant:
        return await self._grant(grant_type=_DEVICE_GRANT, device_code=attempt.partition(".")[2])

    async def start_browser(self) -> api.StartBrowserSignInResponse:
        attempt, redirect_uri = secrets.token_urlsafe(), self._redirect_uri()
        endpoint = await self._issuer.endpoint("authorization")
        async with self._client() as client:
            url, _ = client.create_authorization_url(
                endpoint,
                redirect_uri=redirect_uri,
                scope=self._scope,
                state=derived(attempt, "state"),
                nonce=derived(attempt, "nonce"),
                code_verifier=derived(attempt, "verifier"),
                # OpenID Connect ignores offline_access without it.
                **({"prompt": "consent"} if "offline_access" in self.settings.scopes else {}),
            )
        return api.StartBrowserSignInResponse(attempt=attempt, authorization_url=url)

    async def finish_browser(self, attempt: str, query: str) -> tuple[Grant, Account]:
        answer, redirect_uri = dict(parse_qsl(query)), self._redirect_uri()
        if not hmac.compare_digest(answer.get("state", "").encode(), derived(attempt, "state").encode()):
            raise Unauthenticated("This browser did not begin that sign-in: its state is wrong. Sign in again.")
        if answer.get("iss", self._issuer.url) != self._issuer.url:
            raise Unauthenticated("That answer is from another issuer than the lab's. Sign in again.")
        if "code" not in answer:
            raise _refusal(answer.get("error", "no code"), answer.get("error_description"))
        grant = await self._grant(
            grant_type="authorization_code",
            code=answer["code"],
            redirect_uri=redirect_uri,
            code_verifier=derived(attempt, "verifier"),
        )
        return grant, await self.account_of(grant, nonce=derived(attempt, "nonce"))

    async def refresh(self, refresh_token: str) -> Grant:
        return await self._grant(grant_type="refresh_token", refresh_token=refresh_token)

    async def account_of(self, grant: Grant, *, nonce: str | None = None, subject: str = "") -> Account:
        """`subject` is given for a refresh, whose answer need have no ID token."""
        settings, claims = self.settings, {"sub": subject}
        if grant.id_token or not subject:
            claims = await self._issuer.verify(grant.id_token, [settings.client_id])
            if claims.get("azp", settings.client_id) != settings.client_id:
                raise Unauthenticated("The ID token is refused. It was issued to another client.")
            if nonce and claims.get("nonce") != nonce:
                raise Unauthenticated("The ID token is refused. Its nonce is another sign-in's.")
        found: dict[str, Any] = claims
        is_complete = settings.groups_claim in claims and (subject or settings.name_claim in claims)
        if not is_complete and (not grant.id_token or "userinfo_endpoint" in await self._issuer.metadata()):
            found = await self._user_info(grant)
            if found.get("sub") != claims["sub"]:
                raise self._issuer.unusable("its user info is about another account")
            found |= claims
        name, groups = found.get(settings.name_claim), found.get(settings.groups_claim)
        if settings.name_claim == "email" and found.get("email_verified") in (False, "false"):
            name = ""
        listed = groups if isinstance(groups, list) else [groups]
        names = [each for each in listed if isinstance(each, str)]
        return Account(claims["sub"], name if isinstance(name, str) else "", names)

    async def _user_info(self, grant: Grant) -> dict[str, Any]:
        url = await self._issuer.endpoint("userinfo")
        async with self._issuer.asking(), httpx2.AsyncClient(verify=self._issuer.tls) as http:
            return object_in(await http.get(url, headers={"Authorization": f"Bearer {grant.access_token}"}))

    async def _grant(self, **form: str) -> Grant:
        url = await self._issuer.endpoint("token")
        try:
            async with self._client() as client:
                given = await client.fetch_token(url, **form)
                return Grant(given["access_token"], given.get("id_token") or "", given.get("refresh_token") or "")
        except OAuthError as error:
            if error.error in ("authorization_pending", "slow_down") and form["grant_type"] == _DEVICE_GRANT:
                raise Pending(slow_down=error.error == "slow_down") from error
            if error.error in _DEFINITE_NOES:
                raise _refusal(error.error, error.description) from error
            raise self._issuer.unusable(f"it refuses the hub's request ({error.error})") from error

    @asynccontextmanager
    async def _client(self) -> AsyncIterator[Any]:
        """One for each request, since Authlib's keeps the last person's tokens."""
        secret = self.settings.client_secret and self.settings.client_secret.get_secret_value()
        methods = (await self._issuer.metadata()).get("token_endpoint_auth_methods_supported")
        method = "client_secret_post" if methods and "client_secret_basic" not in methods else "client_secret_basic"
        client: Any = AsyncOAuth2Client(
            self.settings.client_id,
            secret or None,
            token_endpoint_auth_method=method if secret else "none",
            code_challenge_method="S256",
            verify=self._issuer.tls,
        )
        async with self._issuer.asking(), client:
            yield client

    def _redirect_uri(self) -> str:
        if not self.settings.board_url:
            raise NotFound("The board cannot use the provider until an admin sets board_url in the sign-in file.")
        return f"{self.settings.board_url.rstrip('/')}/signed-in"


def _refusal(code: str, description: str | None) -> Unauthenticated:
    why = f"{code}: {description}" if description else code
    return Unauthenticated(f"The provider said no: {why[:200]!r}. Sign in again.")
