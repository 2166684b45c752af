-- Among equally distant alternatives, one that lacks only addresses is the better, and the true cause of a refusal.
ALTER TABLE leases.alternatives ADD lacks_named_keys boolean NOT NULL DEFAULT false;
DROP INDEX leases.alternatives_by_promise;
CREATE INDEX alternatives_by_hint ON leases.alternatives (list_id, grade, free_at, lacks_named_keys, preference);
CREATE INDEX hint_keys_by_list ON leases.hint_keys (list_id);

-- Keys that have come free, from then until the queue has been served. Only waiters may have them meanwhile. The empty
-- key stands for all keys, and 'ip/' for all addresses.
CREATE TABLE leases.freed_keys (
    key text COLLATE "C" CONSTRAINT one_row_per_freed_key PRIMARY KEY,
    has_hints boolean NOT NULL DEFAULT true
);
CREATE INDEX freed_keys_with_hints ON leases.freed_keys (key) WHERE has_hints;

-- Set for an address that has been held, so that a run of held ones can be stepped over in one scan.
ALTER TABLE leases.keys ADD address inet;
DO $$
DECLARE
    named text;
    parsed inet;
BEGIN
    FOR named IN SELECT k.key FROM leases.keys k WHERE starts_with(k.key, 'ip/') AND k.token > 0 LOOP
        BEGIN
            parsed := split_part(named, '/', 3)::inet;
        EXCEPTION WHEN invalid_text_representation THEN
            CONTINUE;
        END;
        UPDATE leases.keys k SET address = parsed
        WHERE k.key = named AND named = 'ip/'
            || host(network(set_masklen(parsed, CASE family(parsed) WHEN 4 THEN 24 ELSE 64 END))) || '/' || host(parsed);
    END LOOP;
END $$;
CREATE INDEX unavailable_addresses ON leases.keys (address)
    WHERE address IS NOT NULL AND (lease_id IS NOT NULL OR pins IS NOT NULL OR freezes IS NOT NULL);

-- The highest token of any lock whose name has been forgotten. New tokens are higher, so none is ever given twice.
ALTER TABLE leases.counters ADD token_floor bigint NOT NULL DEFAULT 0;

-- Who sent a list, and its size in bytes.
ALTER TABLE leases.lists ADD owner text NOT NULL DEFAULT '', ADD size int NOT NULL DEFAULT 0;

-- For each user. Each replica writes its settings here as it starts.
CREATE TABLE leases.limits (
    singleton boolean DEFAULT true CONSTRAINT one_row_of_limits PRIMARY KEY CONSTRAINT limits_are_single CHECK (singleton),
    locks int,
    waiters int,
    lock_history_bytes bigint
);
INSERT INTO leases.limits DEFAULT VALUES;

CREATE TABLE leases.lock_counts (
    holder text CONSTRAINT one_count_per_holder PRIMARY KEY,
    locks int NOT NULL,
    -- What their locks added to the history on that day, in UTC.
    history_day date,
    history_bytes bigint NOT NULL DEFAULT 0
);
INSERT INTO leases.lock_counts
SELECT l.holder, sum(cardinality(l.keys)) FROM leases.leases l
WHERE l.ended_at IS NULL AND starts_with(l.keys[1], 'lock/') GROUP BY l.holder;

-- A step back of the database's clock, while the deadlines of some leases have yet to follow it.
CREATE TABLE leases.clock_steps (
    noticed_at timestamptz CONSTRAINT one_step_at_a_time PRIMARY KEY,
    step interval NOT NULL,
    -- The leases with a higher serial are still to do.
    done_through bigint NOT NULL
);

COMMENT ON COLUMN leases.events.lease IS 'The part of the lease that leases.record keeps. leases.lease_at gives the whole.';

CREATE INDEX standing_pins ON leases.pins (lease_id) WHERE retired_at IS NULL;
