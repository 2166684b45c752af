"""DispatchService."""

import re
from collections.abc import AsyncIterator
from functools import partial

from bedkeeper.api.dispatch.v1 import dispatch_service_pb2 as api
from bedkeeper.api.dispatch.v1.job_pb2 import JOB_STATE_ENDED
from bedkeeper.api.identity.v1.identity_service_pb2 import FEATURE_BEDS, FEATURE_JOBS, FEATURE_UPGRADES
from bedkeeper.contract.bundles import require_size
from bedkeeper.errors import NotFound
from bedkeeper_common.arguments import checked_duration, checked_id
from bedkeeper_common.callers import Caller, Load, Service, Users, allow
from bedkeeper_common.digests import arguments_digest, without
from bedkeeper_common.paging import page_of
from bedkeeper_definitions.files import parse_definition
from bedkeeper_dispatch import bundles
from bedkeeper_dispatch.dependencies import Dependencies
from bedkeeper_dispatch.executors import Executors
from bedkeeper_dispatch.files.reading import JobFiles
from bedkeeper_dispatch.jobs import Jobs
from bedkeeper_dispatch.retention import prune
from bedkeeper_dispatch.rules import rights
from bedkeeper_dispatch.rules.case_logs import logs_in, properties_at
from bedkeeper_dispatch.rules.replies import read_reply

_ORCHESTRATOR = (Service.ORCHESTRATOR,)


