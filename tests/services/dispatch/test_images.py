"""How the hub stores images, and when it deletes them."""

import hashlib
import os

import pytest

from bedkeeper import errors
from bedkeeper.api.dispatch.v1.dispatch_service_pb2 import PutImagePartRequest
from bedkeeper.contract.images import IMAGE_PART_BYTES, MAX_IMAGE_BYTES
from bedkeeper.resources.images import upload_image
from bedkeeper_common.callers import Service
from bedkeeper_common.cleaning import run_chore
from bedkeeper_common.database import connect
from bedkeeper_common.migrations import migrate
from bedkeeper_common.settings import DatabaseSettings
from bedkeeper_dispatch.images import ImageFolder

CONTENT = b"a" * IMAGE_PART_BYTES + b"end"
DIGEST = hashlib.sha256(CONTENT).hexdigest()


def part(offset, **changes):
    fields = {"digest": DIGEST, "size": len(CONTENT), "content": CONTENT[offset : offset + IMAGE_PART_BYTES]}
    return PutImagePartRequest(offset=offset, **fields | changes)


def test_only_a_whole_image_is_stored_and_only_for_its_owner(tmp_path):
    images = ImageFolder(tmp_path)
    with pytest.raises(errors.InvalidArgument, match="in order"):
        images.put_part("alice", part(IMAGE_PART_BYTES))
    with pytest.raises(errors.InvalidArgument, match="SHA-256"):
        images.put_part("alice", part(0, digest="../other"))
    assert not images.put_part("alice", part(0))
    with pytest.raises(errors.InvalidArgument, match="damaged on its way to the hub"):
        images.put_part("alice", part(IMAGE_PART_BYTES, content=b"END"))
    assert images.stored_bytes("alice") == 0

    assert [images.put_part("alice", part(at)) for at in (0, 0, IMAGE_PART_BYTES)] == [False, False, True]
    assert [images.renew(owner, DIGEST) for owner in ("alice", "bob")] == [len(CONTENT), 0]
    with pytest.raises(errors.InvalidArgument, match="BEDKEEPER_JOB_FILES"):
        ImageFolder(None).renew("alice", DIGEST)


def test_a_file_that_is_no_image_is_refused_before_it_is_read(tmp_path):
    (tmp_path / "empty").touch()
    with (tmp_path / "huge").open("wb") as sparse:
        sparse.truncate(MAX_IMAGE_BYTES + 1)
    for name, words in {"huge": "over 16 GiB", "empty": "is empty", "gone": "No such file", ".": "plain file"}.items():
        with pytest.raises(errors.BedkeeperError, match=words):
            upload_image(None, tmp_path / name)


@pytest.fixture
async def hub_database(database_url):
    async with connect(DatabaseSettings(database_url=database_url), Service.DISPATCH) as database:
        await migrate(database, "bedkeeper_dispatch")
        yield database


async def test_an_image_is_deleted_a_day_after_its_last_use_unless_a_job_still_needs_it(hub_database, tmp_path):
    images, digests = ImageFolder(tmp_path), {}
    for name in (b"old", b"needed", b"fresh"):
        digests[name] = hashlib.sha256(name).hexdigest()
        images.put_part("alice", part(0, digest=digests[name], size=len(name), content=name))
    images.put_part("alice", part(0))
    for path in tmp_path.glob("images/*/*"):
        os.utime(path, (0, 0))
    images.renew("alice", digests[b"fresh"])
    async with hub_database.writing() as connection:
        await connection.execute(
            "INSERT INTO dispatch.jobs (job_id, request_digest, record, owner, bed, bundle_digest, is_open, "
            "needs_driver) VALUES (gen_random_uuid(), '', $1, 'alice', '', '', true, false)",
            digests[b"needed"].encode(),
        )
    assert await run_chore(lambda: images.delete_unused(hub_database)) == 2
    assert {path.read_bytes() for path in tmp_path.glob("images/*/*")} == {b"needed", b"fresh"}
