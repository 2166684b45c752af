"""Starts the database and the hub services, and keeps them running."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from datetime import timedelta

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest
from grpc_health.v1.health_pb2_grpc import HealthStub

from bedkeeper.client import Client
from bedkeeper.contract.addresses import address_of
from bedkeeper.transport.channels import Transport
from bedkeeper_agent.systemd_unit import ENDED
from bedkeeper_common.launch_error import LaunchError
from bedkeeper_common.ports import LOOPBACK, Ports
from bedkeeper_launcher import tokens
from bedkeeper_launcher.plan import HUB_SERVICES, Plan, folders_set_elsewhere
from bedkeeper_launcher.postgres.cluster import Cluster
from bedkeeper_launcher.processes import ServiceProcess, stop_all
from bedkeeper_launcher.serving import BOARD
from bedkeeper_launcher.state import StateDirectory

_START_TIMEOUT = timedelta(seconds=60)
_POLL = timedelta(milliseconds=50)
# Between two restarts of one process, so that one that cannot start does not spin.
_RESTART_GAP = timedelta(seconds=2)
_POSTGRES = "postgres"


@dataclass
class Hub:
    plan: Plan
    state: StateDirectory
    ports: Mapping[str, int]
    admin_token: str = field(repr=False)
    database_url: str = field(repr=False)
    processes: list[ServiceProcess]
    cluster: Cluster | None
    _restarted_at: dict[str, float] = field(default_factory=dict)
    _has_reported_full_disk: bool = False

    @property
    def admin_settings(self) -> dict[str, str]:
        own = {"BEDKEEPER_TOKEN": self.admin_token, "BEDKEEPER_BOARD": self.board_url if self.plan.board else ""}
        return self.plan.client_settings(self.ports) | own

    @property
    def board_url(self) -> str:
        return f"{'https' if self.plan.tls_cert else 'http'}://{address_of(self.plan.advertise, self.ports[BOARD])}/"

    def admin_client(self) -> Client:
        address = self.admin_settings["BEDKEEPER_ADDRESS"]
        return Client(address, self.admin_token, ca=self.plan.ca or "", insecure=self.plan.insecure)

    def restart_stopped(self, report: Callable[[str], None]) -> None:
        if (full_disk := self.state.full_disk()) and not self._has_reported_full_disk:
            report(full_disk)
        self._has_reported_full_disk = bool(full_disk)
        if self.cluster and not self.cluster.running and self._may_restart(_POSTGRES):
            report(f"PostgreSQL stopped, and is restarted. See {self.cluster.log}")
            try:
                self.cluster.start(self.ports[_POSTGRES])
            except (LaunchError, OSError) as error:
                report(self.state.full_disk() or str(error))
        for process in list(self.processes):
            if process.exit_code == ENDED:
                report(f"The hub has removed or replaced {process.name}, so it stays stopped.")
                process.await_stop(0)
                self.processes.remove(process)
            elif not process.running and self._may_restart(process.name):
                report(f"The {process.name} service stopped, and is restarted. See {process.log}")
                process.start()

    def _may_restart(self, name: str) -> bool:
        now = time.monotonic()
        if name in self._restarted_at and now - self._restarted_at[name] < _RESTART_GAP.total_seconds():
            return False
        self._restarted_at[name] = now
        return True


@contextmanager
def running_hub(plan: Plan) -> Iterator[Hub]:
    """Healthy services for the length of the block. What can be checked is checked before anything is written."""
    plan.check()
    state = StateDirectory(plan.state)
    cluster = None if plan.database_url else Cluster(state.path, state.log(_POSTGRES))
    with state.explaining_full_disk(), ExitStack() as stack:
        # A second launcher on a directory in use reports that, and not that the port is taken.
        if existed := state.path.exists():
            stack.enter_context(state.owned())
            state.admin_env.unlink(missing_ok=True)
        ports = _reserve(stack.enter_context(Ports()), plan, state.last_ports())
        if not existed:
            stack.enter_context(state.owned())
        state.require_whole()
        state.save_ports(ports)
        state.save_folders(folders_set_elsewhere())
        stack.callback(state.admin_env.unlink, missing_ok=True)
        database_url = plan.database_url or ""
        if cluster:
            stack.callback(cluster.stop)
            cluster.start(ports[_POSTGRES])
            database_url = cluster.url(ports[_POSTGRES])
        processes = [_process(name, plan, state, ports, database_url) for name in HUB_SERVICES]
        if plan.board:
            own = plan.service_settings(BOARD, ports) | {"BEDKEEPER_DATABASE_URL": "", "BEDKEEPER_SERVICE_TOKEN": ""}
            processes.append(ServiceProcess(BOARD, own, state.log(BOARD)))
        stack.callback(stop_all, processes)
        for process in processes:
            process.start()
        admin_token = tokens.for_admin_env(database_url)
        for process in processes:
            if process.name == BOARD:
                process.await_port(plan.advertise, ports[BOARD])
            else:
                _await_health(
                    process, address_of(plan.advertise, ports[process.name]), Transport(plan.ca, plan.insecure)
                )
        yield Hub(plan, state, ports, admin_token, database_url, processes, cluster)


def _reserve(reserved: Ports, plan: Plan, last: Mapping[str, int]) -> dict[str, int]:
    """The same ports as last time where possible, so that a running client outlives a restart."""
    first, *rest = (*HUB_SERVICES, BOARD) if plan.board else HUB_SERVICES

    def before(name: str) -> list[int]:
        return [last[name]] if name in last else []

    ports = {
        first: reserved.exactly(plan.listen, plan.port) if plan.port else reserved.any(plan.listen, *before(first))
    }
    for offset, name in enumerate(rest, 1):
        ports[name] = reserved.any(plan.listen, *([plan.port + offset] if plan.port else []), *before(name))
    return ports | {_POSTGRES: reserved.any(LOOPBACK)}


def _process(
    name: str, plan: Plan, state: StateDirectory, ports: Mapping[str, int], database_url: str
) -> ServiceProcess:
    secrets = {
        "BEDKEEPER_DATABASE_URL": database_url,
        "BEDKEEPER_SERVICE_TOKEN": tokens.for_service(database_url, name),
    }
    return ServiceProcess(name, plan.service_settings(name, ports) | secrets, state.log(name))


def _await_health(process: ServiceProcess, address: str, transport: Transport) -> None:
    deadline = time.monotonic() + _START_TIMEOUT.total_seconds()
    with transport.channel(address) as channel:
        while process.running:
            try:
                HealthStub(channel).Check(HealthCheckRequest(), timeout=1)  # type: ignore[attr-defined]
                return
            except grpc.RpcError as failure:
                if time.monotonic() > deadline:
                    raise LaunchError(
                        f"The {process.name} service does not answer at {address}: {failure.details()}. "
                        f"Check --advertise and --ca, and see {process.log}"
                    ) from failure
            time.sleep(_POLL.total_seconds())
    raise LaunchError(f"The {process.name} service did not start. {process.log} ends with:\n{process.log_tail()}")
