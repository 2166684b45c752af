-- Rows are only ever inserted.
CREATE TABLE orchestrator.runs (
    -- Two tries of one request cannot both be stored, whichever replicas serve them.
    run_id uuid CONSTRAINT one_run_per_id PRIMARY KEY,
    serial bigint GENERATED ALWAYS AS IDENTITY CONSTRAINT one_run_per_serial UNIQUE,
    owner text NOT NULL,
    workflow text NOT NULL,
    -- The lease whose lineage the run is in.
    lease_id uuid,
    -- Of the StartRun request, to tell a retry from a reuse of its request id.
    digest text NOT NULL,
    created_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    -- An encoded Run.
    record bytea NOT NULL
);
CREATE INDEX runs_by_owner ON orchestrator.runs (owner, serial);
CREATE INDEX runs_by_lease ON orchestrator.runs (lease_id) WHERE lease_id IS NOT NULL;

CREATE TABLE orchestrator.trust (
    singleton boolean DEFAULT true CONSTRAINT one_trust_snapshot PRIMARY KEY CONSTRAINT trust_is_single CHECK (singleton),
    snapshot bytea NOT NULL
);
