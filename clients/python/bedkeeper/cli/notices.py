"""`notice ...` and `destination ...`."""

import sys
from itertools import islice
from pathlib import Path
from typing import Annotated, Optional

import typer

from bedkeeper.api.orchestrator.v1.notice_pb2 import Destination, NoticeKind
from bedkeeper.cli.options import Json, Limit, connected, group
from bedkeeper.cli.output import ago, clock, print_json, say, table, warn
from bedkeeper.contract.enums import word_for, words_of
from bedkeeper.contract.json_form import json_form
from bedkeeper.errors import InvalidArgument

app = group("Read your notices, and choose which you get.")
destinations = group("Choose where notices are sent: webhooks, mail and chat. For admins.")

Kinds = Annotated[list[str], typer.Argument(metavar="KIND...", help="See `bedkeeper notice kinds`.")]
Name = Annotated[str, typer.Argument(metavar="NAME")]


@app.command("list")
def list_notices(limit: Limit = 50, as_json: Json = False) -> None:
    """List your notices of the last 30 days, newest first."""
    with connected() as lab:
        notices = list(islice(lab.notices.all(), limit))
    if as_json:
        print_json({"notices": notices})
        return
    rows = [
        (clock(each.at), word_for(NoticeKind, each.kind), "(outdated) " * each.is_outdated + each.message)
        for each in notices
    ]
    table(("time", "kind", "notice"), rows, if_empty="No notices.")


@app.command()
def kinds(as_json: Json = False) -> None:
    """List the kinds of notice, and which you have muted."""
    with connected() as lab:
        _print_kinds(lab.notices.muted(), as_json=as_json)


@app.command()
def mute(chosen: Kinds, as_json: Json = False) -> None:
    """Stop getting these kinds."""
    with connected() as lab:
        _print_kinds(lab.notices.mute(*chosen), as_json=as_json)


@app.command()
def unmute(chosen: Kinds, as_json: Json = False) -> None:
    """Get these kinds again."""
    with connected() as lab:
        _print_kinds(lab.notices.unmute(*chosen), as_json=as_json)


@destinations.command()
def put(
    name: Name,
    url: Annotated[str, typer.Argument(metavar="URL", help="A webhook's or Apprise's. With -, read from the input.")],
    kind: Annotated[
        Optional[list[str]], typer.Option("--kind", metavar="KIND", help="Send only this kind. Repeatable.")
    ] = None,
    secret_file: Annotated[
        Optional[Path],
        typer.Option(metavar="FILE", exists=True, dir_okay=False, help="A webhook's secret. [default: a new one]"),
    ] = None,
    as_json: Json = False,
) -> None:
    """Add a destination, or replace one. For a webhook, print the secret that signs its notices."""
    given = secret_file.read_text(encoding="utf-8-sig", errors="replace").strip() if secret_file else ""
    if secret_file and not given:
        raise InvalidArgument(f"{secret_file} is empty. Leave out --secret-file to get a new secret.")
    with connected() as lab:
        stored = lab.destinations.put(name, sys.stdin.readline() if url == "-" else url, kinds=kind or (), secret=given)
    if as_json:
        print_json(json_form(stored.destination) | {"secret": stored.secret})
        return
    if stored.secret and not given:
        say(stored.secret)
        warn("Give this secret to the webhook's receiver. It is not shown again.")
    warn(f"Stored. To try it: bedkeeper destination test {stored.destination.name}")


@destinations.command("list")
def list_destinations(as_json: Json = False) -> None:
    """List the destinations, and how sending to each is going."""
    with connected() as lab:
        found = lab.destinations.all()
    if as_json:
        print_json({"destinations": found})
        return
    headers = ("name", "type", "kinds", "waiting", "given up", "last delivered", "last failure")
    table(headers, map(_destination_row, found), if_empty="No destinations.")


@destinations.command("test")
def send_test(name: Name, as_json: Json = False) -> None:
    """Send a test notice now. Exit with 1 if the destination does not take it."""
    with connected() as lab:
        failure = lab.destinations.test(name)
    if as_json:
        print_json({"delivered": not failure, "failure": failure})
    else:
        say(f"Not delivered. {failure}" if failure else "Delivered.")
    raise typer.Exit(1 if failure else 0)


@destinations.command()
def remove(name: Name, as_json: Json = False) -> None:
    """Remove a destination, and drop the notices that wait for it."""
    with connected() as lab:
        lab.destinations.remove(name)
    if as_json:
        print_json({"name": name})
    else:
        say(f"Removed {name}.")


def _print_kinds(muted: list[str], *, as_json: bool) -> None:
    words = [word for word in words_of(NoticeKind) if word != "test"]
    if as_json:
        print_json({"kinds": words, "muted": muted})
    else:
        table(("kind", "state"), [(word, "muted" if word in muted else "on") for word in words])


def _destination_row(each: Destination) -> tuple[str, ...]:
    return (
        each.name,
        ("webhook" if each.is_webhook else each.scheme) + (", to each user" if each.is_personal else ""),
        ", ".join(word_for(NoticeKind, kind) for kind in each.kinds) or "all",
        str(each.waiting),
        str(each.given_up or ""),
        ago(each.last_delivered_at) if each.HasField("last_delivered_at") else "",
        each.failure,
    )
