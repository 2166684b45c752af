CREATE TABLE dispatch.jobs (
    job_id uuid CONSTRAINT one_job_per_id PRIMARY KEY,
    serial bigint GENERATED ALWAYS AS IDENTITY CONSTRAINT one_job_per_serial UNIQUE,
    -- Of the StartRun request, to tell a retry from a reuse of its request id.
    request_digest text NOT NULL,
    -- An encoded Record. The next six columns are copies of its fields, for queries.
    record bytea NOT NULL,
    owner text NOT NULL,
    bed text NOT NULL,
    lease_id uuid,
    bundle_digest text NOT NULL,
    is_open boolean NOT NULL,
    -- A replica has something to do for it.
    needs_driver boolean NOT NULL,
    -- Rises with each write, and so wakes its driver and its watchers.
    version bigint NOT NULL DEFAULT 1,
    -- Apart from the record, so that a cancellation and the driver never overwrite each other.
    cancelled_by text NOT NULL DEFAULT '',
    -- Only the holder of the claim writes the record. One that has lapsed is taken by any replica.
    claim uuid,
    claimed_until timestamptz
);
-- Two jobs never share a lease, whichever replicas create them.
CREATE UNIQUE INDEX one_open_job_per_lease ON dispatch.jobs (lease_id) WHERE is_open;
CREATE INDEX jobs_to_drive ON dispatch.jobs (serial) WHERE needs_driver;
CREATE INDEX jobs_by_lineage ON dispatch.jobs (lease_id, bundle_digest, serial);
CREATE INDEX jobs_by_owner ON dispatch.jobs (owner, serial);
CREATE INDEX jobs_by_bed ON dispatch.jobs (bed, serial);

CREATE TABLE dispatch.bundles (
    digest text CONSTRAINT one_bundle_per_digest PRIMARY KEY,
    content bytea NOT NULL,
    stored_at timestamptz NOT NULL DEFAULT clock_timestamp()
);
-- Bundles are compressed already.
ALTER TABLE dispatch.bundles ALTER content SET STORAGE EXTERNAL;

-- Knowing a digest is not enough to run someone else's bundle.
CREATE TABLE dispatch.uploads (
    owner text,
    digest text CONSTRAINT upload_has_a_bundle REFERENCES dispatch.bundles ON DELETE CASCADE,
    CONSTRAINT one_upload_per_owner_and_digest PRIMARY KEY (owner, digest)
);

CREATE TABLE dispatch.evidence (
    job_id uuid CONSTRAINT evidence_has_a_job REFERENCES dispatch.jobs ON DELETE CASCADE,
    digest text,
    content bytea NOT NULL,
    stored_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    CONSTRAINT one_reply_per_job_and_digest PRIMARY KEY (job_id, digest),
    CONSTRAINT digest_names_its_reply CHECK (digest = encode(sha256(content), 'hex'))
);

CREATE TABLE dispatch.sequences (
    executor text CONSTRAINT one_sequence_per_executor PRIMARY KEY,
    latest bigint NOT NULL
);

CREATE TABLE dispatch.requests (
    caller text,
    request_id text,
    digest text NOT NULL,
    answer bytea NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now(),
    CONSTRAINT one_answer_per_request PRIMARY KEY (caller, request_id)
);

CREATE TABLE dispatch.trust (
    singleton boolean DEFAULT true CONSTRAINT one_trust_snapshot PRIMARY KEY CONSTRAINT trust_is_single CHECK (singleton),
    snapshot bytea NOT NULL
);
