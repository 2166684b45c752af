"""Resolves ${secret:NAME}, from a folder of files or from the environment."""

import json
import os
import re
from pathlib import Path

_REFERENCE = re.compile(r"\$\{secret:([A-Za-z0-9][\w.-]*)\}")


class NotSent(Exception):
    """The tool call has certainly not left this process."""


class Secrets:
    """For one call. It remembers what it has given out, so that it can be kept out of the answer."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._resolved: set[str] = set()

    def resolve(self, text: str) -> str:
        return _REFERENCE.sub(lambda found: self._read(found[1]), text)

    def masked(self, content: bytes) -> bytes:
        for secret in sorted(self._resolved, key=len, reverse=True):
            quoted = json.dumps(secret)[1:-1]
            for spelling in (quoted.replace("/", "\\/"), quoted, secret):
                content = content.replace(spelling.encode(), b"***")
        return content

    def _read(self, name: str) -> str:
        variable = "BEDKEEPER_SECRET_" + re.sub(r"\W", "_", name).upper()
        path = self._folder and self._folder / name
        try:
            secret = (
                path.read_text(encoding="utf-8-sig") if path and path.exists() else os.getenv(variable, "")
            ).strip()
        except (OSError, ValueError) as error:
            raise NotSent(f"The gateway adapter cannot read {path} as UTF-8 text.") from error
        if not secret:
            sources = " or ".join(filter(None, [f"the file {path}" if path else "", f"its variable {variable}"]))
            raise NotSent(f"The gateway adapter has no secret {name}. An admin puts it in {sources}.")
        if not re.fullmatch("[!-~]+", secret):
            raise NotSent(f"The secret {name} holds a space or a character that no key has. Copy it again, alone.")
        self._resolved.add(secret)
        return secret
