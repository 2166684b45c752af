"""What a booking gave."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime

from bedkeeper.api.inventory.v1.bed_pb2 import BedFacts, BuildJudgement, Device
from bedkeeper.api.leases.v1.lease_pb2 import Lease
from bedkeeper.api.orchestrator.v1.run_pb2 import Run


class Booking:
    def __init__(
        self,
        run: Run,
        lease: Lease,
        parameters: Mapping[str, str] | None = None,
        build_names: Mapping[str, Sequence[str]] | None = None,
    ) -> None:
        self.run = run
        # As it was when the lab answered.
        self.lease = lease
        # The devices, the addresses with their prefixes, and the facts.
        self.granted = run.result.booking
        # What `--param` gave the command or the job.
        self.parameters = parameters or {}
        # In a job, which cannot ask the lab: for each build on the bed, the folded names that stand for it.
        self.build_names = build_names or {}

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
        return self.granted.bed

    @property
    def expires_at(self) -> datetime:
        return self.lease.expires_at.ToDatetime(UTC)

    @property
    def addresses(self) -> list[str]:
        return [each.address for each in self.granted.addresses]

    @property
    def devices(self) -> list[Device]:
        return list(self.granted.devices)

    @property
    def build(self) -> BuildJudgement:
        return self.granted.build

    @property
    def facts(self) -> BedFacts:
        return self.granted.facts
