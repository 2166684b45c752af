"""Where things are in the state directory. A runner's user can enter only its own task's work folder."""

import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

TRAVERSE_ONLY = 0o711


@dataclass(frozen=True)
class TaskFiles:
    # The gateway's and the runner's.
    private: Path
    # The command's.
    work: Path

    @property
    def spec(self) -> Path:
        return self.private / "order.json"

    @property
    def liveness_lock(self) -> Path:
        return self.private / "alive.lock"

    @property
    def start_marker(self) -> Path:
        return self.private / "started"

    @property
    def cancel_request(self) -> Path:
        return self.private / "cancel"

    @property
    def output(self) -> Path:
        return self.private / "output.log"

    @property
    def results(self) -> Path:
        return self.private / "results.json"

    @property
    def ending(self) -> Path:
        return self.private / "ending.json"

    @property
    def file_index(self) -> Path:
        return self.private / "files.jsonl"

    @property
    def files_removed(self) -> Path:
        return self.private / "files-removed"

    @property
    def change_plan(self) -> Path:
        return self.private / "change.json"

    @property
    def image(self) -> Path:
        return self.private / "image"

    @property
    def problem(self) -> Path:
        """Why a change has failed."""
        return self.private / "problem"

    @property
    def bundle(self) -> Path:
        return self.work / "bundle"

    @property
    def requirements(self) -> Path:
        return self.bundle / "requirements.txt"

    @property
    def package_sources(self) -> Path:
        return self.private / "package_sources.json"

    @property
    def context(self) -> Path:
        return self.work / "context.json"

    @property
    def logins(self) -> Path:
        return self.work / "logins.json"

    @property
    def device_keys(self) -> Path:
        return self.work / "keys"

    @property
    def temporary(self) -> Path:
        return self.work / "tmp"

    @property
    def report(self) -> Path:
        return self.work / "out" / "report.xml"

    def create(self) -> None:
        for folder in (self.private, self.work, self.bundle, self.temporary, self.report.parent):
            folder.mkdir(0o700)

    def remove_secrets(self) -> None:
        self.package_sources.unlink(missing_ok=True)
        # The command may have put anything in their place.
        with suppress(OSError):
            self.logins.unlink()
        # A device's own keys from a gateway that runs alone, and the keys of an agent's logins.
        for keys in (self.device_keys, self.work / f"{self.logins.name}.keys"):
            shutil.rmtree(keys, ignore_errors=True)


class StateDirectory:
    def __init__(self, state: Path) -> None:
        self.state = state
        self.private = state / "private"
        self.journal = self.private / "journal.sqlite"
        self.audit_log = self.private / "audit.log"
        self.last_boot = self.private / "last_boot"
        self.server_lock = self.private / "server.lock"
        self.bed_lock = self.private / "bed.lock"
        # Held by a task's command and by what it starts, which may outlive a runner that is killed.
        self.command_lock = self.private / "command.lock"
        self.report_digests = self.private / "report_digests"
        self.tasks = self.private / "tasks"
        # The one bundle or image that has been sent ahead of its submit.
        self.uploads = self.private / "uploads"
        self.work = state / "work"
        self.packages = state / "packages"

    def create(self) -> None:
        for folder, mode in (
            (self.state, TRAVERSE_ONLY),
            (self.private, 0o700),
            (self.tasks, 0o700),
            (self.work, TRAVERSE_ONLY),
        ):
            if not folder.exists():
                folder.mkdir(mode, parents=True)
                folder.chmod(mode)

    def task(self, task_id: str) -> TaskFiles:
        return TaskFiles(self.tasks / task_id, self.work / task_id)
