-- States, terms, purposes, causes and kinds are the names of the proto enums.

CREATE TABLE leases.leases (
    lease_id uuid CONSTRAINT one_lease_per_id PRIMARY KEY,
    -- The sequence of the event that granted it.
    serial bigint NOT NULL,
    holder text NOT NULL,
    run_id text,
    keys text[] COLLATE "C" NOT NULL,
    label text NOT NULL,
    state text NOT NULL,
    term text NOT NULL,
    purpose text NOT NULL,
    note text NOT NULL,
    station text NOT NULL,
    granted_at timestamptz NOT NULL,
    expires_at timestamptz NOT NULL,
    -- Null once confirmed.
    confirm_by timestamptz,
    ended_at timestamptz,
    end_cause text,
    end_actor text,
    end_reason text,
    CONSTRAINT ending_matches_state CHECK ((state = 'LEASE_STATE_ENDED') = (ended_at IS NOT NULL))
);
CREATE INDEX live_leases_by_due_time ON leases.leases (least(expires_at, confirm_by)) WHERE ended_at IS NULL;
CREATE INDEX live_leases_by_serial ON leases.leases (serial) WHERE ended_at IS NULL;
-- A run never holds a second bed, however often it is retried.
CREATE UNIQUE INDEX one_lease_per_run ON leases.leases (run_id)
    WHERE run_id IS NOT NULL AND (ended_at IS NULL OR confirm_by IS NULL);

-- Rows are never deleted, so a token never restarts.
CREATE TABLE leases.keys (
    -- Two racing grants cannot both commit, whichever replica serves them.
    key text COLLATE "C" CONSTRAINT one_row_per_key PRIMARY KEY,
    token bigint NOT NULL,
    lease_id uuid
);
CREATE INDEX held_keys ON leases.keys (key) WHERE lease_id IS NOT NULL;

CREATE TABLE leases.events (
    sequence bigint CONSTRAINT one_event_per_sequence PRIMARY KEY,
    at timestamptz NOT NULL,
    kind text NOT NULL,
    actor text NOT NULL,
    reason text NOT NULL,
    keys text[] COLLATE "C" NOT NULL,
    lease_id uuid,
    -- The row of leases.leases as the change left it.
    lease jsonb
);
CREATE INDEX events_by_lease ON leases.events (lease_id, sequence);

CREATE TABLE leases.event_keys (
    key text COLLATE "C",
    sequence bigint,
    -- The key's token after the event.
    token bigint NOT NULL,
    CONSTRAINT one_row_per_event_and_key PRIMARY KEY (key, sequence)
);

CREATE TABLE leases.requests (
    caller text,
    request_id text,
    digest text NOT NULL,
    answer jsonb NOT NULL,
    created_at timestamptz NOT NULL,
    CONSTRAINT one_answer_per_request PRIMARY KEY (caller, request_id)
);

-- Lists of alternatives, and hints that let a grant skip those known to be in use. All of it is a cache.
CREATE TABLE leases.lists (
    list_id bigint GENERATED ALWAYS AS IDENTITY CONSTRAINT one_list_per_id PRIMARY KEY,
    digest text NOT NULL CONSTRAINT one_list_per_digest UNIQUE,
    stored_at timestamptz NOT NULL DEFAULT clock_timestamp()
);

CREATE TABLE leases.alternatives (
    list_id bigint CONSTRAINT alternative_has_a_list REFERENCES leases.lists ON DELETE CASCADE,
    place int,
    label text NOT NULL,
    groups jsonb NOT NULL,
    -- The hint: the alternative is no better than this until one of its blocks goes. See leases.obstacle.
    grade int NOT NULL DEFAULT 0,
    free_at timestamptz,
    CONSTRAINT one_alternative_per_place PRIMARY KEY (list_id, place)
);
CREATE INDEX alternatives_by_promise ON leases.alternatives (list_id, grade, free_at, place);

CREATE TABLE leases.pool_ranges (
    list_id bigint CONSTRAINT range_has_a_list REFERENCES leases.lists ON DELETE CASCADE,
    pool int,
    first inet,
    last inet NOT NULL,
    CONSTRAINT one_range_per_start PRIMARY KEY (list_id, pool, first)
);

-- The keys that a hint rests on. The key 'ip/' stands for every address.
CREATE TABLE leases.blocks (
    key text COLLATE "C",
    list_id bigint,
    place int,
    CONSTRAINT one_block_per_key_and_alternative PRIMARY KEY (key, list_id, place)
);

CREATE TABLE leases.trust (
    singleton boolean DEFAULT true CONSTRAINT one_trust_snapshot PRIMARY KEY CONSTRAINT trust_is_single CHECK (singleton),
    snapshot bytea NOT NULL
);

-- Why a key cannot be granted. A higher grade is further from free; leases.obstacle_at lists the grades.
CREATE TYPE leases.obstacle AS (grade int, free_at timestamptz, key text);

-- The keys that would fill an alternative, the worst obstacle among them, and every key that could improve on it.
CREATE TYPE leases.offer AS (
    place int,
    label text,
    keys text[],
    grade int,
    free_at timestamptz,
    key text,
    -- Set if nothing but a lack of addresses is in the way.
    pool text,
    blocks text[]
);
