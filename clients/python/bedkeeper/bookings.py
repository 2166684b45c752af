"""What a booking gave."""

from dataclasses import dataclass
from datetime import UTC, datetime

from bedkeeper.api.inventory.v1.bed_pb2 import BedFacts, BuildJudgement, Device
from bedkeeper.api.leases.v1.lease_pb2 import Lease
from bedkeeper.api.orchestrator.v1.run_pb2 import Run


@dataclass(frozen=True, repr=False)
class Booking:
    run: Run
    # As it was when the lab answered.
    lease: Lease

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {self.bed}, lease {self.lease_id}>"

    @property
    def run_id(self) -> str:
        return self.run.run_id

    @property
    def lease_id(self) -> str:
        return self.lease.lease_id

    @property
    def bed(self) -> str:
        return self.run.result.booking.bed

    @property
    def expires_at(self) -> datetime:
        return self.lease.expires_at.ToDatetime(UTC)

    @property
    def addresses(self) -> list[str]:
        return [each.address for each in self.run.result.booking.addresses]

    @property
    def devices(self) -> list[Device]:
        return list(self.run.result.booking.devices)

    @property
    def build(self) -> BuildJudgement:
        return self.run.result.booking.build

    @property
    def facts(self) -> BedFacts:
        return self.run.result.booking.facts
