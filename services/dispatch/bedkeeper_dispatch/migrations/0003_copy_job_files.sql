-- The copying of one job's output and files from its gateway. The bytes themselves are in a folder.
CREATE TABLE dispatch.copies (
    job_id uuid CONSTRAINT one_copy_per_job PRIMARY KEY
        CONSTRAINT copy_has_a_job REFERENCES dispatch.jobs ON DELETE CASCADE,
    -- From 1. A task that could not install its packages ran nothing, so a retry may start another.
    attempt integer NOT NULL,
    -- What is being done: "cleaning" removes the files from the lab host. The last three states are final.
    state text NOT NULL DEFAULT 'output'
        CONSTRAINT copy_state_is_known CHECK (state IN ('output', 'files', 'cleaning', 'stored', 'failed', 'pruned')),
    -- Why it has failed, or keeps failing.
    problem text NOT NULL DEFAULT '',
    -- Why the stored output is not the whole.
    output_problem text NOT NULL DEFAULT '',
    -- Counts toward the owner's limit.
    stored_bytes bigint NOT NULL DEFAULT 0,
    changed_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    failing_since timestamptz,
    claim uuid,
    claimed_until timestamptz
);
CREATE INDEX copies_to_make ON dispatch.copies (job_id) WHERE state IN ('output', 'files', 'cleaning');
CREATE INDEX copies_to_prune ON dispatch.copies (changed_at) WHERE state IN ('stored', 'failed');
