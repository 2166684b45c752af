"""Which premises about a gateway hold. Each needs a certificate for its exact version, with the evidence stored."""

from bedkeeper.api.dispatch.v1 import job_pb2 as api
from bedkeeper.contract.enums import words_of
from bedkeeper.contract.ids import as_id
from bedkeeper_definitions.model import Definition
from bedkeeper_dispatch.store import Store

PREMISES = words_of(api.Premise)


async def certified(store: Store, executor: str, definition: Definition, version: str) -> list[api.Premise.ValueType]:
    holding = []
    for name, certificate in definition.premises.items():
        job_id = as_id(certificate.evidence)
        if certificate.version == version and job_id and (stored := await store.find(job_id)):
            job = stored.record.job
            if (job.executor, job.gateway_version) == (executor, version) and PREMISES[name] in await shown(store, job):
                holding.append(PREMISES[name])
    return sorted(holding)


async def shown(store: Store, job: api.Job) -> list[api.Premise.ValueType]:
    cited = {step.evidence for step in job.steps if step.evidence}
    return list(job.shows) if await store.has_evidence(job.job_id, cited) else []
