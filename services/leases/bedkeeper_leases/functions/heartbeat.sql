-- A heartbeat moves a lease's expiry. With none for one TTL, the lease ends in deadlines.sql.
--
-- Heartbeats do not take the lease lock, so no other work can hold them up. They lock only their own leases' rows.

-- One answer for each. It is null if a change has the lease just now, or if the lease is due. That one is sent again.
CREATE FUNCTION leases.heartbeats(beats jsonb) RETURNS SETOF jsonb LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET jit = off AS $$
BEGIN
    PERFORM leases.commit_durably();
    FOR number IN 0 .. jsonb_array_length(beats) - 1 LOOP
        RETURN NEXT leases.heartbeat(leases.parsed(NULL::leases.heartbeat, beats->number));
    END LOOP;
END $$;

CREATE FUNCTION leases.heartbeat(beat leases.heartbeat) RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    lease leases.leases;
    refusal jsonb;
    now timestamptz;
    promised interval;
BEGIN
    -- It never waits for a row while it holds others, which could deadlock with a change.
    SELECT l.* INTO lease FROM leases.leases l WHERE l.lease_id = beat.lease_id FOR UPDATE SKIP LOCKED;
    IF NOT FOUND THEN
        RETURN leases.unless_found(leases.find_lease(beat.lease_id));
    END IF;
    now := clock_timestamp();
    refusal := coalesce(leases.unless_holder(lease, beat.caller), leases.unless_usable(lease));
    IF leases.is_due(lease, now) THEN
        RETURN NULL;
    ELSIF refusal IS NOT NULL THEN
        RETURN refusal;
    ELSIF lease.term <> 'TERM_HEARTBEAT' THEN
        RETURN leases.conflict(lease, 'a booking');
    END IF;
    promised := make_interval(secs => lease.ttl_seconds);
    -- A holder counts on a whole TTL from any answer, so only a refusal stops it in time for a reservation.
    IF now + promised > lease.must_end_by THEN
        RETURN leases.refusal('REASON_LEASE_EXPIRED', jsonb_build_object('lease_id', lease.lease_id, 'must_end_by', lease.must_end_by));
    END IF;
    lease.renewer := coalesce(lease.renewer, beat.renewer);
    -- An expiry that has yet to follow a step of the clock is sure to keep only one TTL.
    IF lease.renewer = beat.renewer AND NOT leases.must_follow_clock() THEN
        IF leases.is_stopping(now) THEN
            promised := least(promised + leases.restart_allowance(), leases.time_between(now, lease.must_end_by));
        END IF;
        -- Only the newest heartbeat takes time back. An older one may have been overtaken by a longer promise.
        IF beat.number > coalesce(lease.beat_number, 0) THEN
            lease.beat_number := beat.number;
            lease.expires_at := least(lease.expires_at, now + make_interval(secs => beat.counts_on_seconds));
        END IF;
    END IF;
    -- The holder counts on the last expiry that it was given, even if the clock has since stepped back.
    lease.expires_at := greatest(lease.expires_at, now + promised);
    UPDATE leases.leases l SET expires_at = lease.expires_at, renewer = lease.renewer, beat_number = lease.beat_number
    WHERE l.lease_id = lease.lease_id;
    RETURN leases.answer(lease) || jsonb_build_object('promised_seconds', extract(epoch FROM promised));
END $$;
