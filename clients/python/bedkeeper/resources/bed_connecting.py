"""`Client.connect_bed`: makes an agent's bed ready for jobs and logins, and finds all that stands in the way."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from bedkeeper.api.agent.v1.connection_service_pb2 import (
    BedConnection,
    CheckDevicesRequest,
    CheckDevicesResponse,
    ConnectDevicesRequest,
    ConnectDevicesResponse,
)
from bedkeeper.api.dispatch.v1 import job_pb2
from bedkeeper.api.identity.v1.agent_service_pb2 import AGENT_STATE_ABSENT, AGENT_STATE_INVITED
from bedkeeper.api.inventory.v1.bed_pb2 import BedFacts
from bedkeeper.api.leases.v1.fitness_pb2 import HEALTH_UNHEALTHY
from bedkeeper.contract.keys import fold
from bedkeeper.errors import Busy, InvalidArgument, KeyFrozen, NoMatchingBed, NotFound, OutcomeUnknown, Unavailable
from bedkeeper.resources.agents import Agents
from bedkeeper.resources.gateways import OF_THE_JOURNAL, harmless_bundle
from bedkeeper.resources.jobs import Jobs
from bedkeeper.resources.leases import Leases
from bedkeeper.resources.options import DurationLike
from bedkeeper.transport.connection import Connection

# Each device that does not answer may take half a minute.
_LOGINS_TIMEOUT = timedelta(minutes=30)


def agents_of(facts: BedFacts) -> list[str]:
    """The bed's own, and those of the shared devices that it uses."""
    return list(dict.fromkeys(filter(None, [facts.agent, *(each.agent for each in facts.devices if each.has_ssh)])))


