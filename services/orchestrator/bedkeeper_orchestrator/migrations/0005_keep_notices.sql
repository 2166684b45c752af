CREATE TABLE orchestrator.notices (
    -- It follows from what happened, so replicas and repeats store a notice once.
    notice_id uuid CONSTRAINT one_notice_per_id PRIMARY KEY,
    serial bigint GENERATED ALWAYS AS IDENTITY CONSTRAINT one_notice_per_serial UNIQUE,
    -- An encoded Notice. The next three columns are copies of its fields, for queries.
    record bytea NOT NULL,
    kind integer NOT NULL,
    -- Empty for the admins.
    recipient text NOT NULL,
    lease_id text NOT NULL,
    -- For a notice about a state, whether that still stands. Null for one about an event.
    stands boolean,
    created_at timestamptz NOT NULL DEFAULT clock_timestamp()
);
CREATE INDEX notices_by_recipient ON orchestrator.notices (recipient, serial);
CREATE INDEX notices_by_recipient_and_age ON orchestrator.notices (recipient, created_at);
CREATE INDEX standing_notices ON orchestrator.notices (recipient) WHERE stands;
CREATE INDEX notices_by_age ON orchestrator.notices (created_at);

-- How far the lease events have been read. Those from before this migration are old news.
CREATE TABLE orchestrator.notice_cursor (
    singleton boolean DEFAULT true CONSTRAINT one_notice_cursor PRIMARY KEY CONSTRAINT cursor_is_single CHECK (singleton),
    since timestamptz NOT NULL DEFAULT now(),
    after bigint
);
INSERT INTO orchestrator.notice_cursor DEFAULT VALUES;

CREATE TABLE orchestrator.muted_notices (
    recipient text,
    kind integer,
    CONSTRAINT one_mute_per_recipient_and_kind PRIMARY KEY (recipient, kind)
);

CREATE TABLE orchestrator.destinations (
    name text CONSTRAINT one_destination_per_name PRIMARY KEY,
    -- No call gives these two back.
    url text NOT NULL,
    secret text NOT NULL,
    is_personal boolean NOT NULL,
    -- Every kind if empty.
    kinds integer[] NOT NULL,
    given_up bigint NOT NULL DEFAULT 0,
    last_delivered_at timestamptz,
    failure text NOT NULL DEFAULT ''
);

-- A row is stored with its notice, and deleted once the destination has taken it.
CREATE TABLE orchestrator.deliveries (
    destination text CONSTRAINT delivery_has_a_destination REFERENCES orchestrator.destinations ON DELETE CASCADE,
    notice bigint CONSTRAINT delivery_has_a_notice REFERENCES orchestrator.notices (serial) ON DELETE CASCADE,
    -- Whose name stands for "{user}" in the URL.
    person text,
    tries integer NOT NULL DEFAULT 0,
    -- A replica moves it past the end of its try before it sends, so another takes over if it dies.
    next_try_at timestamptz NOT NULL DEFAULT now(),
    CONSTRAINT one_delivery_per_notice_and_person PRIMARY KEY (notice, destination, person)
);
CREATE INDEX due_deliveries ON orchestrator.deliveries (destination, next_try_at, notice);

CREATE TABLE orchestrator.requests (
    caller text,
    request_id text,
    digest text NOT NULL,
    answer bytea NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now(),
    CONSTRAINT one_answer_per_request PRIMARY KEY (caller, request_id)
);
