-- A bundle is its own `content`, followed by its parts. One that came in parts has an empty `content`.
CREATE TABLE dispatch.bundle_parts (
    digest text CONSTRAINT part_has_a_bundle REFERENCES dispatch.bundles ON DELETE CASCADE,
    position integer,
    content bytea NOT NULL,
    CONSTRAINT one_part_per_bundle_and_position PRIMARY KEY (digest, position)
);
ALTER TABLE dispatch.bundle_parts ALTER content SET STORAGE EXTERNAL;

-- Parts that have not been checked against their digest yet. They are one user's, so nobody can spoil another's bundle.
CREATE TABLE dispatch.unchecked_parts (
    owner text,
    digest text,
    position integer,
    content bytea NOT NULL,
    stored_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    CONSTRAINT one_unchecked_part_per_position PRIMARY KEY (owner, digest, position)
);
ALTER TABLE dispatch.unchecked_parts ALTER content SET STORAGE EXTERNAL;