@dataclass(frozen=True)
class BedConnector:
    connection: Connection
    agents: Agents
    jobs: Jobs
    leases: Leases
    bundle: Path | bytes | None
    wait: DurationLike | None
    observes: bool
    tell: Callable[[str], None]

    def connect(self, facts: BedFacts, accept_host_keys: Collection[str]) -> BedConnection:
        if not agents_of(facts):
            raise InvalidArgument(
                f"No agent serves {facts.bed}. In the manifest, give it `agent: NAME`, and give its devices `ssh`."
            )
        with_logins = {fold(each.name) for each in facts.devices if each.has_ssh}
        if unknown := [name for name in accept_host_keys if fold(name) not in with_logins]:
            raise InvalidArgument(f"{facts.bed} has no device {unknown[0]!r} with `ssh`, whose key could be accepted.")
        found = BedConnection(bed=facts.bed, agent=facts.agent)
        self.tell(f"{facts.bed}: logging in to its devices ...")
        answered = [agent for agent in agents_of(facts) if self._log_in(agent, facts, accept_host_keys, found)]
        # A check would log in again to a device that has refused its password.
        checking = [] if any(each.device for each in found.problems) else answered
        if self._why_unhealthy(facts):  # It may have been put right, and cannot be observed until that is known.
            self._check(checking, facts, found)
        if facts.agent in answered and not facts.executor:
            try:
                self._observe_and_certify(found)
            except (Busy, KeyFrozen, NoMatchingBed) as refusal:
                found.problems.add(
                    message=f"It was not observed or certified, since it cannot be had now. {refusal.message} "
                    "Connect again once it is free, or add --wait."
                )
        self._check(checking, facts, found)
        for reason in self._why_unhealthy(facts):
            if not any(reason.rstrip(".") in each.message for each in found.problems):
                found.problems.add(message=f"It is unhealthy. {reason}")
        found.connected = not found.problems
        return found

    def _check(self, agents: list[str], facts: BedFacts, found: BedConnection) -> None:
        request = CheckDevicesRequest(bed=facts.bed, shared_devices=[d.name for d in facts.devices if d.shared])
        if agents:
            self.tell(f"{facts.bed}: checking its health ...")
        for agent in agents:
            try:
                self.connection.call(request, CheckDevicesResponse, timeout=_LOGINS_TIMEOUT, agent=agent)
            except (Unavailable, OutcomeUnknown) as error:
                found.problems.add(message=f"Its health was not checked. {error.message}")

    def _why_unhealthy(self, facts: BedFacts) -> list[str]:
        keys = {key for device in facts.devices for key in device.keys}
        prefixes = {"/".join(key.split("/")[:2]) for key in keys}
        conditions = (each.condition for each in self.leases.key_states(*prefixes) if each.key in keys)
        return list(dict.fromkeys(each.reason for each in conditions if each.health == HEALTH_UNHEALTHY))

    def _log_in(self, agent: str, facts: BedFacts, accepted: Collection[str], found: BedConnection) -> bool:
        shared = [each.name for each in facts.devices if each.shared]
        request = ConnectDevicesRequest(bed=facts.bed, shared_devices=shared, accept_host_keys=accepted)
        try:
            state = self.agents.get(agent).state
            if state == AGENT_STATE_INVITED:
                problem = f"The agent {agent} has not joined. On its host, run `bedkeeperd agent run --join CODE`."
            elif state == AGENT_STATE_ABSENT:
                problem = f"The agent {agent} is absent. On its host, start it with `bedkeeperd agent run`."
            else:
                answer = self.connection.call(request, ConnectDevicesResponse, timeout=_LOGINS_TIMEOUT, agent=agent)
                found.host_keys.extend(answer.host_keys)
                found.problems.extend(answer.problems)
                return True
        except NotFound:
            problem = f"There is no agent {agent}. Add it with `bedkeeper agent add {agent}`, or correct the manifest."
        except (Unavailable, OutcomeUnknown) as error:
            problem = error.message
        found.problems.add(message=problem)
        return False

    def _observe_and_certify(self, found: BedConnection) -> None:
        # A device that has refused its password is not tried again, or it might lock the account.
        skipped = list(dict.fromkeys(each.device for each in found.problems if each.device))
        if self.observes:
            self.tell(f"{found.bed}: reading its builds and addresses ...")
            job = self.jobs.wait(self.jobs.observe(found.bed, skipped_devices=skipped, wait=self.wait))
        else:
            job = self.jobs.wait(self.jobs.conformance(found.bed, wait=self.wait))
        found.readings.extend(job.readings)
        for each in job.unread:
            found.problems.add(device=each.device, message=each.mismatch)
        for each in (reading for reading in job.readings if reading.mismatch):
            advice = "No job runs until the device or the manifest is corrected."
            found.problems.add(device=each.device, message=f"{each.device} {each.mismatch}. {advice}")
        if job.outcome != job_pb2.OUTCOME_CHECKED and not job.unread:
            found.problems.add(message=f"{job.reason} {job.doubt.next_action}".strip())
            return

        def certify(what: str, start: Callable[[], job_pb2.Job], advice: str) -> None:
            self.tell(f"{found.bed}: certifying its gateway with {what.lower()} ...")
            if (ended := self.jobs.wait(start())).shows:
                self.jobs.certify(ended)
            if not ended.shows or (ended.order.kind == job_pb2.JOB_KIND_CONFORMANCE and not ended.succeeded):
                found.problems.add(message=f"{what} failed. {ended.reason} {ended.doubt.next_action or advice}")

        if OF_THE_JOURNAL.intersection(job.uncertified):
            certify(
                "The conformance test",
                lambda: self.jobs.conformance(found.bed, wait=self.wait) if self.observes else job,
                "Put that right, and connect again.",
            )
        if job_pb2.PREMISE_RESULTS_BELONG in job.uncertified and not found.problems:
            certify(
                "The first job",
                lambda: self.jobs.submit(self.bundle or harmless_bundle(), found.bed, wait=self.wait, note="first job"),
                "If the bed's runner is not pytest or Robot Framework, give a harmless job of your own with --bundle.",
            )
