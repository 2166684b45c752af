"""`bedkeeperd backup` and `bedkeeperd restore`. Each gives the words to print."""

import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from pathlib import Path

from bedkeeper_common.durable_files import sync_folder, write_durably, writing_durably
from bedkeeper_common.launch_error import LaunchError
from bedkeeper_common.ports import Ports
from bedkeeper_launcher.backups.archive import DUMP, Summary, checked, finish, new_member
from bedkeeper_launcher.backups.files import LabFiles
from bedkeeper_launcher.plan import folders_set_elsewhere
from bedkeeper_launcher.postgres import dumps
from bedkeeper_launcher.postgres.cluster import Cluster, data_folder
from bedkeeper_launcher.postgres.programs import find_clients, newest_programs
from bedkeeper_launcher.state import StateDirectory
from bedkeeper_launcher.tokens import database_of
from bedkeeper_leases.closing import MARK_AS_RESTORED


def back_up(path: Path, folder: Path, database_url: str | None) -> str:
    state = StateDirectory(folder)
    with _explaining("No backup was written"):
        state.require_whole()
        files = LabFiles(state)
        if database_url and not state.ports.exists() and "job-files" not in folders_set_elsewhere():
            raise LaunchError(
                f"No hub has run in {folder}, so the backup would lack the jobs' files. "
                "Give the hub's --state, or set BEDKEEPER_JOB_FILES and BEDKEEPER_SECRETS."
            )
        if path.exists() and not path.is_file():
            raise LaunchError(f"{path} is not a regular file.")
        if not path.resolve().parent.is_dir():
            raise LaunchError(f"There is no folder {path.resolve().parent} to write the backup in.")
        if any(path.resolve().is_relative_to(each.resolve()) for each in (folder, *files.folders.values())):
            raise LaunchError(f"{path} is among the lab's own files, and would be lost with them. Put it elsewhere.")
        with writing_durably(path.resolve()) as file, zipfile.ZipFile(file, "w") as archive:
            with database_of(folder, database_url) as url:
                taken_at, contents = datetime.now(UTC), dumps.inspect(url)
                _refuse_foreign_schemas(contents)
                if not contents.schema_versions:
                    raise LaunchError("The database holds no lab. Check the database URL.")
                version, programs = find_clients(contents.server_version)
                with new_member(archive, DUMP) as member:
                    dumps.dump(programs, url, member)
            files.pack(archive)
            versions, count = contents.schema_versions, len(archive.infolist())
            finish(
                archive, Summary(taken_at=taken_at, pg_dump_version=version, schema_versions=versions, members=count)
            )
        size = f"{path.stat().st_size / 1e6:,.1f} MB"
    return f"Wrote {path} ({size}), with {_named(files)}. Guard it as you would an admin's token."


def restore_backup(path: Path, folder: Path, database_url: str | None, *, replace: bool) -> str:
    state = StateDirectory(folder)
    with _explaining("The restore failed"), ExitStack() as stack:
        state.require_own()
        archive, summary = stack.enter_context(checked(path))
        _, clients = find_clients(summary.pg_dump_version)
        cluster = None
        if not database_url:
            _, programs = newest_programs()
            cluster = Cluster(folder, state.log("postgres"), programs=programs)
        stack.enter_context(state.owned())
        _refuse_to_destroy(state, database_url, replace=replace)
        files = LabFiles(state)
        stack.enter_context(files.unpacked(archive))
        with archive.open(DUMP) as dump:
            if cluster:
                with Ports() as ports, cluster.replacing(programs, ports.any()) as url:
                    dumps.load(clients, url, dump, then=MARK_AS_RESTORED)
                    write_durably(state.unfinished_restore, "")
            elif database_url:
                was_unfinished = state.unfinished_restore.exists()
                write_durably(state.unfinished_restore, "")
                try:
                    dumps.load(clients, database_url, dump, then=MARK_AS_RESTORED)
                except LaunchError:
                    if not was_unfinished:  # It was rolled back.
                        state.unfinished_restore.unlink()
                    raise
        files.put_in_place()
        state.admin_env.unlink(missing_ok=True)
        state.unfinished_restore.unlink()
        sync_folder(folder)
    return (
        f"Restored the lab as of {summary.taken_at.astimezone(UTC):%Y-%m-%d %H:%M} UTC, with {_named(files)}.\n"
        "The lab is closed. Make sure that the old hub is stopped, start this one, and see `bedkeeper lab status`."
    )


def _refuse_to_destroy(state: StateDirectory, database_url: str | None, *, replace: bool) -> None:
    # A lab whose database is elsewhere still has its keys here.
    has_lab = data_folder(state.path) or state.ports.exists()
    where = str(state.path) if has_lab else ""
    if database_url:
        contents = dumps.inspect(database_url)
        if contents.connected_services:
            raise LaunchError(f"A hub is using the database ({', '.join(contents.connected_services)}). Stop it first.")
        _refuse_foreign_schemas(contents)
        where = "The database" if contents.schema_versions else where
    if where and not replace:
        raise LaunchError(f"{where} holds a lab already. Back that up, and add --replace to destroy it.")


def _refuse_foreign_schemas(contents: dumps.Contents) -> None:
    if names := ", ".join(contents.foreign_schemas):
        raise LaunchError(f"In this database, the schema {names} is another program's. Check the database URL.")


def _named(files: LabFiles) -> str:
    return f"the jobs' files in {files.folders['job-files']} and the gateways' keys in {files.folders['secrets']}"


@contextmanager
def _explaining(outcome: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise LaunchError(f"{outcome}: {error}.") from error
