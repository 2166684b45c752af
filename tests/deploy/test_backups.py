"""`bedkeeperd backup`, `restore` and `upgrade-postgres`."""

import asyncio
import json
import os
import stat
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from bedkeeper import errors
from bedkeeper_common.callers import Service
from bedkeeper_common.launch_error import LaunchError
from bedkeeper_launcher import demo, hub, plan
from bedkeeper_launcher.backups.commands import back_up, restore_backup
from bedkeeper_launcher.backups.files import LabFiles
from bedkeeper_launcher.postgres import dumps
from bedkeeper_launcher.postgres.cluster import Cluster, data_version
from bedkeeper_launcher.postgres.programs import SETTING, find_clients, find_programs, installed
from bedkeeper_launcher.postgres.upgrading import upgrade_cluster
from bedkeeper_launcher.state import StateDirectory
from tests.support.hub import running_hub
from tests.support.lab import Lab, run, running_lab
from tests.support.leasing import acquire
from tests.support.postgres import query, reachable_folder
from tests.support.tools import ROOT, lacking

pytestmark = pytest.mark.whole_lab


@pytest.fixture
def newer():
    """The programs of PostgreSQL 18."""
    prefix = Path("/opt/bedkeeper") if os.geteuid() == 0 else ROOT / ".tools"
    programs, [(usual, _)] = prefix / "postgresql-18/bin", installed([find_programs()])
    return programs if programs.exists() and usual < 18 else lacking("PostgreSQL 18 beside an older one")


