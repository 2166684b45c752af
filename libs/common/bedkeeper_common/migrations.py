"""Brings a service's schema up to date from the SQL files in its package.

`migrations/NNNN_name.sql` files run once each, in order, and are frozen once released. `functions/*.sql` files hold
all of the schema's functions and composite types, which are dropped and made again whenever any file changes. A release
that changes one also adds a migration, if only a comment, so that an older replica refuses to start and cannot put the
old function back.
"""

import hashlib
from importlib.resources import files
from importlib.resources.abc import Traversable

import asyncpg

from bedkeeper.errors import Unavailable
from bedkeeper_common.database import Connection, Database

_OLDEST_POSTGRESQL = 15
_LOCK_SCHEMA = "SELECT pg_advisory_xact_lock(hashtextextended('bedkeeper migrations of ' || $1, 0))"
_SCHEMA_EXISTS = "SELECT to_regnamespace($1) IS NOT NULL"
_DROP_STATEMENTS = """
    SELECT 'DROP FUNCTION ' || string_agg(p.oid::regprocedure::text, ', ') FROM pg_proc p
    WHERE p.pronamespace = $1::text::regnamespace
    UNION ALL
    SELECT 'DROP TYPE ' || string_agg(c.oid::regclass::text, ', ') FROM pg_class c
    WHERE c.relnamespace = $1::text::regnamespace AND c.relkind = 'c'
"""


async def migrate(database: Database, package: str | Traversable) -> None:
    """Apply what is missing in one transaction, under a lock, so that replicas may start together."""
    folder = files(package) if isinstance(package, str) else package
    try:
        async with database.writing() as connection, connection.transaction(isolation="read_committed"):
            await _apply(connection, database.schema, folder)
    except asyncpg.InsufficientPrivilegeError as error:
        raise Unavailable(f"The database user may not set up the {database.schema} schema: {error}.") from error


async def _apply(connection: Connection, schema: str, folder: Traversable) -> None:
    if (major := connection.get_server_version().major) < _OLDEST_POSTGRESQL:
        raise Unavailable(f"The database is PostgreSQL {major}. Bedkeeper needs {_OLDEST_POSTGRESQL} or newer.")
    migrations = _migrations(folder)
    functions = "\n".join(_read(folder / "functions").values())
    functions_digest = hashlib.sha256(functions.encode()).hexdigest()

    await connection.execute(_LOCK_SCHEMA, schema)
    # IF NOT EXISTS would still need the right to create schemas, which a role that owns just this one lacks.
    if not await connection.fetchval(_SCHEMA_EXISTS, schema):
        await connection.execute(f"CREATE SCHEMA {schema}")
    await connection.execute(f"""
        CREATE TABLE IF NOT EXISTS {schema}.schema_version (version int NOT NULL, functions_digest text NOT NULL);
        INSERT INTO {schema}.schema_version SELECT 0, '' WHERE NOT EXISTS (SELECT FROM {schema}.schema_version)
    """)
    [(version, applied_digest)] = await connection.fetch(
        f"SELECT version, functions_digest FROM {schema}.schema_version"
    )
    newest = max(migrations)
    if version > newest:
        raise Unavailable(
            f"The {schema} schema is at version {version}, and this release knows only {newest}. Run a newer Bedkeeper."
        )
    for number in range(version + 1, newest + 1):
        # asyncpg fails on a script with no statement, and a migration may be only a comment.
        await connection.execute(f"{migrations[number]}\n;SELECT")
    if functions and (version, applied_digest) != (newest, functions_digest):
        drops = [row[0] for row in await connection.fetch(_DROP_STATEMENTS, schema) if row[0]]
        # Unchecked, a function may call one from a later file, and name an enum value that this transaction has added.
        await connection.execute(";".join([*drops, "SET LOCAL check_function_bodies = off", functions]))
    await connection.execute(
        f"UPDATE {schema}.schema_version SET version = $1, functions_digest = $2", newest, functions_digest
    )


def newest_version(package: str) -> int:
    return max(_migrations(files(package)))


def _migrations(folder: Traversable) -> dict[int, str]:
    return {int(name.partition("_")[0]): sql for name, sql in _read(folder / "migrations").items()}


def _read(folder: Traversable) -> dict[str, str]:
    found = sorted(folder.iterdir(), key=lambda file: file.name) if folder.is_dir() else []
    return {file.name: file.read_text(encoding="utf-8") for file in found if file.name.endswith(".sql")}
