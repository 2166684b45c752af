"""The real PostgreSQL server that tests share: one named by a URL, a container, or a private cluster."""

import asyncio
import hashlib
import hmac
import os
import secrets
import subprocess
import sys
import tempfile
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import asyncpg

from bedkeeper_launcher.postgres.cluster import Cluster

URL_SETTING = "BEDKEEPER_TEST_DATABASE_URL"
_IMAGE = "postgres:15"
# No test cuts this server's power, and races open many connections.
_SETTINGS = {"fsync": "off", "max_connections": "300", "full_page_writes": "off", "autovacuum": "off"}


class Postgres:
    def __init__(self, url):
        self.url = url
        self._databases = set()

    def new_database(self, like="/template0"):
        """The URL of a new database, empty or a copy of another. It lasts until it is dropped or the session ends."""
        name = f"bedkeeper_test_{secrets.token_hex(6)}"
        query(self.url, f"CREATE DATABASE {name} TEMPLATE {urlsplit(like).path[1:]} STRATEGY FILE_COPY")
        url = urlsplit(self.url)._replace(path=f"/{name}").geturl()
        self._databases.add(url)
        return url

    def drop_database(self, url):
        query(self.url, f"DROP DATABASE {urlsplit(url).path[1:]} WITH (FORCE)")
        self._databases.remove(url)

    def close(self):
        for url in list(self._databases):
            self.drop_database(url)


def query(url, sql, *arguments):
    """The rows of one statement. It blocks, and works with or without a running event loop."""

    async def fetch():
        connection = await asyncpg.connect(url)
        try:
            return await connection.fetch(sql, *arguments)
        finally:
            await connection.close()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, fetch()).result()


@contextmanager
def reachable_folder():
    """A temporary folder that PostgreSQL's user can enter when tests run as root, which `tmp_path` is not."""
    with tempfile.TemporaryDirectory(prefix="bedkeeper-test-") as name:
        Path(name).chmod(0o711)
        yield Path(name).resolve()


@contextmanager
def running_postgres():
    if url := os.environ.get(URL_SETTING):
        with closing(Postgres(url)) as postgres:
            yield postgres
    else:
        with _container() if _docker_answers() else _private_cluster() as url:
            yield Postgres(url)


def _docker_answers():
    # In a process of its own: the client leaks its socket when no engine answers, and warnings fail tests.
    ping = [sys.executable, "-c", "import docker; docker.from_env(timeout=5).ping()"]
    return subprocess.run(ping, capture_output=True).returncode == 0


@contextmanager
def _container():
    from testcontainers.community.postgres import PostgresContainer

    container = PostgresContainer(_IMAGE, password=secrets.token_hex(16), driver=None)
    with container.with_command([f"--{name}={value}" for name, value in _SETTINGS.items()]):
        yield container.get_connection_url()


@contextmanager
def _private_cluster():
    with reachable_folder() as folder, Cluster(folder, folder / "postgres.log", _SETTINGS).started() as url:
        hasten_logins(url)
        yield url


def hasten_logins(url):
    """SCRAM's 4,096 rounds guard a password that can be guessed. This one is random, and tests log in often."""
    salt, parts = secrets.token_bytes(16), urlsplit(url)
    salted = hashlib.pbkdf2_hmac("sha256", parts.password.encode(), salt, 1)
    stored = hashlib.sha256(hmac.digest(salted, b"Client Key", "sha256")).digest()
    encoded = [b64encode(each).decode() for each in (salt, stored, hmac.digest(salted, b"Server Key", "sha256"))]
    query(url, "ALTER ROLE {} PASSWORD 'SCRAM-SHA-256$1:{}${}:{}'".format(parts.username, *encoded))
