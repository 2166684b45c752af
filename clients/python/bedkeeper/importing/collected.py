"""What the readers have found so far: beds, where each part came from, what was left out, and what is wrong."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from bedkeeper.contract.keys import fold
from bedkeeper.contract.limits import MAX_BEDS
from bedkeeper.errors import InvalidDocument, LimitExceeded, Violation
from bedkeeper.importing.secrets import Secrets

_MAX_PROBLEMS = 1000
_POINTER = re.compile(r"/(?:beds/(\d+)(?:/devices/(\d+))?|shared/(\d+))((?:/[^\s,]*[^\s,.])?)")


@dataclass
class Device:
    # Such as "lab.csv, row 7".
    origin: str
    # The manifest's keys.
    fields: dict[str, Any]


@dataclass
class Bed:
    origin: str
    fields: dict[str, Any]
    # By folded name.
    devices: dict[str, Device] = field(default_factory=dict)


class Collected:
    def __init__(self) -> None:
        self.beds: dict[str, Bed] = {}
        self.shared: list[Device] = []
        self.secrets = Secrets()
        # The format of each file or sheet.
        self.formats: dict[str, str] = {}
        # Each is the places to which a sentence applies, by that sentence.
        self.left_out: dict[str, list[str]] = {}
        self.warnings: dict[str, list[str]] = {}
        self._problems: list[Violation] = []

    def bed(self, name: str, origin: str) -> Bed:
        if (bed := self.beds.get(fold(name))) is None:
            if len(self.beds) == MAX_BEDS:
                raise LimitExceeded(f"The files have more than {MAX_BEDS:,} beds, which is the limit. Split the lab.")
            bed = self.beds[fold(name)] = Bed(origin, {"name": name})
        return bed

    def add_device(self, bed: Bed, device: Device) -> None:
        device.fields = {key: value for key, value in device.fields.items() if value}
        if (first := bed.devices.setdefault(fold(device.fields["name"]), device)) is not device:
            self.error(device.origin, f"Its bed has a device of this name already, at {first.origin}. Keep one.")

    def leave_out(self, origin: str, what: str) -> None:
        self.left_out.setdefault(what, []).append(origin)

    def warn(self, origin: str, sentence: str) -> None:
        self.warnings.setdefault(sentence, []).append(origin)

    def error(self, origin: str, description: str) -> None:
        """The description never repeats a value, which could be a password in the wrong place."""
        self._problems.append(Violation(origin, description))
        if len(self._problems) == _MAX_PROBLEMS:
            self.require_no_problem()

    def require_no_problem(self) -> None:
        if self._problems:
            raise refusal(self._problems)

    def content(self) -> bytes:
        """What the hub is sent. Only now are the passwords of every file known."""
        beds = []
        for bed in self.beds.values():
            devices = [self._without_secrets(each) for each in bed.devices.values()]
            beds.append(self._without_secrets(bed) | {"devices": devices})
        tree = {"beds": beds, "shared": [self._without_secrets(each) for each in self.shared]}
        return json.dumps(tree, separators=(",", ":"), ensure_ascii=False).encode(errors="backslashreplace")

    def _without_secrets(self, owner: Bed | Device) -> dict[str, Any]:
        labels = owner.fields.get("labels", {})
        for name, value in list(labels.items()):
            if value and any(map(self.secrets.may_be_in, [value] if isinstance(value, str) else value)):
                del labels[name]
                self.leave_out(owner.origin, f"the label {name}, which may hold a password")
        if self.secrets.may_be_in(owner.fields.get("product", "")):
            del owner.fields["product"]
            self.leave_out(owner.origin, "a product that may hold a password")
        return {key: value for key, value in owner.fields.items() if value}

    def locate(self, found: Sequence[Violation]) -> list[Violation]:
        """The hub's problems, with files and rows in place of its pointers into `content`."""
        beds = [(bed, list(bed.devices.values())) for bed in self.beds.values()]

        def origin(pointer: re.Match[str]) -> str:
            if pointer[3]:
                owner: Bed | Device = self.shared[int(pointer[3])]
            else:
                bed, devices = beds[int(pointer[1])]
                owner = devices[int(pointer[2])] if pointer[2] else bed
            return owner.origin

        def in_text(text: str) -> str:
            return re.sub(f"the import's {_POINTER.pattern}", origin, text)

        return [Violation(_POINTER.sub(origin, each.pointer, 1), in_text(each.description)) for each in found]


def refusal(problems: Sequence[Violation]) -> InvalidDocument:
    first = problems[0]
    message = f"Nothing was imported. {first.pointer or 'The files'}: {first.description}"
    return InvalidDocument(message, problems, problem_count=str(len(problems)))


def unreadable(origin: str, description: str) -> InvalidDocument:
    return refusal([Violation(origin, description)])
