-- Version 1. Times are Unix seconds by the gateway's own time, which never moves back.

CREATE TABLE journal (
    journal_id TEXT NOT NULL,
    latest_time REAL NOT NULL,
    gc_before REAL NOT NULL,
    -- The hash of the newest audit line, and the lines that are committed here but may not be in the file yet.
    audit_head TEXT NOT NULL,
    audit_pending BLOB NOT NULL,
    -- The audit file as it was last written. If it differs, one of the two has been restored.
    audit_size INTEGER NOT NULL,
    audit_inode TEXT NOT NULL,
    audit_changed_ns INTEGER NOT NULL
);

-- A submit with no request id has a row too, so that its task is recovered and collected in the same way.
CREATE TABLE requests (
    task_id TEXT PRIMARY KEY,
    request_id TEXT UNIQUE,
    subject TEXT NOT NULL,
    digest TEXT NOT NULL,
    -- Of everything else that a repeat must match.
    options_digest TEXT NOT NULL,
    not_after REAL,
    received_at REAL NOT NULL,
    state TEXT NOT NULL,
    stage TEXT,
    error TEXT,
    -- The journal that first answered it, for its receipt.
    journal_id TEXT NOT NULL
);

-- At most one row.
CREATE TABLE lease (subject TEXT NOT NULL, lease_id TEXT NOT NULL, token TEXT NOT NULL, expires_at REAL NOT NULL);
