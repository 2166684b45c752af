-- Writes a lease and its event together.

CREATE FUNCTION leases.next_sequence() RETURNS bigint LANGUAGE plpgsql AS $$
BEGIN
    -- Under the lock, so events commit in the order of their numbers, with no gap.
    RETURN coalesce((SELECT e.sequence FROM leases.events e ORDER BY e.sequence DESC LIMIT 1), 0) + 1;
END $$;

CREATE FUNCTION leases.record(
    kind leases.event_kind, keys text[], lease leases.leases, actor text, reason text, now timestamptz
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    number bigint := leases.next_sequence();
BEGIN
    INSERT INTO leases.events (sequence, at, kind, actor, reason, keys, lease_id, lease)
    VALUES (number, now, kind, coalesce(actor, ''), coalesce(reason, ''), keys, lease.lease_id,
        CASE WHEN lease.lease_id IS NOT NULL THEN to_jsonb(lease) END);
    INSERT INTO leases.event_keys (key, sequence, token, pins, freezes)
    SELECT k.key, number, k.token, k.pins, k.freezes FROM leases.keys k WHERE k.key = ANY (record.keys);
END $$;

CREATE FUNCTION leases.save(lease leases.leases, kind leases.event_kind, actor text, reason text, now timestamptz)
RETURNS jsonb LANGUAGE plpgsql AS $$
BEGIN
    lease.version := lease.version + 1;
    UPDATE leases.leases l
    SET version = lease.version, holder = lease.holder, keys = lease.keys, state = lease.state,
        expires_at = lease.expires_at, confirm_by = lease.confirm_by, yield_by = lease.yield_by,
        maintainer = lease.maintainer, ended_at = lease.ended_at, end_cause = lease.end_cause,
        end_actor = lease.end_actor, end_reason = lease.end_reason, stop_by = lease.stop_by,
        last_freeze = lease.last_freeze
    WHERE l.lease_id = lease.lease_id;
    PERFORM leases.record(kind, lease.keys, lease, actor, reason, now);
    RETURN leases.answer(lease);
END $$;

-- Wakes the watchers on every replica. A notification holds under 8,000 bytes.
CREATE FUNCTION leases.announce_events(first bigint) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_notify('bedkeeper_leases', 'event ' || string_agg(coalesce(e.lease_id::text, ''), ' '))
    FROM leases.events e WHERE e.sequence >= first GROUP BY (e.sequence - first) / 200;
END $$;
