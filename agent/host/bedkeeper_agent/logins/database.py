"""The SQLite file of the logins and of the record of their use."""

from pathlib import Path

from bedkeeper_agent.sqlite_file import SqliteFile

_SCHEMA = """
    -- The columns are the fields of issuing.Account.
    CREATE TABLE IF NOT EXISTS accounts (
        username TEXT PRIMARY KEY,
        password TEXT NOT NULL,
        private_key TEXT NOT NULL,
        lease_id TEXT NOT NULL,
        user TEXT NOT NULL,
        token_id TEXT NOT NULL,
        task_id TEXT NOT NULL,
        bed TEXT NOT NULL,
        path TEXT NOT NULL,
        is_console INTEGER NOT NULL,
        transferred_at INTEGER NOT NULL,
        UNIQUE (lease_id, user, token_id, task_id, bed, path, is_console, transferred_at)
    );
    CREATE TABLE IF NOT EXISTS events (
        serial INTEGER PRIMARY KEY AUTOINCREMENT,
        user TEXT NOT NULL,
        -- Counts this user's events.
        number INTEGER NOT NULL,
        at REAL NOT NULL,
        -- Both folded.
        bed TEXT NOT NULL,
        device TEXT NOT NULL,
        -- An encoded SessionEvent.
        event BLOB NOT NULL
    );
    CREATE INDEX IF NOT EXISTS events_by_user ON events (user, number);
    CREATE INDEX IF NOT EXISTS events_by_bed ON events (bed, serial);
    CREATE TRIGGER IF NOT EXISTS event_added AFTER INSERT ON events BEGIN
        DELETE FROM events WHERE user = new.user AND number <= new.number - 50000;
    END;
"""


class LoginDatabase(SqliteFile):
    def __init__(self, state_dir: Path) -> None:
        super().__init__(state_dir / "logins.sqlite", _SCHEMA, "record of logins")
