"""Tasks that use the board, with the requests that a browser would send."""

import html
import re
import time
from contextlib import contextmanager, suppress

import httpx2

from bedkeeper.errors import BedkeeperError, Internal, OutcomeUnknown, Unauthenticated, Unavailable, error_for
from tests.chaos.stack import KIOSKS
from tests.chaos.work.signing_in import approve, refresh

_TRIES = 4
_ID = r"([0-9a-f-]{36})"
# How Mine, a bed's page and the list of beds each say that a lease is the user's.
_YOURS = (
    rf'<article class="card booking" data-key="{_ID}"',
    rf'data-key="{_ID}">\s*<h2>Your lease',
    rf'<div data-key="{_ID}">USER <span',
)
_NOTHING_IS_YOURS = ("You hold no bed.", "You have no bookings")


class _Browser:
    def __init__(self, user, http):
        self.user, self.http = user, http

    def request(self, path, fields=None):
        """A page that reports a failure raises it."""
        try:
            page = self.http.post(path, data=fields) if fields else self.http.get(path)
        except httpx2.RequestError as error:
            raise OutcomeUnknown(f"The board did not answer: {error!r}") from error
        if page.status_code < 400:
            return page
        message = html.unescape(" ".join(re.findall(r'role="alert">(.*?)</p>', page.text, re.DOTALL)))
        if page.status_code == 401:
            raise Unauthenticated(message)
        if page.status_code == 500 or not (reason := re.search(r'<p class="quiet id">(\w+)', page.text)):
            raise Internal(f"The board answered {path} with {page.status_code}: {page.text[:200]}")
        raise error_for(reason[1], message)

    def view(self, path):
        with self.user.call("view") as call:
            call.keys, page = [path.partition("?")[0]], self.request(path).text
            patterns = (each.replace("USER", self.user.name) for each in _YOURS)
            call.leases_shown = [lease_id for each in patterns for lease_id in re.findall(each, page)]
            call.result = "nothing" * any(words in page for words in _NOTHING_IS_YOURS)
        return page

    def send(self, action, fields):
        """It sends the same form again after a failure, as "Try again" would, and agrees to what it is asked."""
        unknown = None
        for tries_left in reversed(range(_TRIES)):
            try:
                target = self.request(f"/{action}", fields).headers["location"]
                if not target.startswith(f"/{action}?"):
                    return
                fields = form_in(self.request(target).text, action)
            except BedkeeperError as error:
                unknown = error if isinstance(error, OutcomeUnknown) else unknown
                if isinstance(error, Internal):
                    raise
                if not (tries_left and isinstance(error, OutcomeUnknown | Unavailable)):
                    raise unknown or error from None
                time.sleep(1)
        raise unknown or Unavailable("The question kept changing.")


def form_in(page, action):
    """The hidden fields of the page's first form for the action. Empty if it offers none."""
    form = re.search(rf'<form method="post" action="/{action}".*?</form>', page, re.DOTALL)
    fields = re.findall(r'<input type="hidden" name="(\w+)" value="([^"]*)"', form[0] if form else "")
    return {name: html.unescape(value) for name, value in fields}


def browse(user):
    with _browsing(user) as browser:
        with user.call("paste_token"):
            browser.request("/sign-in", {"token": user.lab.users.current_token()})
        for _ in range(3):
            _use_a_bed(browser)


def browse_signed_in(user):
    """Through the provider. The board refreshes its token meanwhile."""
    with _browsing(user) as browser:
        with user.call("sign_in") as sign_in:
            sign_in.keys = ["board"]
            query = approve(user, browser.request("/start-sign-in").headers["location"])
            browser.request(f"/signed-in?{query}")
            page = browser.request("/").text
            sign_in.result = re.search(r"(\S+) <button>Sign out", page)[1]
        secret = browser.http.cookies[f"bedkeeper-{browser.http.base_url.port}-sign-in"].partition(":")[2]
        for _ in range(2):
            _use_a_bed(browser)
        refresh(user, sign_in, secret)
        with user.call("sign_out", tag=sign_in.tag):
            browser.request("/sign-out", form_in(page, "sign-out"))
        refresh(user, sign_in, secret)


@contextmanager
def _browsing(user):
    board = user.stack.board
    with httpx2.Client(base_url=board, headers={"Origin": board}, trust_env=False, timeout=90) as http:
        yield _Browser(user, http)


def _use_a_bed(browser):
    """Its bookings are short, so they also end while a page is drawn, and none is left behind."""
    user = browser.user
    if user.stack.is_over.wait(user.chance.uniform(1, 4)):
        return
    bed = user.chance.choice((*KIOSKS, user.chance.choice(user.stack.benches)))
    pages = ["/", f"/bed?name={bed}", "/beds"]
    with suppress(BedkeeperError):
        if not (form := form_in(browser.view(pages[1]), "book")):
            return
        with user.call("post_book") as call:
            call.bed_count, call.beds_allowed = 1, [bed.partition("-")[0]]
            form |= {"duration": user.chance.choice(("2s", "8s", "8s")), "note": call.tag}
            browser.send("book", form)
        if user.happens(0.3):  # A second click.
            with suppress(BedkeeperError), user.call("post_again"):
                browser.send("book", form)
        action = user.chance.choice(("release", "release", "transfer"))
        if form := form_in(browser.view(pages[1] if action == "transfer" else user.chance.choice(pages[:2])), action):
            time.sleep(user.chance.uniform(0, 2))
            with suppress(BedkeeperError), user.call(f"post_{action}") as call:
                call.lease_id = form["lease"]
                browser.send(action, form | ({"to": "heir"} if action == "transfer" else {}))
        browser.view(user.chance.choice(pages))
