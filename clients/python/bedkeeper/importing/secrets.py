"""Tells where a file may hold a password."""

import re

_WORDS = (
    r"pass(?:w|ph|code)|secret|credential|creds|token|communit|kennwort|contrase|mot.de.passe|wachtwoord|senha"
    r"|has[lł]o|пароль|密码|密碼|口令|パスワード|비밀번호|(?:api|ssh|private|access|licen[cs]e).?key"
)
_SHORT_WORDS = r"pass|pwd?|pswd?|p.w|psk|pin|keys?|enable|auth|login|logon|tacacs|snmp|mdp"
_SECRET_NAME = re.compile(rf"{_WORDS}|(?<![a-z])(?:{_SHORT_WORDS})(?![a-z])|(?:pwd?|(?<!by)pass)$", re.IGNORECASE)
_FREE_TEXT_NAME = re.compile(r"comment|(?<![a-z])notes?(?![a-z])|descr|remark|context|bemerkung|备注", re.IGNORECASE)
_SECRET_TEXT = re.compile(
    rf"(?:{_WORDS})\w{{0,9}}\W+\w|\b(?:pass|pwd?|psk|pin|key|login)\b(?: *[:=]| +\S)"
    # In a URL or beside a user, on a command line, and as a key.
    r"|:[^\s:]{1,200}@|://\S{0,200}[@?]|\b(?:admin|administrator|root|cisco|user|ubuntu|pi) ?[/:] ?\S|\s-[pP] ?\S"
    r"|PRIVATE KEY|%ENC\{",
    re.IGNORECASE,
)
_BETWEEN_WORDS = re.compile(r"[\s,;:=/()'\"]+")


def names_a_secret(name: str) -> bool:
    """For a column or a key."""
    return bool(_SECRET_NAME.search(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)) or _SECRET_NAME.search(name))


def names_free_text(name: str) -> bool:
    return bool(_FREE_TEXT_NAME.search(name))


def looks_secret(text: str) -> bool:
    return bool(_SECRET_TEXT.search(text))


class Secrets:
    """The values that the files themselves call passwords, to find them again in other places."""

    def __init__(self) -> None:
        self._known: set[str] = set()

    def add(self, secret: str) -> None:
        # A dash or "no" in such a column says that there is none.
        if len(secret) > 3 and secret.lower() not in ("none", "true", "false"):
            self._known.add(secret)

    def may_be_in(self, text: str) -> bool:
        if self._known and not self._known.isdisjoint([text, *text.split(), *_BETWEEN_WORDS.split(text.rstrip("."))]):
            return True
        return looks_secret(text)
