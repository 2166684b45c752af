"""A PostgreSQL cluster in a folder: loopback only, with a generated password, and never outliving its owner."""

import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path

import psutil

from bedkeeper_common.durable_files import sync_folder, write_durably
from bedkeeper_common.launch_error import LaunchError
from bedkeeper_common.ports import Ports
from bedkeeper_launcher.log_tail import last_lines
from bedkeeper_launcher.postgres import supervisor
from bedkeeper_launcher.postgres.account import choose_account, require_access
from bedkeeper_launcher.postgres.programs import SETTING, find_programs

_USER = "bedkeeper"
_DATA = "postgres"
_NEXT = "postgres-next"
_REPLACED = "postgres-replaced"
_SCRATCH = "postgres-new-"
_SETTINGS = {"listen_addresses": "127.0.0.1", "unix_socket_directories": "", "fsync": "on"}
# An error's statement and detail quote the arguments of calls, which belong in no log.
_LOG_SETTINGS = {"log_min_error_statement": "panic", "log_error_verbosity": "terse"}
_START_TIMEOUT = timedelta(minutes=2)
_STOP_TIMEOUT = timedelta(seconds=30)
_POLL = timedelta(milliseconds=20)
_STATUS_LINE = 7  # Of postmaster.pid, where pg_ctl reads it too.


def data_folder(folder: Path) -> Path | None:
    """Where the cluster of this state directory is, if it has one."""
    return next((each for each in (folder / _DATA, folder / _REPLACED) if each.exists()), None)


def data_version(folder: Path) -> int | None:
    if not (data := data_folder(folder)):
        return None
    try:
        return int((data / "PG_VERSION").read_text())
    except (OSError, ValueError) as error:
        raise LaunchError(f"{data} is damaged, or is another user's: {error}.") from error


