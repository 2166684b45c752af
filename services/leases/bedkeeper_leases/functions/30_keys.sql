-- Who has a key, and its token.

CREATE OR REPLACE FUNCTION leases.take_keys(lease leases.leases) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    taken int;
BEGIN
    INSERT INTO leases.keys AS k (key, token, lease_id) SELECT unnest(lease.keys), 1, lease.lease_id
    ON CONFLICT ON CONSTRAINT one_row_per_key
    DO UPDATE SET token = k.token + 1, lease_id = excluded.lease_id WHERE k.lease_id IS NULL;
    GET DIAGNOSTICS taken = ROW_COUNT;
    IF taken <> cardinality(lease.keys) THEN
        RAISE unique_violation USING MESSAGE = 'a key already has a holder', CONSTRAINT = 'one_row_per_key';
    END IF;
END $$;

CREATE OR REPLACE FUNCTION leases.raise_tokens(lease leases.leases) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE leases.keys k SET token = k.token + 1 WHERE k.key = ANY (lease.keys) AND k.lease_id = lease.lease_id;
END $$;

CREATE OR REPLACE FUNCTION leases.free_keys(lease leases.leases) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE leases.keys k SET lease_id = NULL WHERE k.key = ANY (lease.keys) AND k.lease_id = lease.lease_id;
    PERFORM leases.drop_hints(lease.keys);
END $$;

-- No row if the lab is open, or the key has been reopened.
CREATE OR REPLACE FUNCTION leases.closure_at(wanted text) RETURNS SETOF leases.closure LANGUAGE sql STABLE AS $$
    SELECT c.* FROM leases.closure c
    WHERE c.singleton AND (SELECT true FROM leases.reopened_keys r WHERE r.key = wanted) IS NULL
$$;

-- What keeps a key from an asker; no row if nothing does.
--   1  booked until free_at, or earmarked if free_at is -infinity
--   2  held by heartbeat, or pinned: no time can be promised
--   3  under maintenance
--   4  frozen, or closed after a restore
--   5  is kept for what could never be met
CREATE OR REPLACE FUNCTION leases.obstacle_at(wanted text, asker leases.asker) RETURNS SETOF leases.obstacle
LANGUAGE sql STABLE AS $$
    SELECT graded.grade, CASE graded.grade WHEN 1 THEN graded.expires_at END, wanted
    FROM (
        SELECT l.expires_at, CASE
            WHEN k.freezes IS NOT NULL AND NOT asker.overrides THEN 4
            WHEN l.purpose = 'PURPOSE_MAINTENANCE' THEN 3
            WHEN l.term = 'TERM_BOOKING' THEN 1
            WHEN k.lease_id IS NOT NULL OR (k.pins IS NOT NULL AND NOT asker.overrides) THEN 2
            -- Even an override waits for a holder to stop, since that wait has an end.
            WHEN k.pins ? 'lease' THEN 2
        END AS grade
        FROM leases.keys k LEFT JOIN leases.leases l ON l.lease_id = k.lease_id
        WHERE k.key = wanted
    ) graded
    WHERE graded.grade IS NOT NULL
    UNION ALL
    SELECT 4, NULL, wanted FROM leases.closure_at(wanted) WHERE NOT asker.overrides
    UNION ALL
    SELECT 1, '-infinity', wanted
    WHERE EXISTS (
        SELECT FROM leases.earmarks e
        WHERE e.key = wanted AND (SELECT n.rank FROM leases.lines n WHERE n.list_id = e.list_id) < asker.rank
    )
$$;

CREATE OR REPLACE FUNCTION leases.key_state(wanted text) RETURNS jsonb LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT jsonb_build_object(
            'key', wanted,
            'lease', to_jsonb(l) - 'keys',
            'pins', k.pins,
            'stopping', (
                SELECT jsonb_build_object('holder', s.holder, 'stop_by', s.stop_by) FROM leases.leases s
                WHERE s.lease_id = (k.pins->'lease'->>'lease_id')::uuid
            ),
            'freezes', k.freezes,
            'bed_keys', CASE WHEN starts_with(wanted, 'shared/') THEN (
                SELECT jsonb_object_agg(m.id, m.bed_key) FROM leases.marks_on(ARRAY[wanted]) m
            ) END,
            'closure', (SELECT to_jsonb(c) FROM leases.closure_at(wanted) c),
            'free_at', (SELECT o.free_at FROM leases.obstacle_at(wanted, (0, false)) o ORDER BY o.grade DESC LIMIT 1),
            'earmarked', EXISTS (SELECT FROM leases.earmarks e WHERE e.key = wanted)
        )
        FROM (SELECT) always
        LEFT JOIN leases.keys k ON k.key = wanted LEFT JOIN leases.leases l ON l.lease_id = k.lease_id
    );
END $$;

CREATE OR REPLACE FUNCTION leases.address_key(address inet) RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT 'ip/' || host(network(set_masklen(address, CASE family(address) WHEN 4 THEN 24 ELSE 64 END)))
        || '/' || host(address)
$$;
