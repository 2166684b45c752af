"""The built environments, which an agent's beds share.

`KEY/` holds a folder for each try at building, and the link `ready` to the one that finished. A runner holds a lock on
`KEY/`: a shared one while it uses the environment, and an exclusive one to build or remove it.
"""

import fcntl
import os
import shutil
import time
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

from bedkeeper_common.durable_files import sync_folder
from bedkeeper_gateway.state_directory import TRAVERSE_ONLY

# A requirement with no pinned version gets its newer releases at least this often.
LONGEST_LIFE = timedelta(days=7)
MOST_ENVIRONMENTS = 50


class CacheEntry:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._link = folder / "ready"
        self._lock: int | None = None

    def try_to_use(self) -> Path | None:
        """The finished environment, which then stays until this process ends."""
        if self._try_lock(fcntl.LOCK_SH) and self._link.exists():
            os.utime(self.folder)
            return self.folder / self._link.readlink()
        self.unlock()
        return None

    def try_to_own(self) -> bool:
        """Whether this process is now the one to build it. If so, what an earlier try left is gone."""
        if self._try_lock(fcntl.LOCK_EX) and not self._link.exists():
            self._link.unlink(missing_ok=True)
            for left in self.folder.iterdir():
                _remove(left)
            return True
        self.unlock()
        return False

    def publish(self, built: Path) -> None:
        # Or a power cut could leave the link, and empty files behind it.
        for parent, _, names in os.walk(built):
            for path in (Path(parent, name) for name in (*names, ".")):
                if not path.is_symlink() and (path.is_file() or path.is_dir()):
                    with suppress(PermissionError):
                        sync_folder(path)
        self._link.symlink_to(built.name)

    def remove(self) -> None:
        """Unless it is in use."""
        if self._try_lock(fcntl.LOCK_EX):
            self._link.unlink(missing_ok=True)
            _remove(self.folder)
        self.unlock()

    def is_stale(self) -> bool:
        try:
            return time.time() - self._link.lstat().st_mtime > LONGEST_LIFE.total_seconds()
        except FileNotFoundError:
            return True

    def unlock(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
        self._lock = None

    def _try_lock(self, kind: int) -> bool:
        try:
            if self._lock is None:
                for folder in (self.folder.parent, self.folder):
                    folder.mkdir(TRAVERSE_ONLY, exist_ok=True)
                    folder.chmod(TRAVERSE_ONLY)
                self._lock = os.open(self.folder, os.O_RDONLY)
            fcntl.flock(self._lock, kind | fcntl.LOCK_NB)
            # Whoever had the lock may have removed the folder.
            return os.path.samestat(os.fstat(self._lock), self.folder.stat())
        except (BlockingIOError, FileNotFoundError):
            return False


def remove_old_environments(cache: Path) -> None:
    """Those that are too old, unfinished, or the longest unused of too many."""
    last_used = {}
    for folder in cache.glob("*"):
        with suppress(FileNotFoundError):
            last_used[folder] = folder.stat().st_mtime
    for place, folder in enumerate(sorted(last_used, key=last_used.__getitem__, reverse=True)):
        if (entry := CacheEntry(folder)).is_stale() or place >= MOST_ENVIRONMENTS:
            entry.remove()


def _remove(folder: Path) -> None:
    # Its folders are read-only.
    for parent, names, _ in os.walk(folder):
        for path in (Path(parent), *(Path(parent, name) for name in names)):
            if not path.is_symlink():
                with suppress(OSError):
                    path.chmod(0o700)
    shutil.rmtree(folder, ignore_errors=True)
