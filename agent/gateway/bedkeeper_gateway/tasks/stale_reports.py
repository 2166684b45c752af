"""Tells a report that this run made from one that it only copied or moved into place."""

import hashlib
import os
import stat
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from bedkeeper_common.durable_files import write_durably

_REMEMBERED = 1000


@dataclass(frozen=True)
class Origins:
    """Where a report could come from, other than this run."""

    started_at: float
    bundle: Path
    # The digests of this bed's latest reports, one to a line. Only the run that has the bed's lock uses it.
    earlier_reports: Path

    def why_stale(self, report: Path, *, is_dated: bool) -> str:
        """Or empty. Remembers a dated report; without a date, two runs may well write the same bytes."""
        if report.stat().st_mtime < self.started_at:
            return "The report was written before this run began."
        digest = _digest(report)
        if shipped := self._shipped_copy(report.stat().st_size, digest):
            return f"The report is a copy of {shipped}, which came in the bundle."
        if is_dated:
            earlier = self.earlier_reports.read_text().split() if self.earlier_reports.exists() else []
            if digest in earlier:
                return "The report is an earlier run's: it has the same bytes, and so the same timestamp."
            write_durably(self.earlier_reports, "\n".join([*earlier, digest][-_REMEMBERED:]))
        return ""

    def _shipped_copy(self, size: int, digest: str) -> Path | None:
        # The command could have put a link in the folder's place.
        for folder, _, names in () if self.bundle.is_symlink() else os.walk(self.bundle):
            for name in names:
                with suppress(OSError):
                    found = (path := Path(folder, name)).lstat()
                    is_untouched = stat.S_ISREG(found.st_mode) and found.st_mtime < self.started_at
                    if is_untouched and found.st_size == size and _digest(path) == digest:
                        return path.relative_to(self.bundle)
        return None


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
