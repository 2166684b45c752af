-- Writes a lease and its event together.

CREATE OR REPLACE FUNCTION leases.next_sequence() RETURNS bigint LANGUAGE plpgsql AS $$
BEGIN
    -- Under the lock, so events commit in the order of their numbers, with no gap.
    RETURN coalesce((SELECT e.sequence FROM leases.events e ORDER BY e.sequence DESC LIMIT 1), 0) + 1;
END $$;

CREATE OR REPLACE FUNCTION leases.record(
    kind text, keys text[], lease leases.leases, actor text, reason text, now timestamptz
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    number bigint := leases.next_sequence();
BEGIN
    INSERT INTO leases.events (sequence, at, kind, actor, reason, keys, lease_id, lease)
    VALUES (number, now, kind, coalesce(actor, ''), coalesce(reason, ''), keys, lease.lease_id,
        CASE WHEN lease.lease_id IS NOT NULL THEN to_jsonb(lease) END);
    INSERT INTO leases.event_keys (key, sequence, token, pins, freezes)
    SELECT k.key, number, k.token, k.pins, k.freezes FROM leases.keys k WHERE k.key = ANY (record.keys);
    PERFORM pg_notify('bedkeeper_leases', 'event ' || coalesce(lease.lease_id::text, ''));
END $$;

CREATE OR REPLACE FUNCTION leases.save(lease leases.leases, kind text, actor text, reason text, now timestamptz)
RETURNS jsonb LANGUAGE plpgsql AS $$
BEGIN
    lease.version := lease.version + 1;
    UPDATE leases.leases l
    SET version = lease.version, holder = lease.holder, state = lease.state, expires_at = lease.expires_at,
        confirm_by = lease.confirm_by, yield_by = lease.yield_by, maintainer = lease.maintainer,
        ended_at = lease.ended_at, end_cause = lease.end_cause, end_actor = lease.end_actor,
        end_reason = lease.end_reason, stop_by = lease.stop_by, last_freeze = lease.last_freeze
    WHERE l.lease_id = lease.lease_id;
    PERFORM leases.record(kind, lease.keys, lease, actor, reason, now);
    RETURN leases.answer(lease);
END $$;
