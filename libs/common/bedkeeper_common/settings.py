"""The settings that every service reads from BEDKEEPER_* environment variables."""

from datetime import timedelta
from pathlib import Path
from typing import Any, Self

from pydantic import Field, SecretStr, model_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from bedkeeper.contract.addresses import is_loopback
from bedkeeper.transport.channels import Transport
from bedkeeper_common.durations import PositiveDuration

_HOST_AND_PORT = r"^.+:\d+$"


class Settings(BaseSettings):
    # Errors must not echo the input: it holds the database password and the service token.
    model_config = SettingsConfigDict(
        env_prefix="BEDKEEPER_", env_ignore_empty=True, frozen=True, hide_input_in_errors=True
    )


class DatabaseSettings(Settings):
    database_url: SecretStr
    database_connections: int = Field(default=8, ge=1)
    # Set behind PgBouncer's transaction mode, which cannot keep prepared statements.
    database_pooler: bool = False
    # PostgreSQL ends a transaction whose service is silent for this long, and so frees its locks.
    database_idle_timeout: PositiveDuration = Field(default=timedelta(seconds=30), le=timedelta(days=1))


class ServerSettings(Settings):
    listen: str = Field(pattern=_HOST_AND_PORT)
    # Prometheus metrics, under the same certificate.
    metrics_listen: str | None = Field(default=None, pattern=_HOST_AND_PORT)
    # The health check alone and without TLS, which Kubernetes' gRPC probes cannot speak.
    health_listen: str | None = Field(default=None, pattern=_HOST_AND_PORT)
    tls_cert: Path | None = None
    tls_key: Path | None = None
    # Trusted when calling other services.
    ca: Path | None = None
    insecure: bool = False
    # For each user, in each replica.
    user_calls: int = Field(default=2000, ge=1)
    user_streams: int = Field(default=10_000, ge=1)
    user_running_calls: int = Field(default=64, ge=1)
    user_running_expensive_calls: int = Field(default=2, ge=1)

    @property
    def transport(self) -> Transport:
        return Transport(self.ca, self.insecure)

    @model_validator(mode="after")
    def _require_tls_off_loopback(self) -> Self:
        if (self.tls_cert is None) != (self.tls_key is None):
            raise ValueError("give both BEDKEEPER_TLS_CERT and BEDKEEPER_TLS_KEY, or neither")
        if not (is_loopback(self.listen) or self.tls_cert or self.insecure):
            raise ValueError(
                f"{self.listen} is not a loopback address, so it needs BEDKEEPER_TLS_CERT and BEDKEEPER_TLS_KEY, "
                "or BEDKEEPER_INSECURE=true behind a service mesh"
            )
        return self


class PeerSettings(ServerSettings):
    """For every service but identity, which verifies tokens by itself."""

    identity_address: str
    service_token: SecretStr
    # Read instead of service_token.
    service_token_file: Path | None = None

    @model_validator(mode="before")
    @classmethod
    def _token_from_its_file(cls, given: dict[str, Any]) -> dict[str, Any]:
        if not (file := given.get("service_token_file")):
            return given
        try:
            return given | {"service_token": Path(file).read_text(encoding="utf-8-sig").strip()}
        except OSError as error:
            raise ValueError(f"cannot read BEDKEEPER_SERVICE_TOKEN_FILE, {file}: {error.strerror}") from error


class ServiceSettings(PeerSettings, DatabaseSettings):
    """For a service with a schema."""
