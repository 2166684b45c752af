"""What a user still has after they have lost a token or a right, with the command that ends each."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeVar

from typing_extensions import Self

from bedkeeper.api.dispatch.v1.job_pb2 import Job
from bedkeeper.api.leases.v1.lease_pb2 import Lease, Waiter
from bedkeeper.api.leases.v1.reservation_pb2 import Reservation
from bedkeeper.cli import wording
from bedkeeper.cli.output import say, warn, when
from bedkeeper.contract.job_words import job_status
from bedkeeper.contract.lease_words import labels_in_words
from bedkeeper.errors import BedkeeperError

if TYPE_CHECKING:
    from bedkeeper.client import Client

_Row = TypeVar("_Row")


@dataclass
class UserHoldings:
    user: str
    waiters: list[Waiter] = field(default_factory=list)
    reservations: list[Reservation] = field(default_factory=list)
    leases: list[Lease] = field(default_factory=list)
    jobs: list[Job] = field(default_factory=list)
    # A sentence for each list that could not be read. A service that is down must not hide a revocation.
    unread: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, lab: "Client", user: str) -> Self:
        found = cls(user)
        # Waits and reservations first, so that one that is granted meanwhile is among the leases.
        waits = (each for each in lab.leases.queue() if each.user == user and not each.resumes_lease_id)
        found.waiters = found._read(waits, "waits", "lease queue")
        reserved = lab.reservations.all(holder=user)
        found.reservations = found._read(reserved, "reservations", f"reservation list --user {user}")
        found.leases = found._read(lab.leases.live(holder=user), "leases", f"lease list --user {user}")
        found.jobs = found._read(lab.jobs.all(owner=user, only_open=True), "jobs", f"job list --open --user {user}")
        return found

    def as_json(self) -> dict[str, object]:
        return {
            "leases": self.leases,
            "reservations": self.reservations,
            "waiters": self.waiters,
            "jobs": self.jobs,
            "unread": self.unread,
        }

    def show(self, *, to_admin: bool) -> None:
        if self.leases or self.reservations or self.waiters or self.jobs:
            say()
            say(f"{self.user} still has:")
        elif not self.unread:
            say()
            say(f"{self.user} has no leases, reservations, waits or open jobs.")
        for lease in self.leases:
            say(f"  A lease on {wording.subject(lease)}, {wording.lease_status(lease)}. To end it now:")
            say(f"    bedkeeper lease release {lease.lease_id}{' --force --reason R' if to_admin else ''}")
        for each in self.reservations:
            say(f"  A reservation of {labels_in_words(each)} from {when(each.starts_at)}. To free its slot:")
            say(f"    bedkeeper reservation cancel {each.reservation_id}")
        for waiter in self.waiters:
            what = f" for {waiter.label}" if waiter.label else ""
            say(f"  A wait{what}, number {waiter.position} in the queue. It ends within 10 s if its token is refused.")
        if self.waiters:
            say(f"    If it is granted first: bedkeeper lease list --user {self.user}")
        for job in self.jobs:
            what = f"  A job{f' on {job.bed}' if job.bed else ''}: {job_status(job)}."
            if job.HasField("doubt"):
                say(f"{what} To see what settles it:")
                say(f"    bedkeeper job status {job.job_id}")
            else:
                say(f"{what} To stop it:")
                say(f"    bedkeeper job cancel {job.job_id}")
        for sentence in self.unread:
            warn(sentence)

    def _read(self, rows: Iterable[_Row], what: str, command: str) -> list[_Row]:
        try:
            return list(rows)
        except BedkeeperError as error:
            self.unread.append(f"{self.user}'s {what} could not be read; see `bedkeeper {command}`. {error.message}")
            return []
