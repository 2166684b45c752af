"""The backup file: a zip archive of `database.dump`, the lab's files under `files/`, and `backup.json`."""

import os
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Literal

from pydantic import AwareDatetime, BaseModel, ValidationError

from bedkeeper_common.launch_error import LaunchError
from bedkeeper_common.migrations import newest_version
from bedkeeper_launcher.postgres.dumps import SCHEMAS

DUMP = "database.dump"
FILES = "files/"
_SUMMARY = "backup.json"
_LARGEST_SUMMARY = 2**16
# All that zipfile raises for bytes that are not as it wrote them.
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, OSError, ValueError, RuntimeError)


class Summary(BaseModel):
    format: Literal[1] = 1
    taken_at: AwareDatetime
    pg_dump_version: int
    schema_versions: dict[str, int]
    # Nothing else in a zip archive shows that its list of members is whole.
    members: int


def new_member(archive: zipfile.ZipFile, name: str) -> IO[bytes]:
    return archive.open(name, "w", force_zip64=True)


def finish(archive: zipfile.ZipFile, summary: Summary) -> None:
    archive.writestr(_SUMMARY, summary.model_dump_json(indent=2))


@contextmanager
def checked(path: Path) -> Iterator[tuple[zipfile.ZipFile, Summary]]:
    """Every byte of every member has been read, and matches its checksum."""
    with path.open("rb") as file, ExitStack() as stack:
        if not b"PK\x03\x04".startswith(os.pread(file.fileno(), 4, 0)):
            raise _foreign(path)
        try:
            archive = stack.enter_context(zipfile.ZipFile(file))
            summary = _summary(archive, path)
            if summary.members != len(set(archive.namelist())) - 1:
                raise zipfile.BadZipFile("some members are missing")
            if damaged := archive.testzip():
                raise zipfile.BadZipFile(f"{damaged} does not match its checksum")
        except _DAMAGE as error:
            raise LaunchError(f"{path} is cut off or damaged ({error}). Nothing was changed.") from error
        yield archive, summary


def _summary(archive: zipfile.ZipFile, path: Path) -> Summary:
    names = archive.namelist()
    if not {DUMP, _SUMMARY} <= set(names) or any({"", ".."} & set(each.rstrip("/").split("/")) for each in names):
        raise _foreign(path)
    newer = LaunchError(f"{path} is from a newer Bedkeeper. Restore it with that release. Nothing was changed.")
    try:
        with archive.open(_SUMMARY) as member:
            summary = Summary.model_validate_json(member.read(_LARGEST_SUMMARY))
    except ValidationError as error:
        raise newer if error.errors()[0]["loc"] == ("format",) else _foreign(path) from error
    for schema, version in summary.schema_versions.items():
        if schema not in SCHEMAS or version > newest_version(f"bedkeeper_{schema}"):
            raise newer
    return summary


def _foreign(path: Path) -> LaunchError:
    return LaunchError(f"{path} is not a file from `bedkeeperd backup`. Nothing was changed.")
