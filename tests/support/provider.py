"""A real OpenID Connect provider on loopback, and a person who answers it."""

import re
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import httpx2
import jwt
import yaml

from bedkeeper_common.ports import Ports
from tests.support.tools import ROOT, lacking, tool

GROUPS = {
    "lab-admins": {"role": "admin"},
    "firmware": {"teams": ["firmware"]},
    "rf": {"features": ["instruments"], "teams": ["rf"]},
}
# As GitHub Actions has them.
JOB_CLAIMS = {
    "sub": "repo:acme/firmware:ref:refs/heads/main",
    "repository": "acme/firmware",
    "repository_owner_id": "4711",
    "ref": "refs/heads/main",
}


class Provider:
    def __init__(self, issuer, http):
        self.issuer, self._http, self._accounts = issuer, http, {}

    def control(self, **changes):
        """See `state` in provider.mjs. `rotate=True` replaces the key. Gives the number of requests that hang."""
        answer = self._http.post(f"{self.issuer}/control", json=changes).json()
        self.key = answer["key"]
        return answer["held"]

    def set_account(self, subject, name, *groups):
        self._accounts[subject] = {"preferred_username": name, "groups": groups}
        self.control(accounts=self._accounts)

    def delete_account(self, subject):
        del self._accounts[subject]
        self.control(accounts=self._accounts)

    def sign_in_file(self, folder, **provider):
        """For BEDKEEPER_SIGN_IN_FILE. Its CI rule gives the user `ci`."""
        client = {"client_id": "lab", "client_secret": "the-client-secret", "board_url": "http://127.0.0.1"}
        claims = {"repository_owner_id": 4711, "ref": "refs/heads/*"}
        settings = {
            "provider": {"issuer": self.issuer, "groups": GROUPS, **client, **provider},
            "ci": {"firmware": {"issuer": self.issuer, "audience": "the-lab", "claims": claims, "user": "ci"}},
        }
        (file := folder / "sign-in.yaml").write_text(yaml.safe_dump(settings))
        return file

    def job_token(self, key=None, algorithm="RS256", **changes):
        """What a CI system with this provider's address and key would give a job. None leaves a claim out."""
        now = int(time.time())
        claims = {"iss": self.issuer, "aud": "the-lab", "iat": now, "exp": now + 300, **JOB_CLAIMS, **changes}
        key = None if algorithm == "none" else key or jwt.PyJWK(self.key).key
        present = {name: value for name, value in claims.items() if value is not None}
        return jwt.encode(present, key, algorithm, headers={"kid": self.key["kid"]})

    def approve(self, url, subject):
        """Follow a sign-in's address as a new browser would. Gives the query that the provider sends it back with."""
        self._http.cookies = {"person": subject} if subject else {}
        page = self._http.get(url)
        while True:
            if page.next_request and not str(page.next_request.url).startswith(f"{self.issuer}/"):
                return page.next_request.url.query.decode()
            if page.next_request:
                page = self._http.get(page.next_request.url)
            elif fields := dict(re.findall(r'type="hidden" name="(\w+)" value="([^"]*)"', page.text)):
                if "user_code" not in fields:
                    return ""
                page = self._http.post(f"{self.issuer}/device", data=fields)
            else:
                assert "Done" in page.text, page.text
                return ""


@contextmanager
def running_provider():
    if not (folder := ROOT / ".tools/oidc-provider").is_dir():
        lacking("oidc-provider")
    with Ports() as ports, httpx2.Client(trust_env=False) as http:
        port = ports.any()
        command = [tool("node"), Path(__file__).with_suffix(".mjs"), folder, str(port)]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as node:
            try:
                assert "listening\n" in node.stdout
                provider = Provider(f"http://127.0.0.1:{port}", http)
                provider.control()
                yield provider
            finally:
                node.kill()
