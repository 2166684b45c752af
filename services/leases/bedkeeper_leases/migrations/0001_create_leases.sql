-- States, terms, purposes, causes and kinds are the names of the proto enums.

CREATE TABLE leases.leases (
    lease_id uuid CONSTRAINT one_lease_per_id PRIMARY KEY,
    -- The sequence of the event that granted it.
    serial bigint NOT NULL,
    version bigint NOT NULL,
    holder text NOT NULL,
    run_id text,
    keys text[] COLLATE "C" NOT NULL,
    label text NOT NULL,
    state text NOT NULL,
    term text NOT NULL,
    purpose text NOT NULL,
    note text NOT NULL,
    station text NOT NULL,
    ttl_seconds float8,
    process jsonb,
    policy text NOT NULL,
    -- A maintenance lease that was granted in spite of freezes and pins.
    overrides boolean NOT NULL,
    -- Set while maintenance waits for the lease's keys.
    yield_by timestamptz,
    maintainer text,
    queued_at timestamptz,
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
CREATE INDEX leases_asked_to_yield ON leases.leases (yield_by) WHERE yield_by IS NOT NULL;
-- A run never holds a second bed, however often it is retried.
CREATE UNIQUE INDEX one_lease_per_run ON leases.leases (run_id)
    WHERE run_id IS NOT NULL AND (ended_at IS NULL OR confirm_by IS NULL);

-- Rows are never deleted, so a token never restarts.
CREATE TABLE leases.keys (
    -- Two racing grants cannot both commit, whichever replica serves them.
    key text COLLATE "C" CONSTRAINT one_row_per_key PRIMARY KEY,
    token bigint NOT NULL,
    lease_id uuid,
    -- Each pin under its service's name, and each freeze under its id. Null if there is none.
    pins jsonb,
    freezes jsonb
);
CREATE INDEX unavailable_keys ON leases.keys (key) WHERE lease_id IS NOT NULL OR pins IS NOT NULL OR freezes IS NOT NULL;
CREATE INDEX frozen_keys ON leases.keys (key) WHERE freezes IS NOT NULL;

-- Every pin id that has been pinned or unpinned, so that none is used twice.
CREATE TABLE leases.pins (
    service text,
    pin_id text,
    lease_id uuid,
    keys text[] COLLATE "C",
    retired_at timestamptz,
    CONSTRAINT one_use_per_pin_id PRIMARY KEY (service, pin_id)
);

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
    -- The key's row after the event.
    token bigint NOT NULL,
    pins jsonb,
    freezes jsonb,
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

CREATE TABLE leases.waiters (
    ticket bigint CONSTRAINT one_waiter_per_ticket PRIMARY KEY,
    -- Lower goes first. See leases.rank_of.
    rank bigint NOT NULL CONSTRAINT one_waiter_per_rank UNIQUE,
    caller text NOT NULL,
    -- From the request id or the run id, so that a retry finds its place.
    name text NOT NULL,
    list_id bigint NOT NULL CONSTRAINT waiter_has_a_list REFERENCES leases.lists,
    command jsonb NOT NULL,
    queued_at timestamptz NOT NULL,
    deadline timestamptz,
    -- The suspended lease that this waiter stands for. It needs no stream.
    resumes uuid CONSTRAINT one_waiter_per_suspended_lease UNIQUE,
    -- Only a waiter in line is served. One that is not keeps its rank, for when its caller comes back.
    in_line boolean NOT NULL,
    -- The stream that speaks for it, and, once that is gone, when it is passed over.
    replica uuid,
    stream uuid,
    absent_at timestamptz,
    -- The provisional lease that it has yet to confirm, or why it will get none.
    offered uuid CONSTRAINT one_waiter_per_offer UNIQUE,
    refusal jsonb,
    CONSTRAINT one_waiter_per_request UNIQUE (caller, name)
);
CREATE INDEX waiters_in_line ON leases.waiters (list_id, rank) WHERE in_line;
CREATE INDEX waiters_by_due_time ON leases.waiters (least(deadline, absent_at)) WHERE in_line;
CREATE SEQUENCE leases.tickets;

-- The waiters for one list. If the first cannot be served no other can, so only the first is looked at.
CREATE TABLE leases.lines (
    list_id bigint CONSTRAINT one_line_per_list PRIMARY KEY,
    -- The first waiter's.
    rank bigint,
    -- Something in its way has changed since it was last looked at.
    stirred boolean NOT NULL,
    label text,
    obstacle text,
    pool text
);
CREATE INDEX stirred_lines ON leases.lines (rank NULLS FIRST) WHERE stirred;
CREATE INDEX lines_by_rank ON leases.lines (rank);

CREATE TABLE leases.earmarks (
    key text COLLATE "C",
    list_id bigint CONSTRAINT earmark_has_a_line REFERENCES leases.lines ON DELETE CASCADE,
    CONSTRAINT one_earmark_per_key_and_line PRIMARY KEY (key, list_id)
);
CREATE INDEX earmarks_by_line ON leases.earmarks (list_id);

-- Each running replica writes its row every second, which vouches for all its waiters at once.
CREATE TABLE leases.replicas (
    replica uuid CONSTRAINT one_row_per_replica PRIMARY KEY,
    seen_at timestamptz NOT NULL,
    -- Since when it has written with no gap.
    steady_since timestamptz NOT NULL
);

CREATE TABLE leases.counters (
    singleton boolean DEFAULT true CONSTRAINT one_row_of_counters PRIMARY KEY CONSTRAINT counters_are_single CHECK (singleton),
    queue_version bigint NOT NULL DEFAULT 0,
    -- The highest sequence that has been pruned.
    pruned_through bigint NOT NULL DEFAULT 0
);
INSERT INTO leases.counters DEFAULT VALUES;

CREATE TABLE leases.trust (
    singleton boolean DEFAULT true CONSTRAINT one_trust_snapshot PRIMARY KEY CONSTRAINT trust_is_single CHECK (singleton),
    snapshot bytea NOT NULL
);

-- Why a key cannot be granted. A higher grade is further from free; leases.obstacle_at lists the grades.
CREATE TYPE leases.obstacle AS (grade int, free_at timestamptz, key text);

-- Who is asking: only earmarks of a lower rank are in their way.
CREATE TYPE leases.asker AS (rank bigint, overrides boolean);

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
    blocks text[],
    -- The keys that did not come from a pool.
    named text[],
    -- It depends on who asks, and so can be no hint.
    personal boolean
);
