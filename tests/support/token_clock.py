"""Ends sign-ins' short tokens without waiting, since tokens that last seconds also end in the middle of a slow call."""

from datetime import datetime, timedelta

from bedkeeper_common import auth
from bedkeeper_identity import issuing


def expire_short_tokens(monkeypatch, after=timedelta(minutes=20)):
    """For a hub in this process: it checks tokens by a clock that is ahead, and makes new ones longer by as much."""
    earlier, short_token = auth.datetime, issuing.short_token

    class Later(datetime):
        @classmethod
        def now(cls, tz=None):
            return earlier.now(tz) + after

    monkeypatch.setattr(issuing, "short_token", lambda *given: short_token(*given[:-1], given[-1] + after))
    monkeypatch.setattr(auth, "datetime", Later)
