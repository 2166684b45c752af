"""Reads an ended task's results from its gateway, a page at a time, and judges their cases."""

from collections.abc import AsyncIterator
from dataclasses import dataclass, field, replace

from bedkeeper.api.dispatch.v1 import job_pb2 as api
from bedkeeper_dispatch.claimed_job import ClaimedJob
from bedkeeper_dispatch.rules import verdicts
from bedkeeper_dispatch.rules.replies import Reply

# Far more than a report within the gateway's limits has.
_MOST_PAGES = 1000


@dataclass
class Collected:
    # The last page, or the one that could not be read.
    reply: Reply = field(default_factory=Reply)
    cases: list[api.Case] = field(default_factory=list)
    side_effects: list[api.SideEffect] = field(default_factory=list)
    # Every page is this attempt's, from the gateway version that the job began with.
    is_ours: bool = True


async def collect(claimed: ClaimedJob, status: Reply, *, is_complete: bool) -> Collected:
    """If a page cannot be read, the cases of those before it are left out: it could have held a failure."""
    definition, attempt, found = claimed.definition, claimed.job.attempts[-1], Collected()
    async for page in _pages(claimed, status):
        if not page.is_ok:
            found.cases.clear()
        found.reply, certified = page, claimed.certified_for(page)
        found.cases += verdicts.cases_of(page, attempt, definition.results, certified, is_complete=is_complete)
        found.side_effects = verdicts.side_effects(status, page, attempt, definition, found.side_effects)
        found.is_ours &= all(verdicts.attribution(page, attempt, definition.results).values())
        found.is_ours &= page.version == claimed.job.gateway_version
    return found


async def _pages(claimed: ClaimedJob, status: Reply) -> AsyncIterator[Reply]:
    results, task_id = claimed.definition.results, claimed.job.attempts[-1].task_id
    if results.pages is None or (count := int(status.number(results.pages.count) or 0)) < 1:
        yield await claimed.call(results, task_id=task_id)
        return
    if count > _MOST_PAGES:
        yield Reply(error=f"The gateway's results have more than {_MOST_PAGES:,} pages.")
        return
    for number in range(count):
        call = results.model_copy(update={"arguments": results.arguments | {results.pages.argument: number}})
        page = await claimed.call(call, task_id=task_id)
        if page.is_ok and page.number(results.pages.echo) != number:
            page = replace(page, is_ok=False, error=f"The gateway's answer is not page {number} of the results.")
        yield page
        if not page.is_ok:
            return
