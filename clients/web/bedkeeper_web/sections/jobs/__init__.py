"""Jobs: their list, each one's page, its logs and files, and what can be done to it."""

from bedkeeper_web.forms import Action
from bedkeeper_web.rendering import Page
from bedkeeper_web.sections.jobs import actions, files, listing, logs, one_job

PAGES: dict[str, Page] = {
    "/jobs": listing.jobs,
    "/job": one_job.job,
    "/case": logs.case,
    "/evidence": logs.evidence,
    "/output": files.output,
    "/file": files.view,
    "/file-content": files.content,
    "/download": files.download,
}
ACTIONS: tuple[Action, ...] = (actions.CANCEL, actions.RESUME, actions.RETRY, actions.DISPOSE)
