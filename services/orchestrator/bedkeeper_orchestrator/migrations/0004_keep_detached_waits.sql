-- Requests for bookings that the hub keeps in the queue for their owners.
CREATE TABLE orchestrator.waits (
    -- The id that its run will have, so a repeated request waits once, whichever replicas serve it.
    wait_id uuid CONSTRAINT one_wait_per_id PRIMARY KEY,
    serial bigint GENERATED ALWAYS AS IDENTITY CONSTRAINT one_wait_per_serial UNIQUE,
    owner text NOT NULL,
    request_id text NOT NULL,
    -- An encoded DetachedWait.
    record bytea NOT NULL,
    is_granted boolean NOT NULL DEFAULT false,
    created_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    ended_at timestamptz,
    -- Apart from the record, so that a cancellation and the replica that waits never overwrite each other.
    cancelled_by text NOT NULL DEFAULT '',
    -- Only the holder of the claim waits. One that has lapsed is taken by any replica.
    claim uuid NOT NULL,
    claimed_until timestamptz NOT NULL
);
CREATE INDEX open_waits ON orchestrator.waits (serial) WHERE ended_at IS NULL;
CREATE INDEX ended_waits ON orchestrator.waits (ended_at) WHERE ended_at IS NOT NULL;
CREATE INDEX waits_by_owner ON orchestrator.waits (owner, serial);
