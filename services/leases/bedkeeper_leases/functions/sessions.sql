-- An agent pins a device, in the name of the service "agent", while a session is open on it. It cuts the session as soon
-- as the lease no longer allows it, and then unpins. A refusal with "is_cutting" is worth a short wait for that.

-- Asks the agents to cut a lease's sessions, though the lease still allows them. Null if it has none.
CREATE FUNCTION leases.unless_sessions_ended(lease leases.leases, actor text, now timestamptz) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
    agent text := (SELECT min(k.pins #>> '{agent,lab_host}') FROM leases.keys k WHERE k.key = ANY (lease.keys));
    asked text[];
BEGIN
    IF agent IS NULL THEN
        RETURN NULL;
    END IF;
    WITH marked AS (
        UPDATE leases.keys k SET pins = jsonb_set(k.pins, '{agent,must_end}', 'true')
        WHERE k.key = ANY (lease.keys) AND NOT k.pins->'agent' ? 'must_end' RETURNING k.key
    )
    SELECT array_agg(marked.key ORDER BY marked.key) INTO asked FROM marked;
    IF asked IS NOT NULL THEN
        PERFORM leases.record('EVENT_KIND_PINNED', asked, lease, actor, 'its sessions must end, for a transfer', now);
    END IF;
    RETURN leases.conflict(lease, 'in session') || jsonb_build_object('agent', agent, 'is_cutting', true);
END $$;

-- Whether a request that was refused lacks a key which only the sessions of a lease that has just ended still pin. The
-- offer names one alternative, and the hints that its search left name what is in the way of the others.
CREATE FUNCTION leases.is_cutting(offer leases.offer, list bigint, now timestamptz) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (
        SELECT FROM leases.pins p JOIN leases.leases l ON l.lease_id = p.lease_id
        WHERE p.retired_at IS NULL AND p.service = 'agent' AND l.ended_at > now - interval '5 s' AND (
            p.keys && offer.keys OR EXISTS (SELECT FROM leases.hint_keys h WHERE h.key = ANY (p.keys) AND h.list_id = list)
        )
    );
END $$;
