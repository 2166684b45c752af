-- Jobs as they were when they ended or became unknown, until the orchestrator has made its notices of them.
CREATE TABLE dispatch.unnoticed_outcomes (
    outcome_id text CONSTRAINT one_outcome_per_id PRIMARY KEY,
    serial bigint GENERATED ALWAYS AS IDENTITY CONSTRAINT one_outcome_per_serial UNIQUE,
    -- An encoded Job.
    job bytea NOT NULL
);
