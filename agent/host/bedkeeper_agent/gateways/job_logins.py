"""The logins of one bed's jobs, which end with the job, even one that ends while the agent is down."""

import asyncio
import json
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path

from bedkeeper.contract.logins_file import write_logins
from bedkeeper.errors import BedkeeperError
from bedkeeper_agent.logins.issuing import Logins
from bedkeeper_common.durable_files import write_durably
from bedkeeper_gateway.devices.login import key_lines
from bedkeeper_gateway.server.refusals import Refusal, Stage
from bedkeeper_gateway.state_directory import StateDirectory, TaskFiles

_ISSUE_TIMEOUT = timedelta(seconds=60)


class JobLogins:
    def __init__(self, logins: Logins, state_dir: StateDirectory, loop: asyncio.AbstractEventLoop) -> None:
        self._logins = logins
        self._loop = loop
        self._markers = self.markers_in(state_dir)
        self._markers.mkdir(0o700, exist_ok=True)
        self._open = {marker.name for marker in self._markers.iterdir()}
        # A bed runs one job at a time, so no earlier job's logins still work.
        self._latest_secrets = state_dir.private / "job-logins.json"

    @staticmethod
    def markers_in(state_dir: StateDirectory) -> Path:
        """It has a file for each task that may still have logins."""
        return state_dir.private / "open-logins"

    def give(self, files: TaskFiles, lease_id: str, user: str, bed: str) -> None:
        """From a thread. The agent checks with the hub that the user holds the lease."""
        task_id = files.private.name
        write_durably(self._markers / task_id, b"")
        self._open.add(task_id)
        issuing = asyncio.wait_for(self._logins.for_job(task_id, lease_id, user, bed), _ISSUE_TIMEOUT.total_seconds())
        try:
            found = asyncio.run_coroutine_threadsafe(issuing, self._loop).result()
        except (BedkeeperError, TimeoutError) as error:
            why = error.message if isinstance(error, BedkeeperError) else "The hub did not answer."
            raise Refusal(Stage.STAGING, f"The job got no logins. {why}") from error
        secrets = [part for each in found.values() for part in (each.password, *key_lines(each.private_key))]
        write_durably(self._latest_secrets, json.dumps(secrets))
        write_logins(files.logins, found)

    def secrets(self) -> list[str]:
        return list(json.loads(self._latest_secrets.read_bytes())) if self._latest_secrets.exists() else []

    async def end_those_of_ended_jobs(self, is_over: Callable[[str], bool]) -> None:
        for task_id in filter(is_over, self._open.copy()):
            await self._logins.end_job(task_id)
            (self._markers / task_id).unlink(missing_ok=True)
            self._open.discard(task_id)
