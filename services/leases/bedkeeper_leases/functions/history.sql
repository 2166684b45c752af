-- Reads events, newest first, at a cost that does not grow with the length of the history.

CREATE TYPE leases.event_filter AS (
    -- Null or empty for any.
    key text,
    key_prefix text,
    "user" text,
    lease_id uuid,
    within interval,
    after timestamptz,
    before timestamptz
);

-- The number of the first event from this time on, or the next number if there is none. Events are in the order of time.
CREATE FUNCTION leases.first_event_since(moment timestamptz) RETURNS bigint LANGUAGE plpgsql STABLE AS $$
DECLARE
    low bigint := 1;
    high bigint := leases.last_sequence() + 1;
    middle bigint;
BEGIN
    WHILE low < high LOOP
        middle := (low + high) / 2;
        IF (SELECT e.at FROM leases.events e WHERE e.sequence >= middle ORDER BY e.sequence LIMIT 1) < moment THEN
            low := middle + 1;
        ELSE
            high := middle;
        END IF;
    END LOOP;
    RETURN low;
END $$;

-- The keys with this prefix that have any history. Null if there are more than a bed can have.
CREATE FUNCTION leases.keys_in_history(prefix text) RETURNS text[] LANGUAGE plpgsql STABLE AS $$
DECLARE
    keys text[] := '{}';
    next text := (SELECT min(k.key) FROM leases.event_keys k WHERE k.key >= prefix);
BEGIN
    WHILE starts_with(next, prefix) LOOP
        IF cardinality(keys) = 1024 THEN
            RETURN NULL;
        END IF;
        keys := keys || next;
        next := (SELECT min(k.key) FROM leases.event_keys k WHERE k.key > next);
    END LOOP;
    RETURN keys;
END $$;

CREATE FUNCTION leases.passes(event leases.events, wanted leases.event_filter) RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT wanted.user IN ('', event.actor, event.lease->>'holder')
        AND (wanted.key = '' OR wanted.key = ANY (event.keys))
        AND (wanted.after IS NULL OR event.at >= wanted.after) AND (wanted.before IS NULL OR event.at < wanted.before)
$$;

-- `below` is the number of the last event of the page before, or null.
CREATE FUNCTION leases.history(fields jsonb, below bigint, size int) RETURNS SETOF jsonb LANGUAGE plpgsql STABLE
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    wanted leases.event_filter := leases.parsed(NULL::leases.event_filter, fields);
    first bigint := 0;
    keys text[];
    numbers bigint[];
BEGIN
    wanted.after := greatest(wanted.after, now() - wanted.within);
    IF wanted.after IS NOT NULL THEN
        first := leases.first_event_since(wanted.after);
    END IF;
    below := least(below, leases.last_sequence() + 1, CASE WHEN wanted.before IS NOT NULL THEN leases.first_event_since(wanted.before) END);
    keys := CASE WHEN wanted.key <> '' THEN ARRAY[wanted.key] WHEN wanted.key_prefix <> '' THEN leases.keys_in_history(wanted.key_prefix) END;

    IF wanted.lease_id IS NOT NULL THEN
        numbers := ARRAY(
            SELECT e.sequence FROM leases.events e
            WHERE e.lease_id = wanted.lease_id AND e.sequence < below AND leases.passes(e, wanted)
                AND EXISTS (SELECT FROM unnest(e.keys) named WHERE starts_with(named, wanted.key_prefix))
            ORDER BY e.lease_id DESC, e.sequence DESC LIMIT size
        );
    ELSIF keys IS NOT NULL THEN
        numbers := ARRAY(
            SELECT DISTINCT newest.sequence FROM unnest(keys) named, LATERAL (
                SELECT k.sequence FROM leases.event_keys k
                WHERE k.key = named AND k.sequence >= first AND k.sequence < below AND (
                    (wanted.user = '' AND (wanted.key = '' OR wanted.key_prefix = '')) OR (
                        SELECT leases.passes(e, wanted)
                            AND EXISTS (SELECT FROM unnest(e.keys) other WHERE starts_with(other, wanted.key_prefix))
                        FROM leases.events e WHERE e.sequence = k.sequence
                    )
                )
                ORDER BY k.key DESC, k.sequence DESC LIMIT size
            ) newest
            ORDER BY newest.sequence DESC LIMIT size
        );
    ELSE
        numbers := ARRAY(
            SELECT e.sequence FROM leases.events e
            WHERE e.sequence >= first AND e.sequence < below AND leases.passes(e, wanted)
                AND (wanted.key_prefix = '' OR EXISTS (SELECT FROM unnest(e.keys) named WHERE starts_with(named, wanted.key_prefix)))
            ORDER BY e.sequence DESC LIMIT size
        );
    END IF;
    RETURN QUERY SELECT leases.whole_event(e) FROM leases.events e WHERE e.sequence = ANY (numbers) ORDER BY e.sequence DESC;
END $$;
