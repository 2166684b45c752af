"""What `bedkeeperd up` is asked to run, and the settings that follow from it."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from bedkeeper.contract.addresses import address_of, is_loopback
from bedkeeper_common.launch_error import LaunchError
from bedkeeper_common.ports import LOOPBACK

DEFAULT_PORT = 7400
# Where it can, each listens on the port after the one before it.
HUB_SERVICES = ("orchestrator", "identity", "inventory", "leases", "dispatch", "gateway-adapter")
_EVERY_ADDRESS = ("0.0.0.0", "::")


def default_state() -> Path:
    # Root's home is closed to the user that PostgreSQL runs as.
    if os.geteuid() == 0:
        return Path("/var/lib/bedkeeper")
    return Path(os.getenv("XDG_STATE_HOME") or Path("~/.local/state").expanduser()) / "bedkeeper"


def folders_set_elsewhere() -> dict[str, Path]:
    """By the name that each would have in the state directory."""
    settings = {"secrets": "BEDKEEPER_SECRETS", "job-files": "BEDKEEPER_JOB_FILES"}
    return {name: Path(path).absolute() for name, setting in settings.items() if (path := os.getenv(setting))}


@dataclass(frozen=True)
class Plan:
    state: Path
    port: int = 0
    # A private cluster if None.
    database_url: str | None = field(default=None, repr=False)
    listen: str = LOOPBACK
    advertise: str = LOOPBACK
    tls_cert: Path | None = None
    tls_key: Path | None = None
    ca: Path | None = None
    insecure: bool = False
    board: bool = False
    # The first hub service's.
    metrics_port: int | None = None
    # By service: where the others call it, if that is not its own address.
    detours: Mapping[str, str] = field(default_factory=dict)

    @property
    def secrets(self) -> Path:
        return folders_set_elsewhere().get("secrets", self.state / "secrets")

    def check(self) -> None:
        if (self.tls_cert is None) != (self.tls_key is None) or (self.ca and not self.tls_cert):
            raise LaunchError("TLS needs both --tls-cert and --tls-key.")
        if not (
            self.tls_cert
            or self.insecure
            or (is_loopback(address_of(self.listen, 0)) and is_loopback(address_of(self.advertise, 0)))
        ):
            raise LaunchError(
                "Tokens would cross the network in the clear. Give --tls-cert and --tls-key, or --insecure if "
                "something else encrypts the traffic."
            )
        if self.advertise in _EVERY_ADDRESS:
            raise LaunchError(f"Clients cannot connect to {self.advertise}. Name this machine with --advertise HOST.")

    def client_settings(self, ports: Mapping[str, int]) -> dict[str, str]:
        return {
            "BEDKEEPER_ADDRESS": address_of(self.advertise, ports["orchestrator"]),
            "BEDKEEPER_CA": str(self.ca or ""),
            "BEDKEEPER_INSECURE": "true" if self.insecure else "",
        }

    def service_settings(self, service: str, ports: Mapping[str, int]) -> dict[str, str]:
        """An empty value hides a variable that the launcher's shell has set for another lab."""
        has_metrics = self.metrics_port and service in HUB_SERVICES
        metrics = address_of(self.listen, (self.metrics_port or 0) + HUB_SERVICES.index(service)) if has_metrics else ""
        return {
            **self.client_settings(ports),
            **{
                f"BEDKEEPER_{name.upper().replace('-', '_')}_ADDRESS": self.detours.get(
                    name, address_of(self.advertise, port)
                )
                for name, port in ports.items()
            },
            "BEDKEEPER_LISTEN": address_of(self.listen, ports[service]),
            "BEDKEEPER_TLS_CERT": str(self.tls_cert or ""),
            "BEDKEEPER_TLS_KEY": str(self.tls_key or ""),
            "BEDKEEPER_SECRETS": str(self.secrets),
            "BEDKEEPER_JOB_FILES": str(folders_set_elsewhere().get("job-files", self.state / "job-files")),
            "BEDKEEPER_METRICS_LISTEN": metrics,
            "BEDKEEPER_HEALTH_LISTEN": "",
            "BEDKEEPER_SERVICE_TOKEN_FILE": "",
            "BEDKEEPER_TOKEN": "",
            "OTEL_SERVICE_NAME": "",
        }
