-- Checks the state against the events, rebuilds it from them, and prunes them.

CREATE OR REPLACE FUNCTION leases.leases_from_events() RETURNS SETOF leases.leases LANGUAGE sql STABLE AS $$
    SELECT recorded.*
    FROM (
        SELECT DISTINCT ON (e.lease_id) e.lease FROM leases.events e WHERE e.lease_id IS NOT NULL
        ORDER BY e.lease_id, e.sequence DESC
    ) latest, jsonb_populate_record(NULL::leases.leases, latest.lease) recorded
$$;

CREATE OR REPLACE FUNCTION leases.keys_from_events() RETURNS SETOF leases.keys LANGUAGE sql STABLE AS $$
    SELECT tokens.key, tokens.token, held.lease_id
    FROM (SELECT e.key, max(e.token) AS token FROM leases.event_keys e WHERE e.token > 0 GROUP BY e.key) tokens
    LEFT JOIN (
        SELECT unnest(l.keys) AS key, l.lease_id FROM leases.leases_from_events() l
        WHERE l.state IN ('LEASE_STATE_PROVISIONAL', 'LEASE_STATE_ACTIVE')
    ) held ON held.key = tokens.key
$$;

CREATE OR REPLACE FUNCTION leases.audit(command jsonb, now timestamptz) RETURNS jsonb LANGUAGE plpgsql
SET enable_seqscan = on SET plan_cache_mode = force_custom_plan AS $$
DECLARE
    lease_ids uuid[] := ARRAY(
        SELECT coalesce(live.lease_id, recorded.lease_id)
        FROM leases.leases live FULL JOIN leases.leases_from_events() recorded USING (lease_id)
        WHERE live IS DISTINCT FROM recorded ORDER BY 1
    );
    differing_keys text[] := ARRAY(
        SELECT coalesce(live.key, recorded.key) FROM leases.keys live FULL JOIN leases.keys_from_events() recorded USING (key)
        WHERE (coalesce(live.token, 0), live.lease_id) IS DISTINCT FROM (coalesce(recorded.token, 0), recorded.lease_id)
        ORDER BY 1
    );
BEGIN
    IF (command->'rebuild')::boolean THEN
        DELETE FROM leases.leases l WHERE l.lease_id = ANY (lease_ids);
        INSERT INTO leases.leases SELECT l.* FROM leases.leases_from_events() l WHERE l.lease_id = ANY (lease_ids);
        DELETE FROM leases.keys k WHERE k.key = ANY (differing_keys);
        INSERT INTO leases.keys SELECT k.* FROM leases.keys_from_events() k WHERE k.key = ANY (differing_keys);
        DELETE FROM leases.blocks;
        UPDATE leases.alternatives a SET grade = 0, free_at = NULL WHERE a.grade > 0;
    END IF;
    RETURN jsonb_build_object('lease_ids', lease_ids[:1000], 'keys', differing_keys[:1000]);
END $$;

-- Keeps all events of a live lease, and each key's last event, which holds its token.
CREATE OR REPLACE FUNCTION leases.prune(command jsonb, now timestamptz) RETURNS jsonb LANGUAGE plpgsql
SET enable_seqscan = on SET plan_cache_mode = force_custom_plan AS $$
DECLARE
    cutoff timestamptz := now - leases.span(command->'older_than');
    deleted bigint;
BEGIN
    DELETE FROM leases.events e
    WHERE e.at < cutoff
        AND NOT EXISTS (SELECT FROM leases.leases l WHERE l.lease_id = e.lease_id AND l.ended_at IS NULL)
        AND NOT EXISTS (
            SELECT FROM (SELECT max(k.sequence) AS sequence FROM leases.event_keys k GROUP BY k.key) latest
            WHERE latest.sequence = e.sequence
        );
    GET DIAGNOSTICS deleted = ROW_COUNT;
    DELETE FROM leases.event_keys k WHERE NOT EXISTS (SELECT FROM leases.events e WHERE e.sequence = k.sequence);
    DELETE FROM leases.leases l
    WHERE l.ended_at IS NOT NULL AND NOT EXISTS (SELECT FROM leases.events e WHERE e.lease_id = l.lease_id);
    DELETE FROM leases.requests r WHERE r.created_at < cutoff;
    RETURN jsonb_build_object('events_deleted', deleted);
END $$;
