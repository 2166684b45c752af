-- When the database's clock steps back, the deadlines step back with it. Otherwise a dead holder would keep its keys for
-- as long as the step.

-- How far the clock is behind the latest time that a replica has seen. The true step is at least as long, so no deadline
-- comes early. Null for a step too small to matter.
CREATE FUNCTION leases.clock_step() RETURNS interval LANGUAGE plpgsql AS $$
DECLARE
    seen timestamptz := (SELECT max(r.seen_at) FROM leases.replicas r WHERE r.replica IS NOT NULL);
    seconds float8 := extract(epoch FROM seen - clock_timestamp());
BEGIN
    RETURN CASE WHEN seconds > 2 THEN make_interval(secs => seconds) END;
END $$;

CREATE FUNCTION leases.must_follow_clock() RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RETURN leases.clock_step() IS NOT NULL OR (SELECT min(s.noticed_at) FROM leases.clock_steps s) IS NOT NULL;
END $$;

-- False if the time slice ran out first.
CREATE FUNCTION leases.follow_clock(now timestamptz) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    step interval := leases.clock_step();
    pending leases.clock_steps;
    lease leases.leases;
BEGIN
    IF step IS NOT NULL THEN
        UPDATE leases.replicas r SET seen_at = r.seen_at - step, steady_since = r.steady_since - step;
        UPDATE leases.waiters w SET queued_at = w.queued_at - step, deadline = w.deadline - step, absent_at = w.absent_at - step;
        UPDATE leases.leases l SET stop_by = greatest(l.stop_by - step, now + make_interval(secs => l.ttl_seconds))
        WHERE l.stop_by IS NOT NULL;
        UPDATE leases.conditions c SET claim_until = c.claim_until - step, claimed_at = c.claimed_at - step WHERE c.claim_id IS NOT NULL;
        UPDATE leases.conditions c SET asked_at = c.asked_at - step WHERE c.asked_at IS NOT NULL;
        INSERT INTO leases.clock_steps VALUES (now, step, 0);
        PERFORM leases.drop_all_hints();
    END IF;
    FOR pending IN SELECT s.* FROM leases.clock_steps s ORDER BY s.noticed_at LOOP
        LOOP
            -- A heartbeat between the step and now has promised a whole TTL, and could not move the expiry.
            UPDATE leases.leases l
            SET expires_at = greatest(l.expires_at - pending.step, clock_timestamp() + make_interval(secs => l.ttl_seconds)),
                confirm_by = l.confirm_by - pending.step, yield_by = l.yield_by - pending.step
            WHERE l.lease_id = (
                SELECT n.lease_id FROM leases.leases n WHERE n.ended_at IS NULL AND n.serial > pending.done_through
                ORDER BY n.serial LIMIT 1
            ) RETURNING l.* INTO lease;
            EXIT WHEN NOT FOUND;
            PERFORM leases.save(
                lease, 'EVENT_KIND_EXTENDED', 'service:leases',
                format('the database''s clock stepped back %s s, and its times with it', round(extract(epoch FROM pending.step))),
                now
            );
            pending.done_through := lease.serial;
            IF leases.is_out_of_time(now) THEN
                UPDATE leases.clock_steps s SET done_through = lease.serial WHERE s.noticed_at = pending.noticed_at;
                RETURN false;
            END IF;
        END LOOP;
        DELETE FROM leases.clock_steps s WHERE s.noticed_at = pending.noticed_at;
    END LOOP;
    RETURN true;
END $$;
