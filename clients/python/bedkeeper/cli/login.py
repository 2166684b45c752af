"""`login`, `logout` and `token`."""

import getpass
import os
import sys
import time
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Optional

import typer

from bedkeeper.api.identity.v1 import sign_in_service_pb2 as api
from bedkeeper.cli.options import Json, connected, group
from bedkeeper.cli.output import print_json, say, warn
from bedkeeper.errors import BedkeeperError, InvalidArgument, NotFound, OutcomeUnknown, Unauthenticated, Unavailable
from bedkeeper.transport import remembered_labs
from bedkeeper.transport.remembered_labs import RememberedLab

if TYPE_CHECKING:
    from bedkeeper.transport.channels import Transport

top = group()

Address = Annotated[
    Optional[str], typer.Argument(metavar="[ADDRESS]", help="HOST:PORT. [default: the lab in use]", show_default=False)
]
_LONGEST_TOKEN = 16 * 1024
# As RFC 8628 has it.
_SLOWING_DOWN = timedelta(seconds=5)


@top.command()
def login(
    address: Address = None,
    with_token: Annotated[bool, typer.Option("--with-token", help="Read a token from standard input.")] = False,
    with_id_token: Annotated[
        bool, typer.Option("--with-id-token", help="Read a CI job's ID token from standard input.")
    ] = False,
    ca: Annotated[Optional[Path], typer.Option(metavar="FILE", help="A PEM file to trust for this lab.")] = None,
    no_browser: Annotated[bool, typer.Option("--no-browser", help="Only print the page's address.")] = False,
    as_json: Json = False,
) -> None:
    """Sign in through the lab's identity provider, or with a token, and remember the lab."""
    from bedkeeper.client import Client
    from bedkeeper.transport.bearers import call_sign_in, short_token
    from bedkeeper.transport.target import find_address, find_transport

    if with_token and with_id_token:
        raise InvalidArgument("Give --with-token or --with-id-token, and not both.")
    address = find_address(address)
    transport = find_transport(ca, None, remembered_labs.recall(address))
    # Absolute, for commands that run in other folders.
    place = address, str(transport.ca.absolute()) if transport.ca else "", transport.insecure
    if with_token:
        token = _read_secret("token")
        with Client(address, token, ca=transport.ca or "", insecure=transport.insecure) as client:
            info = client.users.me().token_info
        remembered_labs.remember(lab := RememberedLab(*place, info.user, info.token_id, token=token))
    else:
        if with_id_token:
            exchange = api.ExchangeIdTokenRequest(id_token=_read_secret("ID token"))
            sign_in = call_sign_in(transport, address, exchange).sign_in
        else:
            sign_in = _sign_in_with_device_flow(transport, address, may_open_browser=not no_browser)
        lab = RememberedLab(*place, sign_in.user.name, sign_in.token_info.token_id, secret=sign_in.secret)
        remembered_labs.remember(lab)
        remembered_labs.save_token(lab, short_token(sign_in))
    if as_json:
        print_json({"address": address, "name": lab.user, "token_id": lab.token_id})
    else:
        say(f"You are signed in to {address} as {lab.user}.")
    if os.getenv("BEDKEEPER_ADDRESS", "").strip().lower() not in ("", address.lower()):
        warn("BEDKEEPER_ADDRESS names another lab, and commands go there until you unset it.")
    _warn_of_token_variable()


@top.command()
def logout(address: Address = None) -> None:
    """End your sign-in, and forget the lab. Whatever runs under that sign-in loses its bed."""
    from bedkeeper.transport.bearers import call_sign_in
    from bedkeeper.transport.target import find_address, find_transport

    lab = remembered_labs.recall(address := find_address(address))
    if lab is None:
        say(f"You are not signed in to {address}.")
    elif lab.secret:
        # First, since whoever logs out may be leaving a machine that others use.
        remembered_labs.forget(address)
        try:
            call_sign_in(find_transport(None, None, lab), address, api.EndSignInRequest(secret=lab.secret))
        except BedkeeperError as error:
            raise OutcomeUnknown(
                f"The lab is forgotten here, but the sign-in may go on. To end it, run `bedkeeper user revoke "
                f"{lab.token_id}` after your next login. {error.message}"
            ) from error
        say(f"{lab.user} is signed out of {address}.")
    else:
        remembered_labs.forget(address)
        say(f"{lab.user}'s token for {address} is forgotten here. It stays valid: its id is {lab.token_id}.")
    _warn_of_token_variable()


@top.command("token")
def print_token(as_json: Json = False) -> None:
    """Print the token in use, for another program such as grpcurl. A sign-in's is short, so ask before each call."""
    with connected() as lab:
        token = lab.users.current_token()
    if as_json:
        print_json({"token": token})
    else:
        say(token)


def _warn_of_token_variable() -> None:
    if os.getenv("BEDKEEPER_TOKEN"):
        warn("BEDKEEPER_TOKEN is set, and commands use it until you unset it.")


def _read_secret(what: str) -> str:
    if sys.stdin.isatty():
        typed = getpass.getpass(f"Paste the {what}: ")
    else:
        typed = sys.stdin.buffer.read(_LONGEST_TOKEN + 1).decode("utf-8-sig", errors="replace")
    if not typed.strip() or len(typed) > _LONGEST_TOKEN:
        raise InvalidArgument(f"Standard input must hold the {what} alone, of at most {_LONGEST_TOKEN:,} characters.")
    return typed.strip()


def _sign_in_with_device_flow(transport: "Transport", address: str, *, may_open_browser: bool) -> api.SignIn:
    from bedkeeper.transport.bearers import call_sign_in

    try:
        started: api.StartDeviceSignInResponse = call_sign_in(transport, address, api.StartDeviceSignInRequest())
    except NotFound as error:
        raise NotFound(
            "The lab has no identity provider. Ask an admin for a token, "
            f"and run `bedkeeper login {address} --with-token`."
        ) from error
    url = started.complete_url or started.verification_url
    warn(f"Open {url} in any browser. The code is {started.user_code}")
    if may_open_browser:
        _open_browser(url)
    period, give_up_at = started.poll_period.ToTimedelta(), time.monotonic() + started.lifetime.ToSeconds()
    failure: BedkeeperError = Unauthenticated("Nobody approved the code in time. Run `bedkeeper login` again.")
    too_late = failure
    while time.monotonic() < give_up_at:
        time.sleep(period.total_seconds())
        try:
            answer: api.FinishDeviceSignInResponse = call_sign_in(
                transport, address, api.FinishDeviceSignInRequest(attempt=started.attempt)
            )
        except (Unavailable, OutcomeUnknown) as outage:
            failure = outage
            continue
        if answer.HasField("sign_in"):
            return answer.sign_in
        failure, period = too_late, period + _SLOWING_DOWN * answer.slow_down
    raise failure


def _open_browser(url: str) -> None:
    import webbrowser

    # With no display, Python would start a text browser in this terminal.
    has_display = sys.platform in ("darwin", "win32") or os.getenv("DISPLAY") or os.getenv("WAYLAND_DISPLAY")
    is_at_screen = has_display and sys.stderr.isatty() and not os.getenv("SSH_CONNECTION")
    # Any other kind of address could start a program.
    if is_at_screen and url.startswith(("https://", "http://")):
        webbrowser.open(url)