def files_in(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


async def lease_one(url, key):
    async with running_hub(url, Service.LEASES) as lab:
        return await acquire(lab.admin, key)


async def closure_and_keys(url):
    async with running_hub(url, Service.LEASES) as lab:
        leases = (await lab.admin.leases.ListLeases()).leases
        return (await lab.admin.leases.ListKeys()).closure.freeze.reason, [key for each in leases for key in each.keys]


@pytest.mark.long
def test_a_live_labs_backup_runs_in_another_folder_on_a_newer_postgres(newer, tmp_path):
    file, suite = tmp_path / "lab.backup", Path(demo.__file__).with_name("suite")
    with running_lab("--demo") as old, reachable_folder() as folder:
        job = old.admin.json("job", "submit", suite, "bed-a")
        booking, alice = old.admin.json("book", "bed-b"), old.user("alice")
        (old.state / "secrets/gateway").write_text("key")
        with pytest.raises(LaunchError, match="There is no folder"):
            back_up(tmp_path / "unmounted/lab.backup", old.state, None)
        done = run("bedkeeperd", "backup", file, "--state", old.state)
        assert done.returncode == 0, done.stderr
        assert (list(tmp_path.iterdir()), stat.S_IMODE(file.stat().st_mode)) == ([file], 0o600)
        with pytest.raises(LaunchError, match="Another bedkeeperd is using"):
            restore_backup(file, old.state, None, replace=True)
        old.stop()
        with pytest.raises(LaunchError, match=r"holds a lab already.*--replace"):
            restore_backup(file, old.state, None, replace=False)

        new = Lab(folder / "state", ["--demo"], {SETTING: str(newer)})
        done = run("bedkeeperd", "restore", file, "--state", new.state, env={SETTING: str(newer)})
        assert (done.returncode, data_version(new.state)) == (0, 18), done.stderr
        assert files_in(new.state / "job-files") == files_in(old.state / "job-files") != {}
        assert (new.state / "secrets/gateway").read_text() == "key"
        try:
            new.start()
            assert booking["lease_id"] in new.admin.ok("lease", "list", "--json")
            assert job["job_id"] in new.admin.ok("job", "list", "--json")
            with alice.client() as client, pytest.raises(errors.LeaseUnavailable, match="restored from a backup"):
                client.book("bed-c")
            new.admin.ok("lab", "reopen", "--reason", "nobody is at work")
            new.admin.ok("job", "submit", suite, "bed-a", "--wait", "1m")
        finally:
            new.stop()


@pytest.fixture
def backup(migrated_url, tmp_path):
    """Of a lab on a server of its own, whose jobs' files are outside the state directory."""
    state = StateDirectory(tmp_path / "state")
    with state.owned():
        state.save_ports({})
        state.save_folders({"job-files": tmp_path / "disk"})
    (tmp_path / "disk/images").mkdir(parents=True)
    (tmp_path / "disk/images/one").write_text("an image")
    (state.path / "secrets/gateway").write_text("key")
    asyncio.run(lease_one(migrated_url, "lock/before"))
    back_up(tmp_path / "lab.backup", state.path, migrated_url)
    return tmp_path / "lab.backup"


def rewritten(backup, change):
    with zipfile.ZipFile(backup) as source, zipfile.ZipFile(backup.with_name("other"), "w") as target:
        for name, content in change({name: source.read(name) for name in source.namelist()}).items():
            target.writestr(name, content)
    return backup.with_name("other")


def test_a_bad_file_is_named_and_changes_nothing(backup, tmp_path):
    def refusal(content):
        (bad := tmp_path / "bad").write_bytes(content if isinstance(content, bytes) else content.read_bytes())
        with pytest.raises(LaunchError) as raised:
            restore_backup(bad, tmp_path / "new", None, replace=True)
        assert not (tmp_path / "new").exists()
        return str(raised.value)

    def with_summary(**fields):
        return lambda found: found | {"backup.json": json.dumps(json.loads(found["backup.json"]) | fields)}

    whole = backup.read_bytes()
    for content in (b"", whole[:3], whole[:5000], whole[:-1], whole.replace(b"an image", b"an imagf")):
        assert "cut off or damaged" in refusal(content)
    assert "members are missing" in refusal(rewritten(backup, with_summary(members=99)))
    for content in (b"PGDMP" + whole, rewritten(backup, lambda _: {"a.txt": ""}).read_bytes()):
        assert "is not a file from" in refusal(content)
    assert "is not a file from" in refusal(rewritten(backup, lambda found: found | {"files/secrets/../../x": ""}))
    for fields in ({"format": 2}, {"schema_versions": {"leases": 9999}}):
        assert "newer Bedkeeper" in refusal(rewritten(backup, with_summary(**fields)))


@pytest.mark.new_database
def test_a_restore_to_your_own_server_is_all_or_nothing(backup, migrated_url, database_url, tmp_path, monkeypatch):
    url, state = migrated_url, tmp_path / "state"

    async def restore_under_a_hub():
        async with running_hub(url, Service.LEASES) as lab:
            await acquire(lab.admin, "lock/after")
            with pytest.raises(LaunchError, match="A hub is using the database"):
                await asyncio.to_thread(restore_backup, backup, tmp_path / "elsewhere", url, replace=True)

    asyncio.run(restore_under_a_hub())
    query(url, "CREATE TABLE public.theirs AS SELECT 1")
    query(url, "CREATE TABLE leases.from_a_later_release ()")
    (state / "secrets/gateway").write_text("later")
    (tmp_path / "disk/images/one").unlink()
    with pytest.raises(LaunchError, match="The database holds a lab already"):
        restore_backup(backup, tmp_path / "elsewhere", url, replace=False)
    cut = rewritten(backup, lambda found: found | {"database.dump": found["database.dump"][:-200]})
    with pytest.raises(LaunchError, match="pg_restore failed"):
        restore_backup(cut, state, url, replace=True)
    with monkeypatch.context() as patch:
        patch.setenv("PGOPTIONS", "-c default_transaction_read_only=on")
        with pytest.raises(LaunchError, match=r"psql failed.*read-only"):
            restore_backup(backup, state, url, replace=True)
    reason, keys = asyncio.run(closure_and_keys(url))
    assert (reason, sorted(keys)) == ("", ["lock/after", "lock/before"])
    assert files_in(state / "secrets") == {Path("gateway"): b"later"}
    StateDirectory(state).require_whole()

    with monkeypatch.context() as patch:
        patch.setattr(LabFiles, "put_in_place", sys.exit)
        with pytest.raises(SystemExit):
            restore_backup(backup, state, url, replace=True)
    with pytest.raises(LaunchError, match="was interrupted"), hub.running_hub(plan.Plan(state, database_url=url)):
        pass
    restore_backup(backup, state, url, replace=True)
    reason, keys = asyncio.run(closure_and_keys(url))
    assert ("restored from a backup" in reason, keys) == (True, ["lock/before"])
    assert files_in(tmp_path / "disk") == {Path("images/one"): b"an image"}
    assert (state / "secrets/gateway").read_text() == "key"
    [row] = query(url, "SELECT count(*), to_regclass('leases.from_a_later_release') FROM theirs")
    assert tuple(row) == (1, None)

    earlier = backup.read_bytes()
    for folder, words in ((state, "holds no lab"), (tmp_path / "typo", "would lack the jobs' files")):
        with pytest.raises(LaunchError, match=words):
            back_up(backup, folder, database_url)
    assert (backup.read_bytes(), list(tmp_path.glob(".*"))) == (earlier, [])
    query(database_url, "CREATE SCHEMA inventory CREATE TABLE parts ()")
    with pytest.raises(LaunchError, match="inventory is another program's"):
        restore_backup(backup, state, database_url, replace=True)


def test_statements_that_were_not_yet_sent_do_not_hide_why_a_restore_failed():
    def restore():
        with dumps._running(Path("/bin/sh"), ["-c", "exec <&-"]) as (statements, output):
            statements.write(b"BEGIN;")
            output.read()
            raise LaunchError("pg_restore failed")

    with pytest.raises(LaunchError, match="pg_restore failed"):
        restore()


@pytest.mark.new_database
def test_a_backup_by_newer_programs_goes_back_to_its_older_server(newer, backup, migrated_url, monkeypatch):
    monkeypatch.setenv(SETTING, str(newer))
    back_up(backup, backup.with_name("state"), migrated_url)
    restore_backup(backup, backup.with_name("state"), migrated_url, replace=True)
    assert asyncio.run(closure_and_keys(migrated_url))[1] == ["lock/before"]


def started(folder):
    return Cluster(folder, folder / "log", {"fsync": "off"}).started()


KILLED_BETWEEN_THE_RENAMES = """
import os, pathlib, sys
from bedkeeper_launcher.postgres.upgrading import upgrade_cluster

sys.addaudithook(lambda event, of: event == "os.rename" and str(of[0]).endswith("-next") and os.kill(os.getpid(), 9))
upgrade_cluster(pathlib.Path(sys.argv[1]), pathlib.Path(sys.argv[2]))
"""


@pytest.mark.parametrize("was_restored", [False, True])
def test_a_move_to_a_newer_postgres_survives_a_kill_and_is_not_taken_for_a_restore(newer, monkeypatch, was_restored):
    older = find_programs()
    with reachable_folder() as folder:
        with started(folder) as url:
            asyncio.run(lease_one(url, "lock/a"))
            if was_restored:
                query(url, "UPDATE leases.origin SET storage = 'a dump'")
        with monkeypatch.context() as patch:
            patch.setenv(SETTING, str(newer))
            with pytest.raises(LaunchError, match="bedkeeperd upgrade-postgres"), hub.running_hub(plan.Plan(folder)):
                pass
            with pytest.raises(LaunchError, match="give --old-bin"):
                upgrade_cluster(folder, newer)
            if not was_restored:
                killed = subprocess.run([sys.executable, "-c", KILLED_BETWEEN_THE_RENAMES, folder, older])
                assert (killed.returncode, (folder / "postgres").exists()) == (-9, False)
        if not was_restored:
            with started(folder) as url:
                asyncio.run(lease_one(url, "lock/b"))
        monkeypatch.setenv(SETTING, str(newer))
        assert "to 18" in upgrade_cluster(folder, older)
        assert sorted(path.name for path in folder.glob("postgres*")) == ["postgres", "postgres-password"]
        assert "no newer one" in upgrade_cluster(folder, None)
        with started(folder) as url:
            reason, keys = asyncio.run(closure_and_keys(url))
        assert (bool(reason), sorted(keys)) == (was_restored, ["lock/a"] if was_restored else ["lock/a", "lock/b"])


@pytest.mark.parametrize("find", [find_programs, find_clients])
def test_the_commands_that_install_a_missing_postgresql_name_the_version_that_is_needed(find):
    with pytest.raises(LaunchError, match=r"(?s)install postgresql-99\n.* postgresql=99\n.* postgresql@99\n"):
        find(99)
