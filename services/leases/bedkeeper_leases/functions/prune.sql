-- Deletes old history, a page at a time. It takes no lock, since no change touches what it deletes.

-- A lease goes with all its events or not at all: without its ending, it would be rebuilt as live. `last` is where the
-- next page begins, and is null at the end.
CREATE FUNCTION leases.prune(older_than interval, after bigint, size int, OUT last bigint, OUT deleted int)
LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off AS $$
DECLARE
    -- The newest event numbers the next. However long a job runs, its pin must still show whether it was disturbed.
    needed bigint[] := leases.last_sequence() || ARRAY(
        SELECT unnest(ARRAY[h.pinned, h.disturbed]) FROM leases.pins p, leases.pin_history(p) h WHERE p.retired_at IS NULL
    );
    event leases.events;
    together bigint[];
    gone bigint[] := '{}';
    ids uuid[] := '{}';
    newest timestamptz;
BEGIN
    -- Two replicas could otherwise deadlock on the same rows.
    PERFORM pg_advisory_xact_lock(hashtextextended('bedkeeper pruning of leases', 0));
    FOR event IN SELECT e.* FROM leases.events e WHERE e.sequence > after ORDER BY e.sequence LIMIT size LOOP
        last := CASE WHEN event.at < now() - older_than THEN event.sequence END;
        EXIT WHEN last IS NULL;
        together := ARRAY[event.sequence];
        IF event.lease_id IS NOT NULL THEN
            CONTINUE WHEN event.lease->>'state' <> 'LEASE_STATE_ENDED' OR event.lease->>'stop_by' IS NOT NULL;
            together := ARRAY(SELECT e.sequence FROM leases.events e WHERE e.lease_id = event.lease_id ORDER BY e.sequence DESC);
        END IF;
        CONTINUE WHEN together[1] <> event.sequence OR together && needed OR leases.hold_a_token(together);
        gone := gone || together;
        newest := greatest(newest, event.at);
        ids := ids || event.lease_id;
    END LOOP;
    WITH events AS (DELETE FROM leases.events e WHERE e.sequence = ANY (gone) RETURNING e.sequence, e.keys)
    DELETE FROM leases.event_keys k WHERE k.ctid = ANY (ARRAY(
        SELECT (SELECT n.ctid FROM leases.event_keys n WHERE n.key = named AND n.sequence = e.sequence)
        FROM events e, unnest(e.keys) named
    ));
    DELETE FROM leases.leases l WHERE l.lease_id = ANY (ids);
    deleted := cardinality(gone);
    -- Last, since changes write this row too.
    UPDATE leases.counters c
    SET pruned_through = greatest(c.pruned_through, (SELECT max(number) FROM unnest(gone) number)),
        pruned_until = greatest(c.pruned_until, newest)
    WHERE c.singleton AND deleted > 0;
END $$;

-- Whether one of these events is the last of a key that still exists, from which its token would be rebuilt.
CREATE FUNCTION leases.hold_a_token(numbers bigint[]) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (
        SELECT FROM (SELECT DISTINCT unnest(e.keys) AS key FROM leases.events e WHERE e.sequence = ANY (numbers)) named
        WHERE (SELECT max(k.sequence) FROM leases.event_keys k WHERE k.key = named.key) = ANY (numbers)
            AND (SELECT true FROM leases.keys k WHERE k.key = named.key)
    );
END $$;