class Cluster:
    """The caller must be the only owner of `folder`. Making a Cluster checks that it can run, and changes nothing."""

    def __init__(
        self,
        folder: Path,
        log: Path,
        settings: Mapping[str, str] | None = None,
        *,
        programs: Path | None = None,
        name: str = _DATA,
    ) -> None:
        self.log = log
        self._folder = folder.resolve()
        self._data = self._folder / name
        self._replaced = self._folder / _REPLACED
        self._password = self._folder / "postgres-password"
        self._settings = {**_SETTINGS, **_LOG_SETTINGS, **(settings or {})}
        self._programs = programs or find_programs(data_version(self._folder))
        self._account = choose_account(data_folder(self._folder) or self._data)
        self._supervisor: subprocess.Popen[bytes] | None = None
        require_access(self._account, self._programs, f"Set {SETTING} to programs installed elsewhere.")
        require_access(
            self._account, self._folder, "Leave out --state, name a folder that it can reach, or give --database-url."
        )

    @property
    def exists(self) -> bool:
        return self._data.exists()

    @property
    def running(self) -> bool:
        return self._supervisor is not None and self._supervisor.poll() is None

    def url(self, port: int) -> str:
        return f"postgresql://{_USER}:{self._password.read_text()}@127.0.0.1:{port}/postgres?sslmode=disable"

    def server(self) -> psutil.Process | None:
        """The live server of this folder, whoever started it."""
        with suppress(OSError, ValueError, IndexError, psutil.Error):
            process = psutil.Process(int(self._pid_file()[0]))
            # The file outlives a crash, and by now its id may be another program's.
            if str(self._data) in process.cmdline():
                return process
        return None

    def start(self, port: int) -> None:
        """Create the cluster if it is new, and return once it accepts connections."""
        self.stop()
        self._settle_replacement()
        if not self.exists:
            self._create()
        settings = [f"--{name}={value}" for name, value in self._settings.items()]
        self._supervisor = self._spawn("postgres", "-D", str(self._data), "-p", str(port), *settings)
        deadline = time.monotonic() + _START_TIMEOUT.total_seconds()
        while not self._ready():
            if not self.running or time.monotonic() > deadline:
                self.stop()
                raise self._failure("PostgreSQL did not start")
            time.sleep(_POLL.total_seconds())

    def stop(self) -> None:
        """Stop the server, also one that an earlier owner left behind. Safe to repeat."""
        if self._supervisor is not None:
            with suppress(subprocess.TimeoutExpired):
                self._supervisor.communicate(timeout=_STOP_TIMEOUT.total_seconds())
        # Fast shutdown first, then immediate, after which the next start recovers from the write-ahead log.
        for shutdown in (signal.SIGINT, signal.SIGQUIT):
            if server := self.server():
                with suppress(psutil.NoSuchProcess, psutil.TimeoutExpired):
                    server.send_signal(shutdown)
                    server.wait(_STOP_TIMEOUT.total_seconds())
        self._supervisor = None

    @contextmanager
    def started(self) -> Iterator[str]:
        """Runs on a free port for the length of the block, and gives its URL."""
        with Ports() as ports:
            try:
                self.start(port := ports.any())
                yield self.url(port)
            finally:
                self.stop()

    @contextmanager
    def replacing(self, programs: Path, port: int) -> Iterator[str]:
        """Gives the URL of an empty cluster, which takes this one's place if the block succeeds.

        However the process ends, the next start finds one of the two whole.
        """
        new = Cluster(self._folder, self.log, self._settings, programs=programs, name=_NEXT)
        new.stop()
        self._discard(new._data)
        try:
            new.start(port)
            yield new.url(port)
            self.stop()
            new.stop()
            if self.exists:
                self._data.rename(self._replaced)
            new._data.rename(self._data)
            self._settle_replacement()
        finally:
            new.stop()
            self._discard(new._data)

    def _settle_replacement(self) -> None:
        if self._replaced.exists() and not (data := self._folder / _DATA).exists():
            self._replaced.rename(data)
        sync_folder(self._folder)
        self._discard(self._replaced)

    def _discard(self, data: Path) -> None:
        # Renamed first, so that half of a deleted cluster is never taken for a whole one.
        if data.exists():
            data.rename(self._folder / f"{_SCRATCH}{secrets.token_hex(4)}")
        for abandoned in self._folder.glob(f"{_SCRATCH}*"):
            shutil.rmtree(abandoned, ignore_errors=True)

    def _create(self) -> None:
        # Built under another name, so that an interrupted start leaves no half of a cluster.
        new = Path(tempfile.mkdtemp(prefix=_SCRATCH, dir=self._folder))
        # A cluster shares it with the one that replaces it.
        if not self._password.exists():
            write_durably(self._password, secrets.token_hex(24))
        for path in (new, self._password):
            os.chown(path, self._account.pw_uid, self._account.pw_gid)
        options = [f"--username={_USER}", f"--pwfile={self._password}", "--auth=scram-sha-256"]
        if self._settings["fsync"] == "off":
            options.append("--no-sync")
        with self._spawn("initdb", "-D", str(new), "--encoding=UTF8", "--locale=C", *options) as initdb:
            if initdb.wait() != 0:
                raise self._failure("PostgreSQL could not create its data folder")
        new.rename(self._data)

    def _spawn(self, program: str, *arguments: str) -> "subprocess.Popen[bytes]":
        account = (str(self._account.pw_uid), str(self._account.pw_gid))
        with self.log.open("ab") as log:
            return subprocess.Popen(
                [sys.executable, "-I", supervisor.__file__, *account, self._programs / program, *arguments],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                cwd="/",
                # None of the caller's secrets or PG* settings. On macOS the server needs a locale to be named.
                env={"PATH": os.defpath, "LC_ALL": "C"},
                # Ctrl-C must reach the owner alone, which stops the services before their database.
                start_new_session=True,
            )

    def _ready(self) -> bool:
        with suppress(OSError, IndexError):
            return self.server() is not None and self._pid_file()[_STATUS_LINE].strip() == "ready"
        return False

    def _pid_file(self) -> list[str]:
        return (self._data / "postmaster.pid").read_text().splitlines()

    def _failure(self, what: str) -> LaunchError:
        return LaunchError(f"{what}. {self.log} ends with:\n{last_lines(self.log)}")
