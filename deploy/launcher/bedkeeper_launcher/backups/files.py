"""What a lab keeps outside its database, and how that goes into a backup and comes out of one."""

import os
import shutil
import sqlite3
import zipfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from bedkeeper_common.durable_files import sync_folder, writing_durably
from bedkeeper_launcher.backups.archive import FILES, new_member
from bedkeeper_launcher.plan import folders_set_elsewhere
from bedkeeper_launcher.state import StateDirectory

# In each folder that is restored, since any of them may be on a disk of its own.
_UNPACKED = ".restoring"
# The demo's gateways make these folders again, and a database's copy includes its log.
_DEMO_SCRATCH = ("packages", "work")
_SQLITE_LOGS = ("-wal", "-shm", "-journal")
_SQLITE_HEADER = b"SQLite format 3\0"


class LabFiles:
    def __init__(self, state: StateDirectory) -> None:
        self._state = state
        # The shell that takes a backup may lack the hub's settings.
        elsewhere = state.last_folders() | folders_set_elsewhere()
        self.folders = {name: elsewhere.get(name, state.path / name) for name in ("secrets", "job-files")}
        self._demo = (state.demo_bed, state.demo_agent, state.demo_instruments, state.demo_manifests)

    def pack(self, archive: zipfile.ZipFile) -> None:
        """Call it after the dump, so that every job in the dump has its files."""
        for name, folder in self.folders.items():
            _pack(archive, folder, FILES + name, is_demo=False)
        _pack(archive, self._state.ports, FILES + self._state.ports.name, is_demo=False)
        for path in self._demo:
            _pack(archive, path, FILES + path.name, is_demo=True)

    @contextmanager
    def unpacked(self, archive: zipfile.ZipFile) -> Iterator[None]:
        """The files wait beside their places, so that a full disk shows before anything is replaced."""
        self._remove_unpacked()
        try:
            for member in archive.infolist():
                if member.filename.startswith(FILES) and (path := self._waiting_place(member.filename)):
                    _make_folder(path if member.is_dir() else path.parent)
                    if not member.is_dir():
                        with archive.open(member) as source, writing_durably(path) as file:
                            shutil.copyfileobj(source, file)
            yield
        finally:
            self._remove_unpacked()

    def put_in_place(self) -> None:
        """Keys and jobs' files that the backup lacks stay. The demo's journals go, as a mixture would be corrupt."""
        for path in self._demo:
            shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
        for folder in (self._state.path, *self.folders.values()):
            if (folder / _UNPACKED).exists():
                _merge(folder / _UNPACKED, folder)

    def _waiting_place(self, member: str) -> Path | None:
        top, _, rest = member.removeprefix(FILES).partition("/")
        if top in self.folders:
            return self.folders[top] / _UNPACKED / rest
        is_known = self._state.path / top in (*self._demo, self._state.ports)
        return self._state.path / _UNPACKED / top / rest if is_known else None

    def _remove_unpacked(self) -> None:
        for folder in (self._state.path, *self.folders.values()):
            with suppress(FileNotFoundError):
                shutil.rmtree(folder / _UNPACKED)


def _pack(archive: zipfile.ZipFile, path: Path, name: str, *, is_demo: bool) -> None:
    if path.name in (_UNPACKED, "lost+found"):
        return
    if is_demo and (path.is_symlink() or path.name in _DEMO_SCRATCH or path.name.endswith(_SQLITE_LOGS)):
        return
    with suppress(FileNotFoundError):  # The hub goes on deleting what is old.
        if path.is_dir():
            # Listed before any is read: a job's index appears only once its contents are whole.
            children = sorted(path.iterdir())
            archive.mkdir(name, 0o700)
            for child in children:
                _pack(archive, child, f"{name}/{child.name}", is_demo=is_demo)
        elif path.is_file():
            with path.open("rb") as file, new_member(archive, name) as member:
                if is_demo and os.pread(file.fileno(), len(_SQLITE_HEADER), 0) == _SQLITE_HEADER:
                    member.write(_sqlite_snapshot(path))
                else:
                    shutil.copyfileobj(file, member)


def _sqlite_snapshot(path: Path) -> bytes:
    with closing(sqlite3.connect(path)) as database:
        database.executescript("BEGIN; SELECT count(*) FROM sqlite_schema")
        return database.serialize()


def _make_folder(path: Path) -> None:
    if not path.is_dir():
        _make_folder(path.parent)
        path.mkdir(0o700)
        sync_folder(path.parent)


def _merge(source: Path, target: Path) -> None:
    for child in list(source.iterdir()):
        if child.is_dir() and (target / child.name).is_dir():
            _merge(child, target / child.name)
        else:
            child.replace(target / child.name)
    sync_folder(target)
