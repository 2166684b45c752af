"""`whoami`, `refusals` and `user ...`."""

from collections.abc import Sequence
from itertools import islice
from typing import Annotated, Optional, Union

import typer

from bedkeeper.api.identity.v1 import identity_service_pb2 as api
from bedkeeper.cli.options import Json, Limit, Reason, connected, group
from bedkeeper.cli.output import clock, details, print_json, say, some, table, warn, when
from bedkeeper.cli.user_history import change_words
from bedkeeper.cli.user_holdings import UserHoldings
from bedkeeper.contract.acting_words import person_words
from bedkeeper.contract.enums import word_for, words_of
from bedkeeper.contract.ids import as_id
from bedkeeper.contract.json_form import json_form
from bedkeeper.contract.limits import HIGHEST_PRIORITY
from bedkeeper.errors import InvalidArgument

top = group()
app = group("Manage users and their tokens. Mostly for admins.")

Name = Annotated[str, typer.Argument(metavar="NAME")]
Assign = Annotated[
    Optional[str], typer.Option(metavar="A,B", help=f"Features among {', '.join(words_of(api.Feature))}; or none.")
]
Teams = Annotated[
    Optional[list[str]], typer.Option("--team", metavar="A,B", help="All of the user's teams; or none. Repeatable.")
]
Lifetime = Annotated[Optional[str], typer.Option("--for", metavar="DURATION", help="The token's life. [default: 90d]")]


@top.command()
def whoami(as_json: Json = False) -> None:
    """Say whose token this is."""
    with connected() as lab:
        me = lab.users.me()
    if as_json:
        print_json(json_form(me.user) | json_form(me))
        return
    say(person_words(me.user.name, me.user.acted_by))
    details(
        ("role", word_for(api.Role, me.user.role)),
        ("features", _features(me.user)),
        ("teams", some(me.user.teams)),
        ("acts for", some(me.user.acts_for)),
        ("token", f"{me.token_info.token_id}, until {when(me.token_info.expires_at)}"),
    )


@top.command()
def refusals(
    name: Annotated[str, typer.Argument(metavar="USER", show_default=False)] = "",
    limit: Limit = 20,
    as_json: Json = False,
) -> None:
    """Show recent refused calls and their causes: your own, or for an admin anyone's."""
    with connected() as lab:
        found = list(islice(lab.users.refusals(name), limit))
        why_none = "" if found or as_json else _why_no_refusals(name, lab.users.me().user)
    if as_json:
        print_json({"refusals": found})
        return
    for each in found:
        cause = f" ({each.cause})" if each.cause else ""
        times = f", {each.count:,} times" if each.count > 1 else ""
        call = each.call.rpartition("/")[2]
        say(f"{clock(each.at)}  {person_words(each.user, each.acted_by)}  {call}  {each.reason}{cause}{times}")
        say(f"  {each.message}")
        if each.trace_id:
            say(f"  trace {each.trace_id}")
    if not found:
        say(why_none)


def _why_no_refusals(name: str, me: api.User) -> str:
    name = name.strip().lower()
    if me.role == api.ROLE_ADMIN:
        return f"No refusals are listed for {name or 'anyone'}."
    if name in ("", me.name):
        return "No refusals are listed for you."
    return f"Only an admin sees another user's refusals, so none are shown for {name}."


@app.command()
def add(
    name: Name,
    admin: Annotated[bool, typer.Option("--admin", help="Give every right.")] = False,
    assign: Assign = None,
    teams: Teams = None,
    lifetime: Lifetime = None,
    as_json: Json = False,
) -> None:
    """Add a user, by default with beds and jobs, and print their token."""
    with connected() as lab:
        added = lab.users.add(
            name, admin=admin, features=_assigned(assign), lifetime=lifetime, teams=_teams(teams) or ()
        )
    _show_token(added, as_json=as_json)


@app.command("list")
def list_users(as_json: Json = False) -> None:
    """List the users."""
    with connected() as lab:
        users = list(lab.users.all())
    if as_json:
        print_json({"users": users})
    else:
        _show_users(users)


@app.command("set")
def set_rights(
    name: Name,
    admin: Annotated[Optional[bool], typer.Option("--admin/--no-admin", help="Give or take every right.")] = None,
    assign: Assign = None,
    priority_ceiling: Annotated[
        Optional[int],
        typer.Option(min=0, max=HIGHEST_PRIORITY, metavar="N", help="The highest queue priority to ask for."),
    ] = None,
    acts_for: Annotated[
        Optional[str], typer.Option(metavar="A,B", help="All the people for whom this user may act; or none.")
    ] = None,
    teams: Teams = None,
    as_json: Json = False,
) -> None:
    """Change a user's rights and teams. Their tokens follow within 10 s."""
    if (admin, assign, priority_ceiling, acts_for) == (None, None, None, None) and not teams:
        raise InvalidArgument(
            "Say what to change: --admin, --no-admin, --assign, --priority-ceiling, --acts-for or --team."
        )
    with connected() as lab:
        user = lab.users.update(
            name,
            admin=admin,
            features=_assigned(assign),
            priority_ceiling=priority_ceiling,
            acts_for=_assigned(acts_for),
            teams=_teams(teams),
        )
        # Without this feature they can no longer release what they hold.
        is_shut_out = user.role != api.ROLE_ADMIN and api.FEATURE_BEDS not in user.features
        holdings = UserHoldings.of(lab, user.name) if is_shut_out and not as_json else None
    if as_json:
        print_json(json_form(user) | {"user": user})
    else:
        _show_users([user])
        if holdings:
            holdings.show(to_admin=True)


