"""Keeps the token in admin.env alive for as long as `up` runs."""

from collections.abc import Callable
from datetime import UTC, datetime, timedelta

from bedkeeper_identity.rules import DEFAULT_TOKEN_LIFETIME
from bedkeeper_launcher import tokens
from bedkeeper_launcher.hub import Hub

_RETRY_PAUSE = timedelta(hours=1)


class AdminEnvRenewal:
    """At half a token's life. The old one lasts to its own end, for the shells that have sourced it."""

    def __init__(self, hub: Hub, report: Callable[[str], None]) -> None:
        self._hub, self._report = hub, report
        self._due_at = datetime.now(UTC) + DEFAULT_TOKEN_LIFETIME / 2

    def renew_if_due(self, now: datetime) -> None:
        if now < self._due_at:
            return
        hub, self._due_at = self._hub, now + _RETRY_PAUSE
        try:
            hub.admin_token = tokens.for_admin_env(hub.database_url, is_renewal=True)
            hub.state.save_admin_env(hub.admin_settings)
        except Exception as error:  # noqa: BLE001 (no failure of this is a reason to take the lab down)
            self._report(f"The token in {hub.state.admin_env} could not be renewed, and is tried in an hour: {error}")
            return
        if hub.admin_token:
            self._due_at = now + DEFAULT_TOKEN_LIFETIME / 2
