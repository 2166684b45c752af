import asyncio
from importlib.resources import files

import pytest

from bedkeeper.errors import Unavailable
from bedkeeper_common.database import connect
from bedkeeper_common.migrations import migrate
from bedkeeper_common.settings import DatabaseSettings
from tests.support.postgres import query
from tests.support.tools import ROOT


@pytest.fixture
async def database(database_url):
    async with connect(DatabaseSettings(database_url=database_url), "shop") as database:
        yield database


def release(folder, *migrations):
    (folder / "migrations").mkdir(parents=True)
    for number, sql in enumerate(["CREATE TABLE shop.items (name text)", *migrations], 1):
        (folder / "migrations" / f"{number:04}_step.sql").write_text(sql)
    return folder


async def test_replicas_that_start_together_apply_each_migration_once(database, database_url, tmp_path):
    folder = release(tmp_path, "INSERT INTO shop.items VALUES ('one')")
    await asyncio.gather(*(migrate(database, folder) for _ in range(6)))
    assert len(query(database_url, "SELECT name FROM shop.items")) == 1


async def test_an_older_release_refuses_a_newer_schema(database, tmp_path):
    await migrate(database, release(tmp_path / "new", "SELECT 1"))
    with pytest.raises(Unavailable, match="Run a newer Bedkeeper"):
        await migrate(database, release(tmp_path / "old"))


async def test_a_failed_upgrade_changes_nothing(database, database_url, tmp_path):
    await migrate(database, release(tmp_path / "old"))
    with pytest.raises(Exception, match="division by zero"):
        await migrate(database, release(tmp_path / "new", "INSERT INTO shop.items VALUES ('one')", "SELECT 1 / 0"))
    assert query(database_url, "SELECT name FROM shop.items") == []


async def test_what_each_first_schema_stored_is_there_after_the_upgrade(database_url, tmp_path):
    rows = {
        "identity": "signing_keys (key_id, private_key) VALUES ('k', 'a')",
        "leases": "keys (key, token) VALUES ('lock/a', 7)",
        "orchestrator": "runs (run_id, owner, workflow, digest, record) VALUES (gen_random_uuid(), 'a', 'w', 'd', '')",
    }
    for schema, row in rows.items():
        first = min((files(f"bedkeeper_{schema}") / "migrations").iterdir(), key=lambda file: file.name)
        (tmp_path / schema / "migrations").mkdir(parents=True)
        (tmp_path / schema / "migrations" / first.name).write_text(first.read_text())
        read = f"SELECT jsonb_strip_nulls(to_jsonb(t)) FROM {schema}.{row.split()[0]} t"
        async with connect(DatabaseSettings(database_url=database_url), schema) as database:
            await migrate(database, tmp_path / schema)
            query(database_url, f"INSERT INTO {schema}.{row}")
            [before] = query(database_url, read)
            await migrate(database, f"bedkeeper_{schema}")
        assert query(database_url, read) == [before]
        assert query(database_url, f"SELECT version FROM {schema}.schema_version")[0][0] > 1


def test_no_two_migrations_of_a_service_share_a_number():
    numbers = [(file.parent, file.name.partition("_")[0]) for file in ROOT.glob("services/*/*/migrations/*.sql")]
    assert len(set(numbers)) == len(numbers) > 0


def test_each_services_migrations_are_numbered_with_no_gap_or_repeat():
    folders = list(ROOT.glob("services/*/*/migrations"))
    assert folders
    for folder in folders:
        numbers = sorted(int(file.name[:4]) for file in folder.glob("*.sql"))
        assert numbers == list(range(1, len(numbers) + 1)), folder
