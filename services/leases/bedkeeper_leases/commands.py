"""The changes that the lease service can make.

Each class has a SQL type with the same fields in `functions/_types.sql`, which says what they mean, and a SQL function
named by its `action`. Enum values go by their names in lease.proto.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import ClassVar, dataclass_transform
from uuid import UUID


@dataclass(frozen=True)
class Sender:
    caller: str
    actor: str
    request_id: str | None = None
    digest: str | None = None
    keeps_refusal: bool = False
    acted_by: str | None = None


THE_SERVICE = Sender("service:leases", "service:leases")


@dataclass_transform(frozen_default=True, kw_only_default=True)
class Command:
    action: ClassVar[str]

    def __init_subclass__(cls, *, action: str) -> None:
        cls.action = action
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
    keep_for: timedelta | None = None
    process: Mapping[str, object] | None = None
    override_reason: str | None = None
    note: str = ""
    station: str = ""
    run_id: str | None = None
    confirm_within: timedelta | None = None
    needed_for: timedelta | None = None
    reservation_id: UUID | None = None
    is_check: bool = False
    is_admin: bool = False
    exceed_term_reason: str | None = None


class Wait(Command, action="wait"):
    request: Acquire
    waiter: str
    replica: UUID
    stream: UUID
    timeout: timedelta
    deadline: datetime | None = None
    is_shortlist: bool = False
    is_detached: bool = False


class Reserve(Command, action="reserve"):
    reservation_id: UUID
    version: int | None = None
    request: Acquire
    starts_at: datetime
    start_order: str
    offer: Mapping[str, object] | None = None
    most: int
    horizon: timedelta
    cleanup: timedelta


class ReserveAgain(Reserve, action="reserve_again"):
    pass


class CancelReservation(Command, action="cancel_reservation"):
    reservation_id: UUID
    is_admin: bool


class MarkLate(Command, action="mark_late"):
    reservation_id: UUID
    reason: str
    gives_up_version: int | None = None


class Detach(Command, action="detach"):
    waiter: str
    stream: UUID


class Leave(Command, action="leave"):
    waiter: str
    undo: Sender | None = None
    # The run whose unconfirmed grant is given back.
    run_id: str | None = None


class Confirm(Command, action="confirm"):
    lease_id: UUID


class Abandon(Command, action="abandon"):
    lease_id: UUID


class Extend(Command, action="extend"):
    lease_id: UUID
    duration: timedelta | None
    may_maintain: bool
    is_admin: bool = False
    exceed_term_reason: str | None = None


class Keep(Command, action="keep"):
    lease_id: UUID
    duration: timedelta
    may_maintain: bool
    is_admin: bool = False


class Transfer(Command, action="transfer"):
    lease_id: UUID
    to_user: str
    may_hold: bool
    may_maintain: bool
    is_admin: bool = False


class Share(Command, action="share"):
    lease_id: UUID
    colleague: str
    may_hold: bool
    may_maintain: bool
    is_admin: bool = False


class Unshare(Command, action="unshare"):
    lease_id: UUID
    colleague: str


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
    lab_host: str | None = None
    pin_id: str
    keys: Sequence[str]
    forbids_preemption: bool


class Unpin(Command, action="unpin"):
    service: str
    lab_host: str | None = None
    pin_id: str
    freeze_reason: str | None = None
    keys_if_unknown: Sequence[str] = ()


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


@dataclass(frozen=True)
class RenamedBed:
    old_name: str
    new_name: str
    new_prefix: str


@dataclass(frozen=True)
class AddressMove:
    old_key: str
    new_key: str


class CoverNewKeys(Command, action="cover_new_keys"):
    additions: Sequence[KeyAddition]
    renamings: Sequence[KeyRenaming]
    address_moves: Sequence[AddressMove]
    renamed_beds: Sequence[RenamedBed]
    most_keys: int
    dry_run: bool


@dataclass(frozen=True)
class UnitKey:
    key: str
    unit: str
    lab_host: str | None
    has_reset: bool


class SetUnits(Command, action="set_units"):
    keys: Sequence[UnitKey] = ()
    left_keys: Sequence[str] = ()
    dropped_keys: Sequence[str] = ()
    digest: str | None = None


class Claim(Command, action="claim"):
    lab_host: str
    unit: str
    claim_id: UUID
    duration: timedelta


@dataclass(frozen=True)
class ClaimResult:
    keys: Sequence[str]
    verdict: str
    reason: str | None
    reset_id: str
    reset_outcome: str
    has_read_addresses: bool
    addresses: Sequence[str]


class EndClaim(Command, action="end_claim"):
    lab_host: str
    claim_id: UUID
    results: Sequence[ClaimResult]


class RequestCheck(Command, action="request_check"):
    keys: Sequence[str]
    may_maintain: bool


class Report(Command, action="report"):
    unit: str
    keys: Sequence[str]
    reason: str
    may_maintain: bool


class Close(Command, action="close"):
    reason: str


class Reopen(Command, action="reopen"):
    keys: Sequence[str]
    reason: str


class Configure(Command, action="configure"):
    # Rows of leases.terms.
    terms: Sequence[Mapping[str, object]]
    most_locks: int
    most_waiters: int
    most_lock_history_bytes: int
    is_synchronous: bool


@dataclass(frozen=True)
class KeyRule:
    pool: str
    prefixes: Sequence[str]
    teams: Sequence[str]
    longest: timedelta | None


@dataclass(frozen=True)
class Quota:
    is_team: bool
    name: str
    most: int


class SetPolicy(Command, action="set_policy"):
    rules: Sequence[KeyRule]
    quotas: Sequence[Quota]
    digest: str


@dataclass(frozen=True)
class Member:
    member: str
    team: str


class SetMembers(Command, action="set_members"):
    members: Sequence[Member]
    digest: str
    version: int


class Rebuild(Command, action="rebuild"):
    lease_ids: Sequence[UUID]
    keys: Sequence[str]


class ForgetList(Command, action="forget_list"):
    list_id: int


class ForgetLocks(Command, action="forget_locks"):
    keys: Sequence[str]
    unused_for: timedelta


class ForgetWaiters(Command, action="forget_waiters"):
    pass


class DropReplicas(Command, action="drop_replicas"):
    pass


class ApplyDeadlines(Command, action="apply_deadlines"):
    """Every change begins with that, so this adds nothing."""


class ServeQueue(Command, action="serve_queue"):
    """It is answered once no work is left over from earlier changes. It also ends claims that have run out."""
