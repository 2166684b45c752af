"""Tasks that sign in with the real command, hold a bed until a token has been refreshed, and sign out."""

import json
import re
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import httpx2

from bedkeeper.api.identity.v1.sign_in_service_pb2 import RefreshSignInRequest
from bedkeeper.errors import BedkeeperError, Internal, OutcomeUnknown
from bedkeeper.transport.bearers import call_sign_in
from bedkeeper.transport.channels import Transport
from tests.chaos.stack import KIOSKS, TOKEN_LIFETIME_S
from tests.support.lab import Shell
from tests.support.provider import Provider


def as_person(user):
    def sign_in(shell, address):
        with shell.running("login", address, "--no-browser") as login:
            told = login.stdout.readline()
            if url := re.search(r"Open (\S+) in any browser", told):
                approve(user, url[1])
            with suppress(subprocess.TimeoutExpired):
                told += login.communicate(timeout=30)[0]
            _require_success(login.returncode, told)

    _work(user, "terminal", sign_in)


def as_ci_job(user):
    def sign_in(shell, address):
        _run(shell, "login", address, "--with-id-token", input=user.stack.provider.job_token())

    _work(user, "ci", sign_in)


def approve(user, url):
    """In a browser of the user's own. Gives the query that the provider sends it back with."""
    try:
        with httpx2.Client(trust_env=False) as http:
            return Provider(user.stack.provider.issuer, http).approve(url, user.name)
    except httpx2.TransportError as error:
        raise OutcomeUnknown(f"The provider did not answer: {error!r}") from error


def refresh(user, sign_in, secret):
    with suppress(BedkeeperError), user.call("refresh", tag=sign_in.tag) as call:
        answer = call_sign_in(Transport(), user.stack.address("orchestrator"), RefreshSignInRequest(secret=secret))
        call.result = answer.sign_in.user.name


def _work(user, where, sign_in_with):
    with tempfile.TemporaryDirectory() as folder:
        shell = Shell({"BEDKEEPER_CONFIG_DIR": folder})
        with user.call("sign_in") as sign_in:
            sign_in.keys = [where]
            sign_in_with(shell, user.stack.address("orchestrator"))
            remembered = json.loads(next(Path(folder).glob("lab-*")).read_text())
            sign_in.result = remembered["user"]
        with suppress(BedkeeperError), user.call("exec"):
            _run(shell, "exec", user.chance.choice(KIOSKS), "--wait", "15s", "--", "sleep", TOKEN_LIFETIME_S / 2)
        refresh(user, sign_in, remembered["secret"])
        with user.call("sign_out", tag=sign_in.tag):
            _run(shell, "logout")
        refresh(user, sign_in, remembered["secret"])
    user.stack.is_over.wait(user.chance.uniform(5, 20))


def _run(shell, *arguments, **options):
    done = shell(*arguments, **options)
    _require_success(done.returncode, done.stdout + done.stderr)


def _require_success(code, output):
    if code != 0:
        raise (Internal if "Traceback" in output else OutcomeUnknown)(output)
