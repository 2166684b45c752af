"""A lab whose bed "rig" has a real gateway with two seats, behind a proxy that tests can meddle with."""

import json
from contextlib import suppress

import yaml

from bedkeeper import errors
from bedkeeper.api.dispatch.v1 import job_pb2 as api
from bedkeeper.api.inventory.v1.bed_pb2 import Availability
from bedkeeper.contract.enums import word_for
from bedkeeper_simulation import devices
from tests.support.gateway import PASSING, zipped
from tests.support.postgres import query
from tests.support.waiting import wait_until

RIG = {
    "lb0": ("load-balancer", "R1", ["198.51.100.130/28"]),
    "lb1": ("load-balancer", "R1", ["198.51.100.131/28"]),
    "client0": ("client", "", ["198.51.100.132/28"]),
}
PACE = {"BEDKEEPER_JOB_READ_EVERY": "0.4s", "BEDKEEPER_JOB_CLAIM_FOR": "2s"}


def outcome(job):
    return word_for(api.Outcome, job.outcome)


def verdicts(job):
    return [word_for(api.Verdict, case.verdict) for case in job.cases]


def tool_of(request):
    return request.get("params", {}).get("name") if request["method"] == "tools/call" else request["method"]


def answer_in(response):
    return response["result"]["structuredContent"]


def answering(request, answer):
    result = {"content": [{"type": "text", "text": json.dumps(answer)}], "structuredContent": answer}
    return {"jsonrpc": "2.0", "id": request["id"], "result": result | {"isError": not answer.get("ok", True)}}


def edited(**changes):
    """A fault that changes fields of the gateway's answer. `...` removes one."""

    def edit(request, forward):
        answer = answer_in(forward(request)) | changes
        return answering(request, {name: value for name, value in answer.items() if value is not ...})

    return edit


def with_arguments(**changes):
    def edit(request, forward):
        request["params"]["arguments"] |= changes
        return forward(request)

    return edit


def dropped(_request, _forward):
    """The gateway never gets the call."""


def unanswered(request, forward):
    forward(request)


class Rig:
    def __init__(self, lab, gateway, proxy):
        self.lab, self.gateway, self.proxy = lab, gateway, proxy
        self.admin, self.alice = lab.admin.client(retry_for="1m"), lab.alice.client(retry_for="1m")
        self.faults, self.heard = {}, []
        self._clock = 0
        self.reset()

    def reset(self):
        self.faults.clear()
        self.heard.clear()
        self.proxy.meddle = self._meddle
        self.proxy.meddle_download = lambda _, chunks: chunks
        self._starts = self.gateway.runner_starts()

    def _meddle(self, request, forward):
        def counted(passed_on):
            self.heard.append(tool_of(passed_on))
            return forward(passed_on)

        return self.faults.get(tool_of(request), lambda request, forward: forward(request))(request, counted)

    def once(self, tool, fault):
        def first_time(request, forward):
            del self.faults[tool]
            return fault(request, forward)

        self.faults[tool] = first_time

    @property
    def counts(self):
        """Submits that reached the gateway, and runners that it started."""
        return self.heard.count("case_submit"), self.gateway.runner_starts() - self._starts

    def submit(self, bundle=PASSING, bed="rig", **options):
        return self.alice.jobs.submit(
            bundle if isinstance(bundle, bytes) else zipped(bundle), None if "run" in options else bed, **options
        )

    def run(self, *arguments, **options):
        return self.alice.jobs.wait(self.submit(*arguments, **options))

    def waiting_retry(self):
        """A job that was not sent and now waits for its bed, and the booking that is in its way."""
        self.faults["lease_acquire"] = dropped
        job = self.ended(self.submit(wait="10m"))
        self.reset()
        in_the_way = self.alice.book("rig")
        self.alice.jobs.retry(job)
        wait_until(lambda: list(self.admin.leases.queue()))
        return job, in_the_way

    def until(self, job, check):
        return wait_until(lambda: check(latest := self.admin.jobs.get(job)) and latest, "the job", interval=0.05)

    def ended(self, job):
        return self.until(job, lambda job: job.state == api.JOB_STATE_ENDED)

    def bed_is(self, name="rig"):
        return word_for(Availability, self.admin.bed(name).status.availability).removesuffix("_in_records")

    def definition(self, executor="rig-gateway"):
        return yaml.safe_load(self.admin.documents.get(executor).content)

    def define(self, executor="rig-gateway", **changes):
        self.admin.documents.put(executor, json.dumps(self.definition(executor) | changes).encode())

    def device(self, name, **changes):
        devices.edit(self.gateway.bed.device(name), **changes)

    def commands(self, name):
        return devices.commands_heard(self.gateway.bed.device(name))

    def pass_gateway_time(self, seconds=130):
        """By default past a request's deadline and the skew."""
        self._clock += seconds
        self.gateway.steer("clock", self._clock)

    def sql(self, statement, *arguments):
        return query(self.lab.database_url, statement, *arguments)

    def expire(self, lease_id):
        self.sql("UPDATE leases.leases SET expires_at = clock_timestamp() WHERE lease_id = $1::text::uuid", lease_id)

    def close_jobs(self):
        def none_is_open():
            for job in (found := list(self.admin.jobs.all(only_open=True))):
                with suppress(errors.JobConflict):
                    self.admin.jobs.cancel(job)
                    if job.HasField("doubt") or job.state == api.JOB_STATE_RECONCILING:
                        self.admin.jobs.dispose(job, "the test is over", force=True)
            return not found

        wait_until(none_is_open, interval=0.1)
