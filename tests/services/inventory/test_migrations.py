import hashlib
import shutil
from pathlib import Path

import bedkeeper_inventory
from bedkeeper_common.database import connect
from bedkeeper_common.migrations import migrate
from bedkeeper_common.settings import DatabaseSettings
from bedkeeper_inventory.catalog import Catalog
from tests.support.booking import bed, manifest_of
from tests.support.postgres import query

PACKAGE = Path(bedkeeper_inventory.__file__).parent


async def test_an_upgrade_moves_no_bed_to_another_network(database_url, tmp_path):
    def store(version, network):
        content = manifest_of(bed("a", network=network))
        digest = hashlib.sha256(content).hexdigest()
        query(database_url, "INSERT INTO inventory.contents VALUES ($1, $2)", digest, content)
        query(
            database_url, "INSERT INTO inventory.versions VALUES ('beds', $1, $2, 1, 'admin', now())", version, digest
        )
        return digest

    (tmp_path / "migrations").mkdir()
    shutil.copy(PACKAGE / "migrations/0001_create_documents.sql", tmp_path / "migrations")
    async with connect(DatabaseSettings(database_url=database_url), "inventory") as database:
        await migrate(database, tmp_path)
        early = store(1, "rack 1")
        await migrate(database, PACKAGE)
        snapshots = [await Catalog(database).snapshot(each) for each in (early, store(2, "left"))]
    assert [each.manifest.bed("a").network for each in snapshots] == ["", "left"]
