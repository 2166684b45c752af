"""`bedkeeperd signing-key ...`."""

from datetime import UTC
from functools import partial
from typing import Annotated

import typer

from bedkeeper.cli.options import group
from bedkeeper.cli.output import say, table
from bedkeeper_launcher.extras import require_server
from bedkeeper_launcher.options import DatabaseUrl, State

app = group("Rotate the key that signs tokens, straight in the database.")
app.callback()(require_server)


@app.command("list")
def list_keys(state: State = None, database_url: DatabaseUrl = None) -> None:
    """List the trusted keys, and who has no token from a newer one."""
    from bedkeeper_identity import signing_keys
    from bedkeeper_launcher.tokens import in_identity

    keys = in_identity(state, database_url, signing_keys.trusted)
    rows = [
        (
            key.key_id,
            f"{key.created_at.astimezone(UTC):%Y-%m-%d %H:%M} UTC",
            "" if n else "yes",
            ", ".join(key.needed_by),
        )
        for n, key in enumerate(keys)
    ]
    table(("key", "created", "signs", "needed by"), rows)


@app.command()
def rotate(state: State = None, database_url: DatabaseUrl = None) -> None:
    """Sign new tokens with a new key. Every token goes on working."""
    from bedkeeper_identity import trust
    from bedkeeper_launcher.tokens import in_identity

    say(
        f"Key {in_identity(state, database_url, trust.add_signing_key)} signs from now on. Every token goes on working."
    )


@app.command()
def retire(
    key: Annotated[str, typer.Argument(metavar="KEY")],
    force: Annotated[bool, typer.Option("--force", help="Although someone has no newer token.")] = False,
    state: State = None,
    database_url: DatabaseUrl = None,
) -> None:
    """Stop trusting an old key, and revoke its tokens."""
    from bedkeeper_identity import signing_keys
    from bedkeeper_launcher.tokens import in_identity

    revoked = in_identity(state, database_url, partial(signing_keys.retire, key_id=key.strip(), force=force))
    say(f"Every service stops trusting it within 10 s. Tokens revoked: {revoked:,}.")
