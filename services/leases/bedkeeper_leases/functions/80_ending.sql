-- How leases end. No task cleans up: each change first ends the leases that are due.

CREATE OR REPLACE FUNCTION leases.finish(lease leases.leases, cause text, actor text, reason text, now timestamptz)
RETURNS jsonb LANGUAGE plpgsql AS $$
BEGIN
    IF cause = 'END_CAUSE_FORCED' THEN
        PERFORM leases.raise_tokens(lease);
    END IF;
    PERFORM leases.free_keys(lease);
    lease.state := 'LEASE_STATE_ENDED';
    lease.ended_at := least(now, lease.expires_at, lease.confirm_by);
    lease.end_cause := cause;
    lease.end_actor := actor;
    lease.end_reason := reason;
    RETURN leases.save(lease, 'EVENT_KIND_ENDED', actor, reason, now);
END $$;

CREATE OR REPLACE FUNCTION leases.release(lease leases.leases, cause text, command jsonb, now timestamptz)
RETURNS jsonb LANGUAGE plpgsql AS $$
BEGIN
    IF lease.ended_at IS NOT NULL THEN
        RETURN leases.answer(lease) || '{"already_ended": true}';
    END IF;
    RETURN leases.finish(lease, cause, command->>'caller', command->>'reason', now);
END $$;

CREATE OR REPLACE FUNCTION leases.settle(now timestamptz) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    lease leases.leases;
BEGIN
    FOR lease IN
        SELECT l.* FROM leases.leases l WHERE l.ended_at IS NULL AND least(l.expires_at, l.confirm_by) <= now
        ORDER BY least(l.expires_at, l.confirm_by)
    LOOP
        PERFORM leases.finish(
            lease, CASE WHEN lease.confirm_by IS NULL THEN 'END_CAUSE_EXPIRED' ELSE 'END_CAUSE_LAPSED' END, NULL, NULL, now
        );
    END LOOP;
END $$;

-- For readers. It takes the lock only if a lease is due, since an extension may be about to commit. Gives the time as
-- of which the tables are settled.
CREATE OR REPLACE FUNCTION leases.catch_up() RETURNS timestamptz LANGUAGE plpgsql AS $$
DECLARE
    now timestamptz := clock_timestamp();
BEGIN
    IF (SELECT min(least(l.expires_at, l.confirm_by)) FROM leases.leases l WHERE l.ended_at IS NULL) <= now THEN
        PERFORM leases.change('{"action": "settle"}');
    END IF;
    RETURN now;
END $$;
