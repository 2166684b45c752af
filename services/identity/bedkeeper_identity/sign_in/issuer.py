"""An issuer of ID tokens: where its endpoints are, which keys it has, and whether it signed a token."""

import asyncio
import math
import ssl
import time
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import httpx2
import jwt

from bedkeeper.errors import InvalidArgument, Unauthenticated, Unavailable
from bedkeeper_common.shared_calls import SharedCalls
from bedkeeper_identity.sign_in.settings import checked_url

_TIMEOUT = timedelta(seconds=5)
# So long, a key that the issuer has withdrawn is still trusted.
_KEYS_LAST = timedelta(minutes=10)
# Anyone can make up a key id, and that must not turn into a flood of calls to the issuer.
_SHORTEST_FETCH_GAP = timedelta(seconds=1)
_CLOCK_SKEW = timedelta(seconds=30)
# With "none" or a shared secret, others than the issuer could make a token.
_ALGORITHMS = ("RS256", "RS384", "RS512", "PS256", "PS384", "PS512", "ES256", "ES384", "ES512", "EdDSA")


def tls_context(ca: Path | None) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=ca)
    except OSError as error:
        raise InvalidArgument(f"Cannot use the sign-in file's ca, {ca}: {error.strerror}.") from error


def issuer_named_by(id_token: str) -> str:
    """Unchecked, and only good for choosing among the issuers that the lab trusts."""
    try:
        return str(jwt.decode(id_token, options={"verify_signature": False}).get("iss"))
    except jwt.PyJWTError as error:
        raise Unauthenticated("That is not an ID token. Give the JWT alone, as the CI system issued it.") from error


def object_in(response: httpx2.Response) -> dict[str, Any]:
    if not isinstance(found := response.raise_for_status().json(), dict):
        raise ValueError("its answer is not a JSON object")
    return found


class Issuer:
    """It is first contacted when it is needed, so a hub starts while it is down."""

    def __init__(self, url: str, tls: ssl.SSLContext) -> None:
        self.url, self.tls = url, tls
        # Whether the last request to end ran out of time.
        self.is_silent = False
        self._metadata: dict[str, Any] = {}
        self._keys: list[dict[str, Any]] = []
        self._fetched_at = self._tried_at = -math.inf
        self._fetches = SharedCalls[None]()

    @asynccontextmanager
    async def asking(self) -> AsyncIterator[None]:
        """Limits one request's time, and turns whatever is not a proper answer into `Unavailable`."""
        is_silent = False
        try:
            async with asyncio.timeout(_TIMEOUT.total_seconds()):
                yield
        except httpx2.HTTPStatusError as error:
            raise self.unusable(f"it answered with HTTP {error.response.status_code}") from error
        except (TimeoutError, httpx2.TimeoutException) as error:
            is_silent = True
            raise self.unusable("it did not answer in time") from error
        except KeyError as error:
            raise self.unusable(f"its answer has no {error}") from error
        except (httpx2.HTTPError, ValueError, TypeError) as error:
            raise self.unusable(str(error) or type(error).__name__) from error
        finally:
            self.is_silent = is_silent

    def unusable(self, why: str) -> Unavailable:
        return Unavailable(f"The hub cannot use the provider at {self.url}: {why[:300].rstrip('.')}.")

    async def metadata(self) -> dict[str, Any]:
        if time.monotonic() - self._fetched_at > _KEYS_LAST.total_seconds():
            await self._fetches.run(None, self._fetch)
        return self._metadata

    async def endpoint(self, name: str) -> str:
        if not (url := (await self.metadata()).get(f"{name}_endpoint")):
            raise self.unusable(f"it has no {name}_endpoint")
        try:
            return checked_url(str(url))
        except ValueError as error:
            raise self.unusable(str(error)) from error

    async def verify(self, id_token: str, audiences: Collection[str]) -> dict[str, Any]:
        """The claims of a current token that this issuer signed for one of these audiences."""
        try:
            header = jwt.get_unverified_header(id_token)
            if (algorithm := header.get("alg")) not in _ALGORITHMS:
                raise jwt.InvalidAlgorithmError("It is not signed with a public key")
            await self.metadata()
            with suppress(jwt.InvalidSignatureError):
                return self._decode(id_token, header.get("kid"), algorithm, audiences)
            await self._fetches.run(None, self._fetch)  # The key may have rotated.
            return self._decode(id_token, header.get("kid"), algorithm, audiences)
        except jwt.PyJWTError as error:
            why = "It has expired" if isinstance(error, jwt.ExpiredSignatureError) else str(error)[:200]
            raise Unauthenticated(f"The ID token is refused. {why}.") from error

    def _decode(self, id_token: str, key_id: str | None, algorithm: str, audiences: Collection[str]) -> dict[str, Any]:
        for key in self._keys:
            if key_id in (None, key.get("kid")) and key.get("alg", algorithm) == algorithm:
                with suppress(jwt.InvalidSignatureError, jwt.InvalidKeyError, jwt.PyJWKError):
                    return jwt.decode(
                        id_token,
                        jwt.PyJWK(key, algorithm),
                        algorithms=[algorithm],
                        issuer=self.url,
                        audience=audiences,
                        leeway=_CLOCK_SKEW,
                        options={"require": ["exp", "iat", "sub"]},
                    )
        raise jwt.InvalidSignatureError("None of the issuer's keys signed it")

    async def _fetch(self) -> None:
        await asyncio.sleep(max(0, self._tried_at + _SHORTEST_FETCH_GAP.total_seconds() - time.monotonic()))
        self._tried_at = time.monotonic()
        async with self.asking(), httpx2.AsyncClient(verify=self.tls) as http:
            metadata = object_in(await http.get(f"{self.url.rstrip('/')}/.well-known/openid-configuration"))
            if metadata["issuer"] != self.url:
                raise ValueError(f"it calls itself {metadata['issuer']!r}, and the sign-in file must say the same")
            keys = object_in(await http.get(checked_url(str(metadata["jwks_uri"]))))["keys"]
            self._keys = [key for key in map(dict, keys) if key.get("use", "sig") == "sig"]
        self._metadata, self._fetched_at = metadata, time.monotonic()
