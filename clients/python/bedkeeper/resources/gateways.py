"""`Client.gateways`: connecting and certifying a gateway. For admins."""

from __future__ import annotations

import io
import zipfile
from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from pathlib import Path

from bedkeeper.api.dispatch.v1 import job_pb2
from bedkeeper.api.dispatch.v1.dispatch_service_pb2 import ConnectGatewayRequest, ConnectGatewayResponse
from bedkeeper.errors import GatewayUnusable
from bedkeeper.resources.jobs import Jobs
from bedkeeper.resources.options import DurationLike
from bedkeeper.transport.connection import Connection

# A gateway may log in to every host and device for its topology. The definition's own time-out ends the call sooner.
_CONNECT_TIMEOUT = timedelta(hours=1)
_HARMLESS = 'def test_nothing():\n    """It touches no device."""\n'
_HARMLESS_ROBOT = "*** Test Cases ***\nNothing\n    No Operation\n"
OF_THE_JOURNAL = {job_pb2.PREMISE_REQUESTS_RECORDED, job_pb2.PREMISE_DEADLINES_ENFORCED}


class Gateways:
    def __init__(self, connection: Connection, jobs: Jobs) -> None:
        self._connection = connection
        self._jobs = jobs

    def connect(
        self,
        bed: str,
        url: str,
        *,
        template: str = "",
        secret: str = "",
        ca: str = "",
        insecure: bool = False,
        seats: Mapping[int, str] | None = None,
        approve: Iterable[str] = (),
        renew: bool = False,
        bundle: Path | bytes | None = None,
        observe: bool = True,
        wait: DurationLike | None = None,
        tell: Callable[[str], object] = lambda _: None,
    ) -> ConnectGatewayResponse:
        """Import the topology, write the definition, observe and certify. A repeat skips what is certified already."""
        request = ConnectGatewayRequest(
            bed=bed, url=url, template=template, secret=secret, ca=ca, insecure=insecure, seats=seats, approve=approve
        )
        request.renew = renew
        found = self._connection.call(request, ConnectGatewayResponse, timeout=_CONNECT_TIMEOUT)
        for line in (*found.changes, *found.warnings):
            tell(line)
        tell(f"doc:{found.executor} describes gateway version {found.gateway_version}.")

        def finish(what: str, started: job_pb2.Job) -> job_pb2.Job:
            job = self._jobs.wait(started)
            if job.outcome not in (job_pb2.OUTCOME_CHECKED, job_pb2.OUTCOME_ACCEPTED):
                advice = job.doubt.next_action or "Put that right, and connect again."
                raise GatewayUnusable(f"{what} did not get through. {job.reason} {advice}", job_id=job.job_id)
            tell(f"{what}: {job.reason}")
            if job.shows:
                certified = self._jobs.certify(job)
                found.definition_digest, found.certified[:] = certified.definition_digest, certified.certified
            return job

        if not OF_THE_JOURNAL.issubset(found.certified):
            finish("The conformance test", self._jobs.conformance(bed, wait=wait))
        if not found.seats:
            tell("It has no seats, so nothing on its devices is probed. Name them with --seat INDEX=DEVICE.")
        elif observe:
            finish("The observation", self._jobs.observe(bed, wait=wait))
        if job_pb2.PREMISE_RESULTS_BELONG not in found.certified:
            first = self._jobs.submit(bundle or harmless_bundle(), bed, wait=wait, note="first job")
            if not (job := finish("The first job, which itself gets no verdict", first)).shows:
                raise GatewayUnusable(
                    "The first job's results are not shown to be its own. If the runner is not pytest or Robot "
                    "Framework, give a harmless job of your own with --bundle.",
                    job_id=job.job_id,
                )
        return found


def harmless_bundle() -> bytes:
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr(zipfile.ZipInfo("test_nothing.py"), _HARMLESS)
        archive.writestr(zipfile.ZipInfo("nothing.robot"), _HARMLESS_ROBOT)
    return buffer.getvalue()
