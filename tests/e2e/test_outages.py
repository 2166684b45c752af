"""One part of the lab is away."""

from urllib.parse import urlsplit

import pytest

from bedkeeper import errors
from tests.support.lab import paused
from tests.support.postgres import query
from tests.support.waiting import wait_until


def test_without_identity_tokens_still_work_even_after_a_restart(lab, alice):
    alice.ok("bed", "list")  # If this test is the first, the services have yet to hear of her token.
    with paused(lab.service("identity")), alice.client(retry_for="60s") as client:
        lab.kill("leases")
        assert client.book("bed-a").bed == "bed-a"


def test_without_the_database_calls_fail_as_unavailable_and_then_recover(lab, alice, postgres):
    name = urlsplit(lab.database_url).path[1:]
    query(postgres.url, f"ALTER DATABASE {name} ALLOW_CONNECTIONS false")
    with alice.client(retry_for="0s") as client:
        try:
            query(
                postgres.url, "SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity WHERE datname = $1", name
            )
            for call in (client.book, client.beds, client.users.me, lambda: list(client.leases.live())):
                with pytest.raises(errors.Unavailable):
                    call()
        finally:
            query(postgres.url, f"ALTER DATABASE {name} ALLOW_CONNECTIONS true")
        assert wait_until(lambda: client.book("bed-a"), ignoring=errors.Unavailable).bed == "bed-a"
