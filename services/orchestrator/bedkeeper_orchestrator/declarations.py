"""What a workflow may lease, and the check that holds it to that."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta

from google.protobuf.duration_pb2 import Duration

from bedkeeper.api.leases.v1.lease_pb2 import AlternativeList
from bedkeeper.api.leases.v1.lease_service_pb2 import AcquireLeaseRequest
from bedkeeper.contract import keys
from bedkeeper.contract.durations import format_duration
from bedkeeper.errors import LeaseTermExceeded, UndeclaredLease


@dataclass(frozen=True)
class Declaration:
    # Empty for a workflow that may lease nothing.
    prefixes: tuple[str, ...] = ()
    # The lease service has caps of its own, which are usually lower.
    longest_term: timedelta = timedelta()

    def check_request(self, request: AcquireLeaseRequest) -> None:
        """If the request names its alternatives by digest, call `check_alternatives` on them too."""
        if not self.prefixes:
            raise UndeclaredLease("This workflow gives facts only, yet it asked for a lease. Report this as a fault.")
        self.check_term(request.duration)
        self.check_term(request.tenure.ttl)
        self._check_keys(iter(request.keys.keys))
        self.check_alternatives(request.alternatives)

    def check_term(self, duration: Duration) -> None:
        if duration.ToMicroseconds() > self.longest_term / timedelta(microseconds=1):
            raise LeaseTermExceeded(
                f"No booking is granted for more than {format_duration(self.longest_term)}, and the lab's own cap "
                "may be lower. Ask for less, and extend it later.",
                cap=f"{self.longest_term.total_seconds():.0f}s",
            )

    def check_alternatives(self, listed: AlternativeList) -> None:
        groups = (group for alternative in listed.alternatives for group in alternative.groups)
        self._check_keys(key for group in groups for option in group.options for key in option.keys)
        self._check_keys(keys.ADDRESS for _ in listed.pools)

    def _check_keys(self, wanted: Iterator[str]) -> None:
        if (key := next((key for key in wanted if not key.startswith(self.prefixes)), None)) is not None:
            raise UndeclaredLease(
                f"This workflow asked for {key}, but may lease only under {', '.join(self.prefixes)}. "
                "Report this as a fault.",
                key=key,
            )
