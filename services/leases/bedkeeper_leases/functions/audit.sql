-- Checks the state against the events, and rebuilds it from them.

CREATE FUNCTION leases.leases_from_events() RETURNS SETOF leases.leases LANGUAGE sql STABLE AS $$
    SELECT recorded.*
    FROM (
        SELECT DISTINCT ON (e.lease_id) e.lease FROM leases.events e WHERE e.lease_id IS NOT NULL
        ORDER BY e.lease_id, e.sequence DESC
    ) latest, jsonb_populate_record(NULL::leases.leases, latest.lease) recorded
$$;

CREATE FUNCTION leases.keys_from_events() RETURNS SETOF leases.keys LANGUAGE sql STABLE AS $$
    SELECT tokens.key, tokens.token, held.lease_id, tokens.pins, tokens.freezes
    FROM (
        SELECT DISTINCT ON (e.key) e.key, e.token, e.pins, e.freezes FROM leases.event_keys e ORDER BY e.key, e.sequence DESC
    ) tokens
    LEFT JOIN (
        SELECT unnest(l.keys) AS key, l.lease_id FROM leases.leases_from_events() l
        WHERE l.state IN ('LEASE_STATE_PROVISIONAL', 'LEASE_STATE_ACTIVE')
    ) held ON held.key = tokens.key
$$;

-- A lease without what changes between events: a heartbeat's expiry, and the time that a waiter has to confirm.
CREATE FUNCTION leases.recorded_part(lease leases.leases) RETURNS jsonb LANGUAGE sql STABLE AS $$
    SELECT to_jsonb(lease)
        - CASE WHEN lease.term = 'TERM_HEARTBEAT' AND lease.ended_at IS NULL THEN 'expires_at' ELSE '' END
        - CASE WHEN lease.state = 'LEASE_STATE_PROVISIONAL' AND lease.queued_at IS NOT NULL THEN 'confirm_by' ELSE '' END
$$;

CREATE FUNCTION leases.audit(command leases.audit_command, now timestamptz) RETURNS jsonb LANGUAGE plpgsql
SET enable_seqscan = on SET plan_cache_mode = force_custom_plan AS $$
DECLARE
    lease_ids uuid[] := ARRAY(
        SELECT coalesce(live.lease_id, recorded.lease_id)
        FROM leases.leases live FULL JOIN leases.leases_from_events() recorded USING (lease_id)
        WHERE leases.recorded_part(live) IS DISTINCT FROM leases.recorded_part(recorded) ORDER BY 1
    );
    differing_keys text[] := ARRAY(
        SELECT coalesce(live.key, recorded.key) FROM leases.keys live FULL JOIN leases.keys_from_events() recorded USING (key)
        WHERE live IS DISTINCT FROM recorded ORDER BY 1
    );
BEGIN
    IF command.rebuild THEN
        DELETE FROM leases.leases l WHERE l.lease_id = ANY (lease_ids);
        INSERT INTO leases.leases SELECT l.* FROM leases.leases_from_events() l WHERE l.lease_id = ANY (lease_ids);
        UPDATE leases.leases l SET expires_at = now + make_interval(secs => l.ttl_seconds)
        WHERE l.lease_id = ANY (lease_ids) AND l.term = 'TERM_HEARTBEAT' AND l.ended_at IS NULL;
        DELETE FROM leases.keys k WHERE k.key = ANY (differing_keys);
        INSERT INTO leases.keys SELECT k.* FROM leases.keys_from_events() k WHERE k.key = ANY (differing_keys);
        PERFORM leases.drop_all_hints();
    END IF;
    RETURN jsonb_build_object('lease_ids', lease_ids[:1000], 'keys', differing_keys[:1000]);
END $$;
