"""Dumps and loads the hub's schemas with PostgreSQL's own programs. Other schemas in the database are left alone."""

import asyncio
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO
from urllib.parse import unquote, urlsplit

import asyncpg
from pydantic import SecretStr

from bedkeeper_common.database import connect
from bedkeeper_common.launch_error import LaunchError
from bedkeeper_common.settings import DatabaseSettings

SCHEMAS = ("dispatch", "identity", "inventory", "leases", "orchestrator")
_SCHEMAS_WITH_TABLES = """
    SELECT n.nspname, bool_or(c.relname = 'schema_version')
    FROM pg_namespace n JOIN pg_class c ON c.relnamespace = n.oid WHERE n.nspname = ANY ($1) GROUP BY n.nspname
"""
_CONNECTED_SERVICES = """
    SELECT DISTINCT application_name FROM pg_stat_activity
    WHERE datname = current_database() AND application_name = ANY ($1) ORDER BY application_name
"""
# pg_restore 17 and newer write this among their first lines, and older servers refuse it.
_NEWER_SETTING = b"\nSET transaction_timeout = 0;"
_HEAD_BYTES = 4096


@dataclass(frozen=True)
class Contents:
    server_version: int
    schema_versions: dict[str, int]
    # Another program's, under a name that the hub uses.
    foreign_schemas: list[str]
    connected_services: list[str]


def settings_for(url: str) -> DatabaseSettings:
    return DatabaseSettings(database_url=SecretStr(url))


def inspect(url: str) -> Contents:
    async def read() -> Contents:
        async with connect(settings_for(url), "launcher") as database, database.reading() as connection:
            schemas = await connection.fetch(_SCHEMAS_WITH_TABLES, SCHEMAS)
            services = await connection.fetch(_CONNECTED_SERVICES, [f"bedkeeper-{name}" for name in SCHEMAS])
            versions = {
                name: await connection.fetchval(f"SELECT version FROM {name}.schema_version")
                for name, is_ours in schemas
                if is_ours
            }
            foreign = [name for name, is_ours in schemas if not is_ours]
            return Contents(connection.get_server_version().major, versions, foreign, [row[0] for row in services])

    try:
        return asyncio.run(read())
    except asyncpg.InsufficientPrivilegeError as error:
        raise LaunchError(f"The database user must have the rights of every service: {error}.") from error


def dump(programs: Path, url: str, into: IO[bytes]) -> None:
    """One snapshot of every schema. It holds up no change but a migration."""
    options = ["--format=custom", *(f"--schema={name}" for name in SCHEMAS)]
    with _running(programs / "pg_dump", options, url) as (_, output):
        shutil.copyfileobj(output, into)


def load(programs: Path, url: str, source: IO[bytes], *, then: str = "") -> None:
    """Replace the hub's schemas and run the statements `then`, in one transaction."""
    psql = ["--no-psqlrc", "--quiet", "--set=ON_ERROR_STOP=1", "--set=VERBOSITY=terse", f"--output={os.devnull}"]
    with _running(programs / "psql", psql, url) as (statements, _):
        begin = "BEGIN; SET client_min_messages = error; SET synchronous_commit = on;"
        statements.write(f"{begin} DROP SCHEMA IF EXISTS {', '.join(SCHEMAS)} CASCADE;\n".encode())
        options = ["--no-owner", "--no-privileges", "--no-tablespaces", "--file=-"]
        with ThreadPoolExecutor(1) as thread, _running(programs / "pg_restore", options) as (archive, script):
            feeding = thread.submit(_feed, source, archive)
            statements.write(script.read(_HEAD_BYTES).replace(_NEWER_SETTING, b"", 1))
            shutil.copyfileobj(script, statements)
            feeding.result()
        # Not psql's --single-transaction, which would commit a script that was cut short.
        statements.write(f"{then}\nCOMMIT;\n".encode())


def _feed(source: IO[bytes], pipe: IO[bytes]) -> None:
    with suppress(BrokenPipeError), pipe:  # Its reader's exit code says why.
        shutil.copyfileobj(source, pipe)


@contextmanager
def _running(program: Path, options: Sequence[str], url: str = "") -> Iterator[tuple[IO[bytes], IO[bytes]]]:
    """Gives its input and its output. It must have succeeded when the block ends."""
    public_url, password = _without_password(url)
    command = [str(program), *options, *(["--no-password", f"--dbname={public_url}"] if url else [])]
    env = {"PGCONNECT_TIMEOUT": "10", **os.environ, **({"PGPASSWORD": password} if password else {})}
    with tempfile.TemporaryFile() as errors:
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors, env=env)
        assert process.stdin
        assert process.stdout
        try:
            with process:
                try:
                    yield process.stdin, process.stdout
                except BrokenPipeError:
                    raise
                except BaseException:
                    process.kill()
                    with suppress(BrokenPipeError):  # Closing flushes, and that error would hide this one.
                        process.stdin.close()
                    raise
        except BrokenPipeError:
            # It has failed, or else the program that its output goes to has.
            if not os.fstat(errors.fileno()).st_size:
                raise
        if process.wait():
            errors.seek(0)
            raise LaunchError(f"{program.name} failed: {errors.read(2000).decode(errors='replace').strip()}")


def _without_password(url: str) -> tuple[str, str]:
    """Every user of a machine can read a command line."""
    parts = urlsplit(url)
    login, at, hosts = parts.netloc.rpartition("@")
    user, _, password = login.partition(":")
    query = []
    for pair in parts.query.split("&"):
        if pair.startswith("password="):
            password = password or pair.removeprefix("password=")
        else:
            query.append(pair)
    return f"{parts.scheme}://{user}{at}{hosts}{parts.path}?{'&'.join(query)}".removesuffix("?"), unquote(password)
