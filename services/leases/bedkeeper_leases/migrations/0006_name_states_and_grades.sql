-- A replica that is still running finishes its change first.
SELECT pg_advisory_xact_lock(hashtextextended('bedkeeper leases', 0));

-- The labels are the names in lease.proto.
CREATE TYPE leases.lease_state AS ENUM (
    'LEASE_STATE_PROVISIONAL', 'LEASE_STATE_ACTIVE', 'LEASE_STATE_ENDED', 'LEASE_STATE_SUSPENDED'
);
CREATE TYPE leases.term AS ENUM ('TERM_BOOKING', 'TERM_HEARTBEAT');
CREATE TYPE leases.purpose AS ENUM ('PURPOSE_PRODUCTION', 'PURPOSE_MAINTENANCE');
CREATE TYPE leases.hand_over_policy AS ENUM ('HAND_OVER_POLICY_PREEMPT', 'HAND_OVER_POLICY_WAIT');
CREATE TYPE leases.end_cause AS ENUM (
    'END_CAUSE_RELEASED', 'END_CAUSE_EXPIRED', 'END_CAUSE_FORCED', 'END_CAUSE_LAPSED', 'END_CAUSE_ABANDONED',
    'END_CAUSE_REPLACED', 'END_CAUSE_PREEMPTED', 'END_CAUSE_RECLAIMED'
);
CREATE TYPE leases.event_kind AS ENUM (
    'EVENT_KIND_GRANTED', 'EVENT_KIND_CONFIRMED', 'EVENT_KIND_EXTENDED', 'EVENT_KIND_TRANSFERRED', 'EVENT_KIND_ENDED',
    'EVENT_KIND_HAND_OVER_REQUESTED', 'EVENT_KIND_HAND_OVER_WITHDRAWN', 'EVENT_KIND_YIELDED', 'EVENT_KIND_RESUMED',
    'EVENT_KIND_PINNED', 'EVENT_KIND_UNPINNED', 'EVENT_KIND_FROZEN', 'EVENT_KIND_THAWED'
);

-- How far from free a key or an alternative is, from best to worst.
CREATE TYPE leases.grade AS ENUM (
    'free',
    -- Nobody has it, but a waiter who is ahead in the queue will.
    'earmarked',
    -- Until a known time.
    'booked',
    -- Held by heartbeat, or pinned, so no time can be promised.
    'busy',
    'maintenance',
    -- Also when the lab is closed after a restore.
    'frozen',
    -- The pool is smaller than the request.
    'impossible'
);

ALTER TABLE leases.leases DROP CONSTRAINT ending_matches_state;
ALTER TABLE leases.leases
    ALTER state TYPE leases.lease_state USING state::leases.lease_state,
    ALTER term TYPE leases.term USING term::leases.term,
    ALTER purpose TYPE leases.purpose USING purpose::leases.purpose,
    ALTER policy TYPE leases.hand_over_policy USING policy::leases.hand_over_policy,
    ALTER end_cause TYPE leases.end_cause USING end_cause::leases.end_cause,
    ADD CONSTRAINT ending_matches_state CHECK ((state = 'LEASE_STATE_ENDED') = (ended_at IS NOT NULL));
ALTER TABLE leases.events ALTER kind TYPE leases.event_kind USING kind::leases.event_kind;

-- Hints are a cache, so they start again.
ALTER TABLE leases.alternatives ALTER grade DROP DEFAULT;
ALTER TABLE leases.alternatives
    ALTER grade TYPE leases.grade USING 'free', ALTER grade SET DEFAULT 'free', ALTER free_at TYPE timestamptz USING NULL;
ALTER TABLE leases.alternatives RENAME place TO preference;
ALTER TABLE leases.alternatives RENAME CONSTRAINT one_alternative_per_place TO one_alternative_per_preference;
ALTER TABLE leases.blocks RENAME TO hint_keys;
ALTER TABLE leases.hint_keys RENAME place TO preference;
ALTER TABLE leases.hint_keys RENAME CONSTRAINT one_block_per_key_and_alternative TO one_row_per_hint_and_key;
DELETE FROM leases.hint_keys;
ALTER TABLE leases.lines RENAME stirred TO needs_review;
ALTER INDEX leases.stirred_lines RENAME TO lines_to_review;
UPDATE leases.lines SET needs_review = true;

-- How long keys may be held, by key prefix. Each replica writes its settings here as it starts.
CREATE TABLE leases.terms (
    prefix text COLLATE "C" CONSTRAINT one_row_per_prefix PRIMARY KEY,
    usual interval NOT NULL,
    per_grant interval NOT NULL,
    total interval NOT NULL,
    ttl interval NOT NULL,
    grace interval NOT NULL,
    may_opt_out boolean NOT NULL
);
-- Until then, a waiter's copy of them serves the queue.
INSERT INTO leases.terms
SELECT listed.key, t.*
FROM (SELECT w.command FROM leases.waiters w WHERE w.command ? 'terms' ORDER BY w.ticket DESC LIMIT 1) newest,
    jsonb_each(newest.command->'terms') listed,
    jsonb_to_record(listed.value)
        AS t ("default" interval, per_grant interval, total interval, ttl interval, grace interval, may_opt_out boolean);

-- A leases.acquire_command and a leases.sender.
ALTER TABLE leases.waiters RENAME command TO request;
ALTER TABLE leases.waiters ADD sender jsonb;
UPDATE leases.waiters SET sender = request - 'terms', request = request - 'terms';
ALTER TABLE leases.waiters ALTER sender SET NOT NULL;
