"""Keeps device passwords and keys out of answers."""

import json
import re
from collections.abc import Iterable
from typing import Any

MASK = "***"
# The gateway's own words and ids, and the caller's. A password such as "admin" or "1" must not garble them.
_VERBATIM = {
    *("stage", "state", "channel", "result", "summary", "ownership", "request_record", "subject", "holder"),
    *("request_id", "task_id", "journal_id", "lease_id", "token", "confirmation", "bed"),
    *("sha256", "xlsx_sha256", "bundle_sha256", "management_address"),
}


class Mask:
    def __init__(self, passwords: Iterable[str]) -> None:
        # Also as a program prints one inside JSON or a Python literal.
        spellings = {form for each in passwords for form in (each, json.dumps(each)[1:-1], repr(each)[1:-1])}
        longest_first = sorted(spellings, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def apply(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._pattern.sub(MASK, value)
        if isinstance(value, list):
            return [self.apply(item) for item in value]
        if isinstance(value, dict):
            return {name: self._field(name, item) for name, item in value.items()}
        return value

    def _field(self, name: str, value: Any) -> Any:
        if name == "sessions":  # Its keys are file names, which a bundle chooses.
            return {self.apply(file): self.apply(text) for file, text in value.items()}
        return value if name in _VERBATIM else self.apply(value)
