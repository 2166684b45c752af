"""Isolates a job, with bubblewrap or Landlock. Neither needs root."""

import os
import signal
import subprocess
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypeAlias, TypedDict

from bedkeeper_gateway.state_directory import TaskFiles
from bedkeeper_gateway.tasks import landlock
from bedkeeper_gateway.tasks.visible_files import VisibleFiles, needed_to_run, not_world_readable

Method: TypeAlias = Literal["auto", "bubblewrap", "landlock", "none"]
# Arguments of `subprocess.Popen` that name another user, or none.
RunAs: TypeAlias = Mapping[str, Any]

_DEVICES = [Path("/dev", name) for name in ("null", "zero", "full", "random", "urandom", "tty", "ptmx", "pts")]
# In a user namespace root's files belong to nobody, and ssh then refuses to start rather than include one.
_SSH_INCLUDES = Path("/etc/ssh/ssh_config.d")
_TRIAL_TIMEOUT_S = 60
_LONGEST_ERROR = 150


class IsolationRules(TypedDict):
    """What the configuration says, as a task's spec stores it."""

    method: Method
    bwrap: str | None
    # The runner's command, before a submit's arguments are filled in, since those must not make any file visible.
    command: list[str]
    readable: list[str]
    writable: list[str]
    secrets: list[str]
    config_folders: list[str]
    config_file: str


class CannotIsolate(Exception):
    pass


@dataclass(frozen=True)
class Sandbox:
    method: Method = "none"
    prefix: Sequence[str] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    # Called in the command's process, before the command.
    enter: Callable[[], None] = lambda: None

    def start(
        self, command: Sequence[str], env: Mapping[str, str], prepare: Callable[[], None], **options: Any
    ) -> "subprocess.Popen[bytes]":
        def before_the_command() -> None:
            prepare()
            self.enter()

        return subprocess.Popen(
            [*self.prefix, *command], env={**self.env, **env}, preexec_fn=before_the_command, **options
        )

    def error_from(self, command: Sequence[str], env: Mapping[str, str], **options: Any) -> str:
        """Runs a command. Gives its last line of errors if it fails, or else nothing."""
        piped = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
        try:
            with self.start(command, env, lambda: None, **piped, **options) as trial:
                try:
                    said = trial.communicate(timeout=_TRIAL_TIMEOUT_S)[1].decode(errors="replace").strip()
                finally:
                    trial.kill()
        except (OSError, subprocess.SubprocessError) as error:
            return str(error)[-_LONGEST_ERROR:]
        last_line = said.rpartition("\n")[2][:_LONGEST_ERROR].rstrip(".")
        return (last_line or f"it exited with {trial.returncode}") if trial.returncode else ""

    def may_mean_killed(self, code: int) -> bool:
        """bubblewrap, like a shell, exits with 128 more than the signal that killed its command."""
        return self.method == "bubblewrap" and 128 < code < 128 + signal.NSIG


def sandbox_for(rules: IsolationRules | None, env: Mapping[str, str], files: TaskFiles, run_as: RunAs) -> Sandbox:
    """The first that the rules allow and that is seen to work, since a host may have a tool and forbid its use.

    bubblewrap comes first as it also hides other processes, and keeps a job from changing the modes of hidden files.
    """
    if rules is None or rules["method"] == "none":
        return Sandbox()
    failures = []
    for method, build in (("bubblewrap", _bubblewrap), ("landlock", _landlock)):
        if rules["method"] in ("auto", method):
            try:
                sandbox = build(rules, env, files, run_as)
            except CannotIsolate as failure:
                failures.append(str(failure))
                continue
            if not (problem := sandbox.error_from(["/bin/sh", "-c", ":"], env, cwd=files.bundle, **run_as)):
                return sandbox
            failures.append(f"{method} does not work ({problem})")
    raise CannotIsolate(
        f"This host cannot isolate jobs: {', and '.join(failures)}. "
        "Its admin can install bubblewrap and allow its use, "
        f'or let jobs read its secrets with isolation.method = "none" in {rules["config_file"]}.'
    )


def _visible_files(rules: IsolationRules, env: Mapping[str, str], *also_private: Path) -> VisibleFiles:
    return VisibleFiles.of(
        readable=[*needed_to_run(rules["command"], env), *map(Path, rules["readable"])],
        writable=map(Path, rules["writable"]),
        secrets=map(Path, rules["secrets"]),
        private=[*map(Path, rules["config_folders"]), *not_world_readable(Path("/etc")), *also_private],
    )


def _landlock(rules: IsolationRules, env: Mapping[str, str], files: TaskFiles, _: RunAs) -> Sandbox:
    if landlock.abi() < landlock.OLDEST_ABI:
        raise CannotIsolate("Landlock is off or older than Linux 6.12's")
    if landlock.abi() < landlock.ABI_WITH_SOCKETS and rules["method"] == "auto":
        raise CannotIsolate("this kernel's Landlock leaves the host's Unix sockets open")
    visible = _visible_files(rules, env)
    # Landlock itself closes other processes' parts of /proc.
    writable = [*visible.writable, *_DEVICES, files.work]
    enter = partial(landlock.restrict_self, [*visible.readable, Path("/proc")], writable)
    return Sandbox("landlock", env={"TMPDIR": str(files.temporary)}, enter=enter)


def _bubblewrap(rules: IsolationRules, env: Mapping[str, str], files: TaskFiles, run_as: RunAs) -> Sandbox:
    if rules["bwrap"] is None:
        raise CannotIsolate("bubblewrap is not installed")
    visible = _visible_files(rules, env, *filter(os.path.exists, [_SSH_INCLUDES]))
    words: list[object] = [rules["bwrap"], "--unshare-pid", "--unshare-ipc", "--die-with-parent", "--new-session"]
    words += ["--cap-drop", "ALL", "--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp"]
    for option, paths in (("--ro-bind-try", visible.readable), ("--dev-bind-try", visible.writable)):
        words += [word for path in paths if _can_reach(path, run_as) for word in (option, path, path)]
    words += [word for link in visible.links for word in ("--symlink", link.readlink(), link)]
    words += ["--bind", files.work, files.work, "--remount-ro", "/", "--chdir", files.bundle, "--"]
    return Sandbox("bubblewrap", [*map(str, words)], env={"TMPDIR": str(files.temporary)})


def _can_reach(path: Path, run_as: RunAs) -> bool:
    """bubblewrap gives up at a path that its user cannot reach, such as one on root's PATH."""

    def can_enter(folder: os.stat_result) -> bool:
        is_owner, is_member = folder.st_uid == run_as["user"], folder.st_gid in run_as["extra_groups"]
        return bool(folder.st_mode & (0o100 if is_owner else 0o010 if is_member else 0o001))

    return not run_as or all(can_enter(each.stat()) for each in {*path.parents, *path.resolve().parents})
