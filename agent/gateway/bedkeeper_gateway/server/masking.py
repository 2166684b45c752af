"""Keeps device passwords and keys out of answers."""

import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from bedkeeper_gateway.tasks.case_files import end_marker

MASK = "***"
# The gateway's own words and ids, and the caller's. A password such as "admin" or "1" must not garble them.
_VERBATIM = {
    *("stage", "state", "channel", "result", "summary", "ownership", "request_record", "subject", "holder"),
    *("request_id", "task_id", "journal_id", "lease_id", "token", "confirmation", "bed"),
    *("sha256", "xlsx_sha256", "bundle_sha256", "management_address"),
    # Names, by which a case is followed from run to run, and a device is found in the manifest.
    *("case_id", "classname", "name", "file", "line", "kind", "type", "device", "check"),
}


class Mask:
    def __init__(self, passwords: Iterable[str]) -> None:
        # Also as a program prints one inside JSON or a Python literal.
        spellings = {form for each in passwords for form in (each, json.dumps(each)[1:-1], repr(each)[1:-1])}
        longest_first = sorted(spellings, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._encoded = {each.encode(errors="replace") for each in spellings if each}

    def read(self, path: Path, offset: int, most: int, *, may_grow: bool) -> bytes:
        """A range of a file, with an asterisk for each byte of a secret, so that an offset means the same in both.

        However a reader cuts its ranges, no part of a secret escapes. An end that may grow into one is held back.
        """
        margin = max(map(len, self._encoded), default=0)
        start = max(offset - margin, 0)
        with path.open("rb") as file:
            text = os.pread(file.fileno(), offset - start + most + margin, start)
        masked, end = bytearray(text), len(text)
        for secret in self._encoded:
            position = -1
            while (position := text.find(secret, position + 1)) >= 0:
                masked[position : position + len(secret)] = b"*" * len(secret)
            if may_grow:
                begun = (length for length in range(len(secret) - 1, 0, -1) if text.endswith(secret[:length]))
                end = min(end, len(text) - next(begun, 0))
        return bytes(masked[offset - start : end][:most])

    def apply(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._pattern.sub(MASK, value)
        if isinstance(value, list):
            return [self.apply(item) for item in value]
        if isinstance(value, dict):
            return {name: self._field(name, item, value) for name, item in value.items()}
        return value

    def _field(self, name: str, value: Any, owner: dict[str, Any]) -> Any:
        if name == "sessions":  # Its keys are file names, and not fields.
            return {file: self.apply(text) for file, text in value.items()}
        if name == "log" and "case_id" in owner:  # Its verdict needs the marker as it was written.
            marker = end_marker(owner["case_id"])
            before, found, after = value.rpartition(marker)
            return self.apply(value) if after.strip() else self.apply(before) + found + after
        if name == "value" and owner.get("name") == "case_id":
            return value
        return value if name in _VERBATIM else self.apply(value)
