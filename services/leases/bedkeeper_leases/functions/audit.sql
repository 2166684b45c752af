-- Checks the state against the events, and rebuilds it from them.
--
-- A check takes no lock. It goes page by page, and compares each lease or key with its events in one snapshot.

CREATE FUNCTION leases.lease_from_events(id uuid) RETURNS leases.leases LANGUAGE plpgsql STABLE AS $$
DECLARE
    last leases.events;
BEGIN
    SELECT e.* INTO last FROM leases.events e WHERE e.lease_id = id ORDER BY e.lease_id DESC, e.sequence DESC LIMIT 1;
    RETURN CASE WHEN FOUND THEN leases.lease_at(last) END;
END $$;

-- Null for a key with no events or condition, and for a lock whose name has been forgotten. Claims and checks write no
-- events, so fitness is worked out from leases.conditions and leases.set_aside.
CREATE FUNCTION leases.key_from_events(wanted text) RETURNS leases.keys LANGUAGE plpgsql STABLE AS $$
DECLARE
    rebuilt leases.keys;
    taker leases.leases;
BEGIN
    SELECT k.key, k.token, k.pins, k.freezes INTO rebuilt.key, rebuilt.token, rebuilt.pins, rebuilt.freezes
    FROM leases.event_keys k WHERE k.key = wanted ORDER BY k.key DESC, k.sequence DESC LIMIT 1;
    SELECT leases.fitness_of(c), c.claim_id IS NOT NULL INTO rebuilt.fitness, rebuilt.is_claimed
    FROM leases.conditions c WHERE c.key = wanted;
    IF FOUND THEN
        rebuilt.key := wanted;
        rebuilt.token := coalesce(rebuilt.token, 0);
    ELSIF EXISTS (SELECT FROM leases.set_aside s WHERE s.address_key = wanted) THEN
        rebuilt.fitness := 'cleaning';
    END IF;
    taker := leases.lease_from_events((
        SELECT e.lease_id FROM leases.event_keys k, LATERAL (SELECT e.* FROM leases.events e WHERE e.sequence = k.sequence OFFSET 0) e
        WHERE k.key = wanted AND e.kind IN ('EVENT_KIND_GRANTED', 'EVENT_KIND_RESUMED', 'EVENT_KIND_EXTENDED')
            AND e.lease->>'state' <> 'LEASE_STATE_SUSPENDED'
        ORDER BY k.key DESC, k.sequence DESC LIMIT 1
    ));
    rebuilt.lease_id := CASE WHEN taker.state IN ('LEASE_STATE_PROVISIONAL', 'LEASE_STATE_ACTIVE') THEN taker.lease_id END;
    rebuilt.address := CASE WHEN starts_with(wanted, 'ip/') AND rebuilt.token > 0 THEN leases.address_in(wanted) END;
    IF rebuilt.key IS NULL OR (
        leases.is_idle_lock(rebuilt) AND rebuilt.token <= (SELECT c.token_floor FROM leases.counters c WHERE c.singleton)
        AND NOT EXISTS (SELECT FROM leases.keys k WHERE k.key = wanted)
    ) THEN
        RETURN NULL;
    END IF;
    RETURN rebuilt;
END $$;

-- A lease without the times that move between events: by a heartbeat, a reconnection or a step of the clock.
CREATE FUNCTION leases.recorded_part(lease leases.leases) RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF lease.term = 'TERM_HEARTBEAT' AND lease.ended_at IS NULL THEN
        lease.expires_at := NULL;
    END IF;
    IF lease.state = 'LEASE_STATE_PROVISIONAL' AND lease.queued_at IS NOT NULL THEN
        lease.confirm_by := NULL;
    END IF;
    lease.renewer := NULL;
    lease.beat_number := NULL;
    lease.stop_by := CASE WHEN lease.stop_by IS NOT NULL THEN 'infinity'::timestamptz END;
    RETURN CASE WHEN lease.lease_id IS NOT NULL THEN lease::text END;
END $$;

-- Each of these two gives the last of its page, or null at the end, and those that differ.
CREATE FUNCTION leases.audit_leases(after uuid, size int, OUT last uuid, OUT differing uuid[]) LANGUAGE plpgsql STABLE
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET enable_hashagg = off AS $$
BEGIN
    differing := '{}';
    FOR last IN
        (SELECT l.lease_id FROM leases.leases l WHERE l.lease_id > after ORDER BY 1 LIMIT size)
        UNION (SELECT DISTINCT e.lease_id FROM leases.events e WHERE e.lease_id > after ORDER BY 1 LIMIT size)
        ORDER BY 1 LIMIT size
    LOOP
        IF leases.recorded_part((SELECT l FROM leases.leases l WHERE l.lease_id = last))
            IS DISTINCT FROM leases.recorded_part(leases.lease_from_events(last))
        THEN
            differing := differing || last;
        END IF;
    END LOOP;
END $$;

CREATE FUNCTION leases.audit_keys(after text, size int, OUT last text, OUT differing text[]) LANGUAGE plpgsql STABLE
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off AS $$
BEGIN
    differing := '{}';
    last := after;
    FOR number IN 1 .. size LOOP
        last := least(
            (SELECT min(k.key) FROM leases.keys k WHERE k.key > last), (SELECT min(k.key) FROM leases.event_keys k WHERE k.key > last),
            (SELECT min(c.key) FROM leases.conditions c WHERE c.key > last)
        );
        EXIT WHEN last IS NULL;
        IF (SELECT k::text FROM leases.keys k WHERE k.key = last) IS DISTINCT FROM leases.key_from_events(last)::text THEN
            differing := differing || last;
        END IF;
    END LOOP;
END $$;

CREATE FUNCTION leases.rebuild(command leases.rebuild_command, now timestamptz) RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    rebuilt_keys leases.keys[] := ARRAY(SELECT leases.key_from_events(named) FROM unnest(command.keys) named);
BEGIN
    DELETE FROM leases.leases l WHERE l.lease_id = ANY (command.lease_ids);
    INSERT INTO leases.leases
    SELECT l.* FROM unnest(command.lease_ids) id, leases.lease_from_events(id) l WHERE l.lease_id IS NOT NULL;
    -- The events do not say what heartbeats have promised, so it is the most that they can have.
    UPDATE leases.leases l
    SET expires_at = greatest(now, leases.stop_began_at() + leases.stop_window() + leases.restart_allowance())
        + make_interval(secs => l.ttl_seconds)
    WHERE l.lease_id = ANY (command.lease_ids) AND l.term = 'TERM_HEARTBEAT' AND l.ended_at IS NULL;
    DELETE FROM leases.keys k WHERE k.key = ANY (command.keys);
    INSERT INTO leases.keys SELECT k.* FROM unnest(rebuilt_keys) k WHERE k.key IS NOT NULL;
    DELETE FROM leases.lock_counts;
    INSERT INTO leases.lock_counts
    SELECT l.holder, sum(cardinality(l.keys)) FROM leases.leases l
    WHERE l.ended_at IS NULL AND starts_with(l.keys[1], 'lock/') GROUP BY l.holder;
    PERFORM leases.drop_all_hints();
    RETURN '{}';
END $$;
