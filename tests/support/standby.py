"""A real standby of a private cluster, which streams from it and can be promoted."""

import os
import shutil
import subprocess
from pathlib import Path

from bedkeeper_launcher.postgres.cluster import Cluster
from bedkeeper_launcher.postgres.programs import find_programs
from tests.support.postgres import query
from tests.support.waiting import wait_until


def start_standby(primary_folder, primary_url, folder, port, settings=None):
    """Copies the primary into `folder`, which must not exist yet, and follows it from there."""
    folder.mkdir(0o711)
    data, password = folder / "postgres", shutil.copy(primary_folder / "postgres-password", folder)
    options = ["--write-recovery-conf", "--checkpoint=fast", "--no-sync"]
    subprocess.run([find_programs() / "pg_basebackup", "-d", primary_url, "-D", data, *options], check=True)
    owner = (primary_folder / "postgres").stat()
    for path in (Path(password), data, *data.rglob("*")):
        os.chown(path, owner.st_uid, owner.st_gid)
    standby = Cluster(folder, folder / "postgres.log", settings)
    standby.start(port)
    return standby


def await_replay(primary_url, standby_url):
    [(written,)] = query(primary_url, "SELECT pg_current_wal_lsn()")
    wait_until(lambda: query(standby_url, "SELECT pg_last_wal_replay_lsn() >= $1", written)[0][0], "the standby")


def promote(standby_url):
    assert query(standby_url, "SELECT pg_promote()")[0][0]