class DispatchServicer:
    def __init__(self, deps: Dependencies) -> None:
        self._deps = deps
        self._jobs = Jobs(deps)
        self._files = JobFiles(deps)
        self._executors = Executors(deps)

    @allow(FEATURE_JOBS, load=Load.EXPENSIVE)
    async def PutBundle(self, request: api.PutBundleRequest, caller: Caller) -> api.PutBundleResponse:
        require_size(len(request.content))
        return api.PutBundleResponse(digest=await self._deps.store.put_bundle(caller.name, request.content))

    @allow(FEATURE_JOBS, load=Load.EXPENSIVE)
    async def PutBundlePart(self, request: api.PutBundlePartRequest, caller: Caller) -> api.PutBundlePartResponse:
        return api.PutBundlePartResponse(is_stored=await bundles.put_part(self._deps.store, caller.name, request))

    @allow(FEATURE_UPGRADES, load=Load.EXPENSIVE)
    async def PutImagePart(self, request: api.PutImagePartRequest, caller: Caller) -> api.PutImagePartResponse:
        return api.PutImagePartResponse(is_stored=await self._deps.store.put_image_part(caller.name, request))

    @allow(services=_ORCHESTRATOR)
    async def CheckOrder(self, request: api.CheckOrderRequest, caller: Caller) -> api.CheckOrderResponse:
        await self._jobs.check(request.order, caller)
        # Not in CreateJob, which comes after the bed has been leased.
        await self._deps.store.require_room(caller.name)
        return api.CheckOrderResponse()

    @allow(services=_ORCHESTRATOR)
    async def CreateJob(self, request: api.CreateJobRequest, caller: Caller) -> api.CreateJobResponse:
        return api.CreateJobResponse(job=await self._jobs.create(request, caller))

    @allow(FEATURE_BEDS, services=_ORCHESTRATOR)
    async def GetJob(self, request: api.GetJobRequest, caller: Caller) -> api.GetJobResponse:
        return api.GetJobResponse(job=(await self._jobs.read(request.job_id, caller)).job)

    @allow(FEATURE_BEDS)
    async def WatchJob(self, request: api.WatchJobRequest, caller: Caller) -> AsyncIterator[api.WatchJobResponse]:
        while True:
            job = (await self._jobs.read(request.job_id, caller)).job
            request.job_id = job.job_id  # A short id could become ambiguous.
            yield api.WatchJobResponse(job=job)
            if job.state == JOB_STATE_ENDED:
                return
            await self._deps.wakeups.wait_for_change(job)

    @allow(FEATURE_BEDS, services=_ORCHESTRATOR, empty_if_denied=True, load=Load.EXPENSIVE)
    async def ListJobs(self, request: api.ListJobsRequest, caller: Caller) -> api.ListJobsResponse:
        owner = request.owner.strip().lower()
        lease_id = str(checked_id(request.lease_id, "lease id")) if request.lease_id else ""
        lease = await self._jobs.lease_for(lease_id, caller)
        sees_others = caller.is_admin or lease is not None
        if not sees_others and owner not in ("", caller.name):
            return api.ListJobsResponse()
        page = page_of(
            request.page_size, request.page_token, arguments_digest(without(request, "page_size", "page_token"))
        )
        found = await self._deps.store.listed(
            owner=owner if sees_others else caller.name,
            lease_id=lease_id,
            bed=request.bed,
            only_open=request.open,
            only_unknown=request.unknown,
            before=int(page.cursor or 0),
            limit=page.size + 1,
        )
        rows, token = page.cut(found, lambda stored: stored.serial)
        jobs = [without(stored.record.job, "steps", "cases", "readings", "log_tail") for stored in rows]
        jobs = [job for job in jobs if caller.is_admin or job.owner == caller.name or rights.is_shared_job(job, lease)]
        jobs = [job for job in jobs if job.HasField("doubt") or not request.unknown]
        return api.ListJobsResponse(jobs=jobs, next_page_token=token)

    @allow(FEATURE_BEDS, load=Load.EXPENSIVE)
    async def GetJobLogs(self, request: api.GetJobLogsRequest, caller: Caller) -> api.GetJobLogsResponse:
        record = await self._jobs.read(request.job_id, caller)
        # Each case names the reply that it came in.
        pages = list(dict.fromkeys(case.evidence for case in record.job.cases))
        logs = api.GetJobLogsResponse(log_tail=record.job.log_tail, page_count=len(pages))
        is_paged = request.HasField("page")
        for digest in pages[request.page : request.page + 1] if is_paged else pages:
            if raw := await self._deps.store.evidence(record.job.job_id, digest):
                definition = parse_definition(record.definition)
                reply = read_reply(raw, definition, evidence=digest)
                logs.cases.extend(logs_in(reply, definition.results, with_entries=is_paged))
                logs.properties.extend(properties_at(reply, definition.results.properties) if is_paged else ())
        return logs

    @allow(FEATURE_BEDS)
    async def ReadJobOutput(
        self, request: api.ReadJobOutputRequest, caller: Caller
    ) -> AsyncIterator[api.ReadJobOutputResponse]:
        async for response in self._files.output(partial(self._jobs.read, request.job_id, caller), request.offset):
            yield response

    @allow(FEATURE_BEDS, load=Load.EXPENSIVE)
    async def ListJobFiles(self, request: api.ListJobFilesRequest, caller: Caller) -> api.ListJobFilesResponse:
        return await self._files.listed(await self._jobs.read(request.job_id, caller), request)

    @allow(FEATURE_BEDS)
    async def ReadJobFiles(
        self, request: api.ReadJobFilesRequest, caller: Caller
    ) -> AsyncIterator[api.ReadJobFilesResponse]:
        record = await self._jobs.read(request.job_id, caller)
        async for chunk in self._files.contents(record, request.offset, request.length):
            yield api.ReadJobFilesResponse(content=chunk)

    @allow(FEATURE_BEDS, load=Load.EXPENSIVE)
    async def GetEvidence(self, request: api.GetEvidenceRequest, caller: Caller) -> api.GetEvidenceResponse:
        job, digest = (await self._jobs.read(request.job_id, caller)).job, request.digest.strip().lower()
        content = (
            await self._deps.store.evidence(job.job_id, digest) if re.fullmatch("[0-9a-f]{12,64}", digest) else None
        )
        if content is None:
            raise NotFound("This job has no such evidence, or it has been pruned. Give 12 digits of a step's digest.")
        return api.GetEvidenceResponse(content=content)

    @allow(FEATURE_BEDS, services=_ORCHESTRATOR)
    async def CancelJob(self, request: api.CancelJobRequest, caller: Caller) -> api.CancelJobResponse:
        return api.CancelJobResponse(job=await self._jobs.resume_or_cancel(request.job_id, caller, cancels=True))

    @allow(FEATURE_BEDS)
    async def ResumeJob(self, request: api.ResumeJobRequest, caller: Caller) -> api.ResumeJobResponse:
        return api.ResumeJobResponse(job=await self._jobs.resume_or_cancel(request.job_id, caller, cancels=False))

    @allow(FEATURE_BEDS)
    async def RetryJob(self, request: api.RetryJobRequest, caller: Caller) -> api.RetryJobResponse:
        return await self._jobs.retry(request, caller)

    @allow(Users.ADMINS)
    async def DisposeJob(self, request: api.DisposeJobRequest, caller: Caller) -> api.DisposeJobResponse:
        return await self._jobs.dispose(request, caller)

    @allow(Users.ADMINS)
    async def CertifyJob(self, request: api.CertifyJobRequest, caller: Caller) -> api.CertifyJobResponse:
        return await self._executors.certify(await self._jobs.read(request.job_id, caller), caller)

    @allow(Users.ADMINS)
    async def ConnectGateway(self, request: api.ConnectGatewayRequest, caller: Caller) -> api.ConnectGatewayResponse:
        return await self._executors.connect(request, caller)

    @allow(Users.ADMINS)
    async def PruneJobs(self, request: api.PruneJobsRequest, caller: Caller) -> api.PruneJobsResponse:
        return await prune(self._deps, checked_duration(request.older_than, "age"))
