"""The process that runs one task. It needs nothing from the gateway, and so outlives a restart of it."""

import fcntl
import json
import os
import pwd
import shutil
import signal
import sys
import threading
import time
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from subprocess import Popen

import psutil

from bedkeeper.holding.process_tree import CANNOT_RUN, adopt_orphans, die_with_parent, exit_code, stop_descendants
from bedkeeper_common.durable_files import write_durably
from bedkeeper_gateway.state_directory import StateDirectory, TaskFiles
from bedkeeper_gateway.tasks.isolation import CannotIsolate, RunAs, Sandbox, sandbox_for
from bedkeeper_gateway.tasks.reports import read_report
from bedkeeper_gateway.tasks.result_pages import save_results
from bedkeeper_gateway.tasks.spec_and_status import RunState, Status, TaskSpec
from bedkeeper_gateway.tasks.stale_reports import Origins

_POLL_INTERVAL_S = 0.01
_LAST_OUTPUT_WITHIN_S = 5


def run(state_dir: StateDirectory, task_id: str, bed_lock: int) -> None:
    files = state_dir.task(task_id)
    spec = TaskSpec.of(files)
    os.chdir(files.bundle)
    if reason := why_cannot_start(spec.command[0], spec.env.get("PATH"), spec.user):
        sys.exit(reason)
    run_as = give_folder_to_user(files.work, spec.user)
    try:
        sandbox = sandbox_for(spec.isolation, spec.env, files, run_as)
    except CannotIsolate as error:
        sys.exit(str(error))
    # The command inherits a lock of its own, since it could unlock the runner's. Nothing in bubblewrap needs one, as
    # nothing there outlives the runner.
    command_lock = os.open(state_dir.command_lock, os.O_RDONLY | os.O_CREAT, 0o600)
    fcntl.flock(command_lock, fcntl.LOCK_EX)
    inherited = [] if sandbox.method == "bubblewrap" else [command_lock]
    write_durably(files.start_marker, f"{os.getpid()}\n".encode())

    adopt_orphans()
    supervisor = _Supervisor(spec, files, inherited)
    status, not_installed = supervisor.run_task(sandbox, run_as)
    if spec.user:
        os.chown(files.work, os.getuid(), os.getgid())
    files.work.chmod(0o700)
    files.remove_secrets()
    shutil.rmtree(files.temporary, ignore_errors=True)
    if not_installed:
        write_durably(files.results, json.dumps({"not_installed": not_installed}))
    else:
        origins = Origins(files.start_marker.stat().st_mtime, files.bundle, state_dir.report_digests)
        save_results(files, read_report(files.report, origins, run_as.get("user", os.getuid())))
    # First, so that whoever sees the ending finds the bed free.
    os.close(command_lock)
    os.close(bed_lock)
    status.save(files)


def why_cannot_start(program: str, path: str | None, user: str) -> str:
    """Why the command could not start, if that can be told beforehand."""
    if not shutil.which(program, path=path):
        return f"There is no program {program}. Check runner.command."
    try:
        if user and pwd.getpwnam(user) and os.geteuid() != 0:
            return f"Only root can run a bundle as {user}. Start the gateway as root, or remove runner.user."
    except KeyError:
        return f"There is no user {user}. Check runner.user."
    return ""


