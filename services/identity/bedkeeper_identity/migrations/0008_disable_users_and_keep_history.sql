ALTER TABLE identity.users ADD COLUMN disabled boolean NOT NULL DEFAULT false;

-- Rows are never changed or deleted.
CREATE TABLE identity.history (
    serial bigint GENERATED ALWAYS AS IDENTITY CONSTRAINT one_change_per_serial PRIMARY KEY,
    "user" text NOT NULL,
    at timestamptz NOT NULL DEFAULT clock_timestamp(),
    -- The encoded Change.
    change bytea NOT NULL
);
CREATE INDEX history_by_user ON identity.history ("user", serial);
