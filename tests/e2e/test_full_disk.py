"""A full disk is named as the cause, and nothing is lost. The disks are small, real ones."""

import errno
import subprocess
from contextlib import contextmanager

import pytest

from bedkeeper import errors
from bedkeeper_common.database import connect
from bedkeeper_common.ports import Ports
from bedkeeper_common.settings import DatabaseSettings
from bedkeeper_launcher.postgres.cluster import Cluster
from tests.support.booking import LAB
from tests.support.lab import Lab, run
from tests.support.postgres import reachable_folder
from tests.support.waiting import wait_until


@contextmanager
def disk(size):
    with reachable_folder() as folder:
        if subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size},mode=711", "tmpfs", folder]).returncode:
            pytest.skip("This user may not mount a file system.")
        try:
            yield folder
        finally:
            subprocess.run(["umount", "--lazy", folder], check=True)


def fill(folder):
    with (folder / "ballast").open("wb", buffering=0) as file:
        try:
            while True:
                file.write(bytes(1024 * 1024))
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise


@pytest.mark.parametrize("room", ["none", "too little for a database"])
def test_a_start_on_a_full_disk_says_so(room):
    with disk("4m") as folder:
        if room == "none":
            fill(folder)
        done = run("bedkeeperd", "up", "--state", folder / "state", "--port", "0")
    assert done.returncode == 1
    assert done.stderr.startswith(f"bedkeeperd: The disk that holds {folder}/state is full"), done.stderr


def test_a_lab_whose_disk_fills_says_so_to_all_and_goes_on_once_there_is_room(tmp_path):
    with disk("128m") as folder:
        lab = Lab(folder / "state", [], {})
        lab._output = tmp_path / "output"
        try:
            lab.start()
            with lab.admin.client(retry_for="0s") as client:
                client.documents.put("beds", LAB)
                booking = client.book("bed-a")
                fill(folder)
                with pytest.raises(errors.Unavailable, match="The database's disk is full, and nothing was changed"):
                    client.documents.put("notes", b"".join(b"%x" % hash(str(n)) for n in range(10_000)))
                wait_until(lambda: f"The disk that holds {lab.state} is full" in lab.output)
                (folder / "ballast").unlink()
                lab.await_recovery()
                client.documents.put("notes", b"There is room.")
                assert [lease.lease_id for lease in client.leases.live()] == [booking.lease_id]
        finally:
            lab.stop()


async def test_a_database_that_stops_for_want_of_room_for_its_log_is_named_to_later_callers_too(tmp_path):
    with disk("128m") as folder, Ports() as ports:
        cluster = Cluster(folder, tmp_path / "postgres.log", {"fsync": "off", "restart_after_crash": "off"})
        cluster.start(port := ports.any())
        try:
            async with connect(DatabaseSettings(database_url=cluster.url(port)), "shop") as database:
                fill(folder)
                with pytest.raises(errors.OutcomeUnknown, match="The database's disk is full"):
                    async with database.writing() as connection:
                        await connection.execute("SELECT pg_logical_emit_message(true, '', repeat('x', 40000000))")
                wait_until(lambda: not cluster.running)
                with pytest.raises(errors.Unavailable, match="The database's disk is full"):
                    async with database.reading() as connection:
                        await connection.execute("SELECT 1")
        finally:
            cluster.stop()
