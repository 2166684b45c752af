"""The changes that the lease service can make.

Each class has a SQL type with the same fields in `functions/_types.sql`, which says what they mean, and a SQL function
named by its `action`. Enum values go by their names in lease.proto.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import ClassVar, dataclass_transform
from uuid import UUID


@dataclass(frozen=True)
class Sender:
    caller: str
    actor: str
    request_id: str | None = None
    digest: str | None = None
    keeps_refusal: bool = False


THE_SERVICE = Sender("service:leases", "service:leases")


@dataclass_transform(frozen_default=True, kw_only_default=True)
class Command:
    action: ClassVar[str]
    # It may take long, and so does not share a commit with others.
    is_slow: ClassVar[bool]

    def __init_subclass__(cls, *, action: str, is_slow: bool = False) -> None:
        cls.action, cls.is_slow = action, is_slow
        dataclass(frozen=True, kw_only=True)(cls)


class Acquire(Command, action="acquire"):
    keys: Sequence[str] | None = None
    list_digest: str | None = None
    list: Mapping[str, object] | None = None
    term: str
    purpose: str
    policy: str
    priority: int = 0
    duration: timedelta | None = None
    process: Mapping[str, object] | None = None
    override_reason: str | None = None
    note: str = ""
    station: str = ""
    run_id: str | None = None
    confirm_within: timedelta | None = None


class Wait(Command, action="wait"):
    request: Acquire
    waiter: str
    replica: UUID
    stream: UUID
    timeout: timedelta
    rejoins: bool = False


class Detach(Command, action="detach"):
    waiter: str
    stream: UUID


class Leave(Command, action="leave"):
    waiter: str
    undo: Sender | None = None


class Confirm(Command, action="confirm"):
    lease_id: UUID


class Abandon(Command, action="abandon"):
    lease_id: UUID


class Heartbeat(Command, action="heartbeat"):
    lease_id: UUID


class Extend(Command, action="extend"):
    lease_id: UUID
    duration: timedelta | None
    may_maintain: bool


class Transfer(Command, action="transfer"):
    lease_id: UUID
    to_user: str
    may_hold: bool
    may_maintain: bool


class Yield(Command, action="yield"):
    lease_id: UUID
    process_may_be_running: bool


class Release(Command, action="release"):
    lease_id: UUID
    process_may_be_running: bool


class ForceRelease(Command, action="force_release"):
    lease_id: UUID
    reason: str


class Reclaim(Command, action="reclaim"):
    lease_id: UUID
    witness: Mapping[str, str]


class Pin(Command, action="pin"):
    lease_id: UUID
    service: str
    pin_id: str
    keys: Sequence[str]
    forbids_preemption: bool


class Unpin(Command, action="unpin"):
    service: str
    pin_id: str


class Freeze(Command, action="freeze"):
    keys: Sequence[str]
    reason: str


class Thaw(Command, action="thaw"):
    keys: Sequence[str]
    reason: str
    freeze_id: str
    any_freeze: bool
    force: bool


@dataclass(frozen=True)
class KeyAddition:
    whole: Sequence[str]
    for_production: Sequence[str]
    for_maintenance: Sequence[str]
    for_freezes: Sequence[str]


@dataclass(frozen=True)
class KeyRenaming:
    old_keys: Sequence[str]
    new_keys: Sequence[str]


class CoverNewKeys(Command, action="cover_new_keys", is_slow=True):
    additions: Sequence[KeyAddition]
    renamings: Sequence[KeyRenaming]
    most_keys: int
    dry_run: bool


class Close(Command, action="close"):
    reason: str


class Reopen(Command, action="reopen"):
    keys: Sequence[str]
    reason: str


class Configure(Command, action="configure"):
    # Rows of leases.terms.
    terms: Sequence[Mapping[str, object]]
    is_synchronous: bool


class Audit(Command, action="audit", is_slow=True):
    rebuild: bool


class Prune(Command, action="prune", is_slow=True):
    older_than: timedelta


class ForgetLists(Command, action="forget_lists", is_slow=True):
    pass
