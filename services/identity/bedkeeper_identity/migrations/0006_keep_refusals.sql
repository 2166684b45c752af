CREATE TABLE identity.refusals (
    "user" text NOT NULL,
    -- Of what makes two refusals the same, their minute included.
    digest bytea NOT NULL,
    -- A repeat takes a new one.
    serial bigserial,
    at timestamptz NOT NULL DEFAULT now(),
    count bigint NOT NULL,
    -- The encoded Refusal.
    refusal bytea NOT NULL,
    CONSTRAINT one_row_per_refusal PRIMARY KEY ("user", digest)
);
CREATE INDEX refusals_by_serial ON identity.refusals (serial);
