"""How a tool refuses a call, and at which stage."""

from enum import StrEnum, auto
from typing import Any, TypeAlias

Answer: TypeAlias = dict[str, Any]


class Stage(StrEnum):
    """In the order in which a submit passes them."""

    ADMISSION = auto()
    LEASE = auto()
    PRECHECK = auto()
    BED_BUSY = auto()
    STAGING = auto()
    LAUNCH = auto()
    # Not for submits, which have states once the runner has started.
    DEVICE = auto()


class Refusal(Exception):
    def __init__(self, stage: Stage, error: str, *, reached_device: bool = False) -> None:
        super().__init__(error)
        self.stage = stage
        self.reached_device = reached_device

    @property
    def answer(self) -> Answer:
        return {"ok": False, "error": str(self), "stage": self.stage, "reached_device": self.reached_device}
