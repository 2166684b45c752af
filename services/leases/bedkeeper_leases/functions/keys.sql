-- Who has a key, its token, and what keeps it from others.

CREATE FUNCTION leases.take_keys(lease leases.leases) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    taken int;
BEGIN
    INSERT INTO leases.keys AS k (key, token, lease_id, address)
    SELECT named, (SELECT c.token_floor + 1 FROM leases.counters c WHERE c.singleton), lease.lease_id,
        CASE WHEN starts_with(named, 'ip/') THEN leases.address_in(named) END
    FROM unnest(lease.keys) named
    ON CONFLICT ON CONSTRAINT one_row_per_key
    DO UPDATE SET token = greatest(k.token + 1, excluded.token), lease_id = excluded.lease_id, address = excluded.address
    WHERE k.lease_id IS NULL;
    GET DIAGNOSTICS taken = ROW_COUNT;
    IF taken <> cardinality(lease.keys) THEN
        RAISE unique_violation USING MESSAGE = 'a key already has a holder', CONSTRAINT = 'one_row_per_key';
    END IF;
END $$;

CREATE FUNCTION leases.raise_tokens(lease leases.leases) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE leases.keys k SET token = k.token + 1 WHERE k.key = ANY (lease.keys) AND k.lease_id = lease.lease_id;
END $$;

-- Says whether any of them has a condition.
CREATE FUNCTION leases.free_keys(lease leases.leases) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    has_condition boolean;
BEGIN
    WITH freed AS (
        UPDATE leases.keys k SET lease_id = NULL WHERE k.key = ANY (lease.keys) AND k.lease_id = lease.lease_id RETURNING k.fitness
    )
    SELECT count(freed.fitness) > 0 INTO has_condition FROM freed;
    PERFORM leases.drop_hints(lease.keys);
    RETURN has_condition;
END $$;

-- All that keeps a key from an asker; no row if nothing does.
CREATE FUNCTION leases.obstacles_at(wanted text, asker leases.asker) RETURNS SETOF leases.obstacle
LANGUAGE sql STABLE AS $$
    SELECT graded.grade, CASE graded.grade WHEN 'booked' THEN graded.expires_at END, wanted
    FROM (
        SELECT l.expires_at, CASE
            WHEN k.freezes IS NOT NULL AND NOT asker.overrides THEN 'frozen'::leases.grade
            WHEN l.purpose = 'PURPOSE_MAINTENANCE' THEN 'maintenance'
            WHEN k.fitness = 'unhealthy' AND NOT leases.takes_unfit_keys(asker.rank) THEN 'unhealthy'
            WHEN l.term = 'TERM_BOOKING' THEN 'booked'
            WHEN k.lease_id IS NOT NULL OR (k.pins IS NOT NULL AND NOT asker.overrides) THEN 'busy'
            -- Even an override waits for a holder's process to stop and its sessions to be cut, since those waits end.
            WHEN k.pins ?| '{lease,agent}' THEN 'busy'
            WHEN k.is_claimed OR (k.fitness = 'cleaning' AND NOT leases.takes_unfit_keys(asker.rank)) THEN 'cleaning'
            -- An address that is set aside may be on another bed's device, so maintenance does not get it either.
            WHEN k.fitness = 'cleaning' AND k.address IS NOT NULL AND asker.rank < leases.rank_in(leases.yielded_tier(), 0)
                THEN 'cleaning'
        END AS grade
        FROM leases.keys k LEFT JOIN leases.leases l ON l.lease_id = k.lease_id
        WHERE k.key = wanted AND asker.starts_at IS NULL
    ) graded
    WHERE graded.grade IS NOT NULL
    UNION ALL
    SELECT 'frozen', NULL, wanted FROM leases.closure_at(wanted) WHERE NOT asker.overrides AND asker.starts_at IS NULL
    UNION ALL
    SELECT o.* FROM leases.obstacles_in_span(wanted, asker) o WHERE asker.until IS NOT NULL
    UNION ALL
    SELECT 'earmarked', NULL, wanted
    WHERE asker.starts_at IS NULL AND EXISTS (
        SELECT FROM leases.earmarks e
        WHERE e.key = wanted AND (SELECT n.rank FROM leases.lines n WHERE n.list_id = e.list_id) < asker.rank
    )
$$;

-- Its grade is 'free' if all the keys are.
CREATE FUNCTION leases.worst_obstacle(wanted text[], asker leases.asker) RETURNS leases.obstacle
LANGUAGE plpgsql STABLE AS $$
DECLARE
    worst leases.obstacle := ROW ('free', NULL, NULL);
    obstacle leases.obstacle;
BEGIN
    FOR obstacle IN SELECT o.* FROM unnest(wanted) named, leases.obstacles_at(named, asker) o LOOP
        IF obstacle.grade > worst.grade OR (obstacle.grade = worst.grade AND obstacle.free_at > worst.free_at) THEN
            worst := obstacle;
        END IF;
    END LOOP;
    RETURN worst;
END $$;

CREATE FUNCTION leases.key_state(wanted text, with_health boolean DEFAULT false) RETURNS jsonb LANGUAGE plpgsql STABLE
-- Readers call it too, and would plan it again for each key.
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
BEGIN
    RETURN (
        SELECT jsonb_build_object(
            'key', wanted,
            'lease', to_jsonb(l) - '{keys,parts}'::text[],
            'pins', k.pins,
            'stopping', (
                SELECT jsonb_build_object('holder', s.holder, 'stop_by', s.stop_by) FROM leases.leases s
                WHERE s.lease_id = (k.pins->'lease'->>'lease_id')::uuid
            ),
            'freezes', k.freezes,
            'bed_keys', CASE WHEN starts_with(wanted, 'shared/') THEN (
                SELECT jsonb_object_agg(m.id, m.bed_key) FROM leases.freezes_and_pins_on(ARRAY[wanted]) m
            ) END,
            'closure', (SELECT to_jsonb(c) FROM leases.closure_at(wanted) c),
            'condition', CASE WHEN k.fitness > 'free' OR (with_health AND k.fitness IS NOT NULL) THEN leases.condition_at(wanted) END,
            'free_at', (
                SELECT o.free_at FROM leases.obstacles_at(wanted, (0, false, NULL, NULL, NULL, NULL)) o WHERE k.fitness IS DISTINCT FROM 'unhealthy'
                ORDER BY o.grade DESC LIMIT 1
            ),
            'earmarked', EXISTS (SELECT FROM leases.earmarks e WHERE e.key = wanted)
        )
        FROM (SELECT) always
        LEFT JOIN leases.keys k ON k.key = wanted LEFT JOIN leases.leases l ON l.lease_id = k.lease_id
    );
END $$;