def give_folder_to_user(work: Path, name: str) -> RunAs:
    if not name:
        return {}
    user = pwd.getpwnam(name)
    for path in [*work.rglob("*"), work]:
        os.chown(path, user.pw_uid, user.pw_gid)
    return {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": os.getgrouplist(name, user.pw_gid)}


class _Supervisor:
    """Installing packages and running the command share one time limit."""

    def __init__(self, spec: TaskSpec, files: TaskFiles, inherited: list[int]) -> None:
        self._spec = spec
        self._files = files
        self._inherited = inherited
        self._deadline = time.monotonic() + spec.time_limit_s

    def run_task(self, sandbox: Sandbox, run_as: RunAs) -> tuple[Status, str]:
        """Also gives the cause, if the command never started for want of its packages."""
        spec, files = self._spec, self._files
        if spec.packages:
            # Most jobs need none of it, and would wait for its imports.
            from bedkeeper_gateway.packages.installing import Installer, NotInstalled

            try:
                spec = Installer(
                    spec, spec.packages, files, self._run_in_folder, self._why_to_stop
                ).spec_with_packages()
                if spec is not self._spec:
                    sandbox = sandbox_for(spec.isolation, spec.env, files, run_as)
            except NotInstalled as error:
                return error.status, str(error)
            except CannotIsolate as error:
                return Status(RunState.DONE, CANNOT_RUN), str(error)
        return self._run(spec, files, sandbox, run_as), ""

    def _run_in_folder(self, spec: TaskSpec, place: TaskFiles) -> Status:
        run_as = give_folder_to_user(place.work, spec.user)
        # It touches no device, so there is nothing to put back when it is stopped.
        hasty = replace(spec, time_to_stop_s=0)
        return self._run(hasty, place, sandbox_for(spec.isolation, spec.env, place, run_as), run_as)

    def _why_to_stop(self) -> RunState | None:
        if self._files.cancel_request.exists():
            return RunState.CANCELLED
        return RunState.TIMED_OUT if time.monotonic() >= self._deadline else None

    def _run(self, spec: TaskSpec, files: TaskFiles, sandbox: Sandbox, run_as: RunAs) -> Status:
        def prepare() -> None:
            die_with_parent()
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # A gateway that a shell put in the background ignores it.

        options = {"process_group": 0, "cwd": files.bundle, "pass_fds": self._inherited, **run_as}
        # A pipe, since a script's `echo >/dev/stderr` would truncate a file, and with it all the output so far.
        reading, writing = os.pipe()
        os.fchown(writing, run_as.get("user", -1), -1)
        try:
            command = sandbox.start(spec.command, spec.env, prepare, stdout=writing, stderr=writing, **options)
        except OSError as error:
            print(f"Cannot run {spec.command[0]}: {error.strerror}.", flush=True)
            return Status(RunState.DONE, CANNOT_RUN)
        finally:
            os.close(writing)
        (copying := threading.Thread(target=_copy_to_output, args=[reading], daemon=True)).start()
        status = self._wait_for(command, spec, files, sandbox)
        # What the command left running could touch a device under the next task.
        stop_descendants(timedelta(seconds=min(spec.time_to_stop_s, 1)))
        # Bounded, as the command may have handed the pipe to a process that is not its own, such as an ssh master.
        copying.join(_LAST_OUTPUT_WITHIN_S)
        return status

    def _wait_for(self, command: "Popen[bytes]", spec: TaskSpec, files: TaskFiles, sandbox: Sandbox) -> Status:
        while (code := exit_code(command)) is None:
            if state := self._why_to_stop():
                _interrupt(command.pid, sandbox, timedelta(seconds=spec.time_to_stop_s))
                return Status(state)
            time.sleep(_POLL_INTERVAL_S)
        # A command that a signal killed has put nothing back. One that has written its report chose its exit code.
        if sandbox.may_mean_killed(code) and not os.access(files.report, os.F_OK):
            return Status(RunState.LOST, code)
        return Status(RunState.DONE, code) if code >= 0 else Status(RunState.LOST, 128 - code)


def _copy_to_output(pipe: int) -> None:
    while chunk := os.read(pipe, 2**16):
        with suppress(OSError):  # A full disk must not block the command.
            while chunk:
                chunk = chunk[os.write(sys.stdout.fileno(), chunk) :]
    os.close(pipe)


def _interrupt(command: int, sandbox: Sandbox, grace_period: timedelta) -> None:
    """As Ctrl-C, so that the tests' fixtures put the devices back."""
    for process in psutil.Process().children(recursive=True):
        # bubblewrap would die of it at once, and take the tests with it.
        if not (process.pid == command and sandbox.method == "bubblewrap"):
            with suppress(psutil.NoSuchProcess, psutil.AccessDenied):
                process.send_signal(signal.SIGINT)
    stop_descendants(grace_period, signal.SIGCONT)


if __name__ == "__main__":
    run(StateDirectory(Path(sys.argv[1])), sys.argv[2], int(sys.argv[3]))