@app.command()
def disable(name: Name, reason: Reason = "", as_json: Json = False) -> None:
    """Shut a user out within 10 s, whatever the identity provider says, and list what they still have."""
    with connected() as lab:
        user = lab.users.disable(name, reason=reason)
        holdings = UserHoldings.of(lab, user.name)
    if as_json:
        print_json({"user": user} | holdings.as_json())
    else:
        say(f"{user.name} is disabled, and their tokens are revoked. To undo it: bedkeeper user enable {user.name}")
        holdings.show(to_admin=True)


@app.command()
def enable(name: Name, reason: Reason = "", as_json: Json = False) -> None:
    """Let a disabled user sign in, or be given a token, again."""
    with connected() as lab:
        user = lab.users.enable(name, reason=reason)
    if as_json:
        print_json({"user": user})
    else:
        say(f"{user.name} is enabled. They can sign in, or have a token from: bedkeeper user token {user.name}")


@app.command()
def link(
    name: Name,
    subject: Annotated[str, typer.Argument(metavar="SUBJECT", help='The account\'s "sub" claim.')],
    as_json: Json = False,
) -> None:
    """Let an account of the lab's identity provider sign in as an existing user."""
    with connected() as lab:
        user = lab.users.link(name, subject)
    if as_json:
        print_json({"user": user})
    else:
        say(f"That account now signs in as {user.name}. Its groups will set their role, features and teams.")


@app.command()
def history(
    name: Annotated[str, typer.Argument(metavar="NAME", show_default=False)] = "",
    limit: Limit = 50,
    as_json: Json = False,
) -> None:
    """Show who changed which user or token, newest first: your own changes, or for an admin anyone's."""
    with connected() as lab:
        changes = list(islice(lab.users.history(name), limit))
    if as_json:
        print_json({"changes": changes})
    else:
        rows = [(clock(each.at), each.by, each.user, change_words(each), each.detail) for each in changes]
        table(("when", "by", "user", "change", "note"), rows, if_empty="No changes are listed for you.")


@app.command()
def token(name: Name, lifetime: Lifetime = None, as_json: Json = False) -> None:
    """Issue one more token."""
    with connected() as lab:
        _show_token(lab.users.issue_token(name, lifetime=lifetime), as_json=as_json)


@app.command()
def tokens(
    name: Annotated[str, typer.Argument(metavar="NAME", show_default=False)] = "", as_json: Json = False
) -> None:
    """List a user's tokens, or your own, without their secrets."""
    with connected() as lab:
        _show_tokens(list(lab.users.tokens(name)), as_json=as_json)


@app.command()
def revoke(
    target: Annotated[str, typer.Argument(metavar="TOKEN_ID|NAME", help="One token, or all of a user's.")],
    as_json: Json = False,
) -> None:
    """Revoke tokens, and list the leases, waits and jobs that their user still has. They stop working within 10 s."""
    with connected() as lab:
        me, token_id = lab.users.me(), as_id(target)
        # Afterwards, whoever revokes the token that they are using could ask nothing.
        is_own = token_id == me.token_info.token_id or target.strip().lower() == me.user.name
        before = UserHoldings.of(lab, me.user.name) if is_own else None
        revoked = lab.users.revoke_token(token_id) if token_id else lab.users.revoke_all_tokens(target)
        holdings = before or UserHoldings.of(lab, revoked[0].user)
    if as_json:
        print_json({"tokens": revoked} | holdings.as_json())
    else:
        _show_tokens(revoked, as_json=False)
        holdings.show(to_admin=me.user.role == api.ROLE_ADMIN)


def _assigned(typed: Optional[str]) -> Optional[list[str]]:
    return None if typed is None else [word for word in typed.replace(",", " ").split() if word.lower() != "none"]


def _teams(typed: Optional[list[str]]) -> Optional[list[str]]:
    return _assigned(",".join(typed)) if typed else None


def _features(user: api.User) -> str:
    named = ", ".join(word_for(api.Feature, feature) for feature in user.features)
    return "all" if user.role == api.ROLE_ADMIN else named or "none"


def _show_users(users: Sequence[api.User]) -> None:
    rows = [
        (
            u.name,
            word_for(api.Role, u.role),
            _features(u),
            str(u.priority_ceiling or ""),
            ", ".join(u.acts_for),
            ", ".join(u.teams),
            "disabled" if u.disabled else "",
        )
        for u in users
    ]
    table(
        ("user", "role", "features", "priority ceiling", "acts for", "teams", "state"),
        rows,
        if_empty="No users are listed for you.",
    )


def _show_token(issued: Union[api.CreateUserResponse, api.IssueTokenResponse], *, as_json: bool) -> None:
    info = issued.token_info
    if as_json:
        print_json({"name": info.user, "token_id": info.token_id, "expires_at": info.expires_at} | json_form(issued))
        return
    # Standard output is the token alone, for BEDKEEPER_TOKEN=$(bedkeeper user add NAME).
    warn(f"This is {info.user}'s BEDKEEPER_TOKEN until {when(info.expires_at)}. It is not shown again.")
    say(issued.token)


def _show_tokens(listed: Sequence[api.TokenInfo], *, as_json: bool) -> None:
    if as_json:
        print_json({"tokens": listed})
        return
    rows = [
        (each.token_id, each.user, when(each.expires_at), when(each.revoked_at) if each.HasField("revoked_at") else "")
        for each in listed
    ]
    table(("id", "user", "expires", "revoked"), rows, if_empty="No tokens are listed for you.")
