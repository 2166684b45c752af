"""What the gateway tells a runner, and what the runner leaves behind."""

import json
from dataclasses import asdict, dataclass
from enum import StrEnum, auto
from typing import Self, TypedDict

from bedkeeper_common.durable_files import is_locked, write_durably
from bedkeeper_gateway.state_directory import TaskFiles
from bedkeeper_gateway.tasks.isolation import IsolationRules


class RunState(StrEnum):
    RUNNING = auto()
    DONE = auto()
    LOST = auto()
    CANCELLED = auto()
    TIMED_OUT = auto()


class PackagesSpec(TypedDict):
    cache: str
    # Whose environments it may use. Empty if that is not known, and then it shares none.
    user: str
    # The variables that the configuration gives to every job, and so to every build.
    env: dict[str, str]


@dataclass(frozen=True)
class TaskSpec:
    command: list[str]
    env: dict[str, str]
    time_limit_s: float
    time_to_stop_s: float
    user: str = ""
    is_change: bool = False
    # None for a change, whose command is the gateway's own.
    isolation: IsolationRules | None = None
    # None if there is nothing to install.
    packages: PackagesSpec | None = None

    def save(self, files: TaskFiles) -> None:
        write_durably(files.spec, json.dumps(asdict(self)).encode())

    @classmethod
    def of(cls, files: TaskFiles) -> Self:
        return cls(**json.loads(files.spec.read_bytes()))


@dataclass(frozen=True)
class ChangePlan:
    commands: list[str]
    # 0 if it reboots nothing.
    reboot_wait_s: float
    # Empty if it has no image.
    image_digest: str
    image_path: str
    is_image_temporary: bool


@dataclass(frozen=True)
class Status:
    state: str
    rc: int | None = None

    def save(self, files: TaskFiles) -> None:
        write_durably(files.ending, json.dumps(asdict(self)).encode())

    @classmethod
    def of(cls, files: TaskFiles) -> Self:
        # The lock first: once it is free, nothing more will be written.
        is_alive = is_running(files)
        if files.ending.exists():
            return cls(**json.loads(files.ending.read_bytes()))
        return cls(RunState.RUNNING if is_alive else RunState.LOST)


def is_running(files: TaskFiles) -> bool:
    return files.liveness_lock.exists() and is_locked(files.liveness_lock)
