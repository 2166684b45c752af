"""The store, the timing settings and the services that dispatch calls."""

from dataclasses import dataclass
from datetime import timedelta

from bedkeeper.api.adapter.v1.adapter_service_pb2_grpc import AdapterServiceStub
from bedkeeper.api.inventory.v1.assignment_service_pb2_grpc import AssignmentServiceStub
from bedkeeper.api.inventory.v1.bed_service_pb2_grpc import BedServiceStub
from bedkeeper.api.inventory.v1.document_service_pb2_grpc import DocumentServiceStub
from bedkeeper.api.leases.v1.lease_service_pb2_grpc import LeaseServiceStub
from bedkeeper.api.orchestrator.v1.orchestrator_service_pb2_grpc import OrchestratorServiceStub
from bedkeeper_common.auth import Authenticator
from bedkeeper_common.peers import Peer
from bedkeeper_dispatch.store import Store
from bedkeeper_dispatch.wakeups import Wakeups


@dataclass(frozen=True)
class Timing:
    # The time between polls of a gateway. Back-offs are multiples of it.
    poll_interval: timedelta
    # How long a running job's gateway may be unreadable, or a stop unconfirmed, before the job is unknown.
    unknown_after: timedelta
    # How long a dead replica's jobs wait before another replica claims them.
    claim_ttl: timedelta


class Dependencies:
    def __init__(
        self,
        store: Store,
        timing: Timing,
        authenticator: Authenticator,
        *,
        leases: Peer,
        inventory: Peer,
        adapter: Peer,
        orchestrator: Peer,
    ) -> None:
        self.store = store
        self.wakeups = Wakeups(store)
        self.timing = timing
        self.authenticator = authenticator
        self.leases = leases
        self.inventory = inventory
        self.adapter = adapter
        self.orchestrator = orchestrator
        self.lease_api = LeaseServiceStub(leases.channel)
        self.bed_api = BedServiceStub(inventory.channel)
        self.assignment_api = AssignmentServiceStub(inventory.channel)
        self.document_api = DocumentServiceStub(inventory.channel)
        self.adapter_api = AdapterServiceStub(adapter.channel)
        self.orchestrator_api = OrchestratorServiceStub(orchestrator.channel)
