"""The settings that every service reads from BEDKEEPER_* environment variables."""

from pathlib import Path
from typing import Any, Self

from pydantic import Field, SecretStr, model_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from bedkeeper.contract.loopback import is_loopback
from bedkeeper.transport.channels import Transport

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
