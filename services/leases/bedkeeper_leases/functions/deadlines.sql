-- What time alone changes. No task cleans up: each change first applies the deadlines that have passed.

-- False if the time slice ran out first.
CREATE FUNCTION leases.apply_deadlines(now timestamptz) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    has_worked boolean := false;
BEGIN
    WHILE leases.next_deadline() <= now LOOP
        IF has_worked AND leases.is_out_of_time(now) THEN
            RETURN false;
        END IF;
        PERFORM leases.apply_one_deadline(now);
        has_worked := true;
    END LOOP;
    RETURN true;
END $$;

-- Its lease_id is null if no lease is due. Sorting is off for the same reason as in leases.next_deadline.
CREATE FUNCTION leases.lock_first_due(now timestamptz, OUT lease leases.leases) LANGUAGE plpgsql SET enable_sort = off AS $$
BEGIN
    -- The row lock waits for a heartbeat that came in time and has yet to commit.
    SELECT l.* INTO lease FROM leases.leases l WHERE l.ended_at IS NULL AND least(l.expires_at, l.confirm_by) <= now
    ORDER BY least(l.expires_at, l.confirm_by) LIMIT 1 FOR UPDATE;
END $$;

CREATE FUNCTION leases.apply_one_deadline(now timestamptz) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    lease leases.leases;
    waiter leases.waiters;
    reservation leases.reservations;
BEGIN
    lease := leases.lock_first_due(now);
    IF lease.lease_id IS NOT NULL THEN
        PERFORM leases.finish(
            lease, CASE WHEN lease.confirm_by IS NULL THEN 'END_CAUSE_EXPIRED'::leases.end_cause ELSE 'END_CAUSE_LAPSED' END,
            NULL, NULL, now
        );
        RETURN;
    END IF;
    SELECT l.* INTO lease FROM leases.leases l WHERE l.stop_by <= now ORDER BY l.stop_by LIMIT 1;
    IF FOUND THEN
        PERFORM leases.stop_waiting_for(lease, 'its TTL has passed', now);
        RETURN;
    END IF;
    SELECT r.* INTO reservation FROM leases.reservations r WHERE r.state = 'RESERVATION_STATE_PENDING' AND r.ends_at <= now
    ORDER BY r.ends_at LIMIT 1;
    IF FOUND THEN
        PERFORM leases.close_reservation(reservation, 'RESERVATION_STATE_MISSED', NULL, now);
        RETURN;
    END IF;
    UPDATE leases.lines n SET needs_review = true, fits_until = NULL WHERE n.fits_until <= now;
    IF FOUND THEN
        RETURN;
    END IF;
    SELECT w.* INTO waiter FROM leases.waiters w WHERE w.in_line AND least(w.deadline, w.absent_at) <= now
    ORDER BY least(w.deadline, w.absent_at) LIMIT 1;
    IF FOUND THEN
        PERFORM leases.take_out_of_line(waiter);
    -- The queue comes first, so that nobody is forced out for a maintainer who has gone.
    ELSIF leases.serve_queue(now) THEN
        PERFORM leases.end_running(l, 'END_CAUSE_PREEMPTED', l.maintainer, 'for maintenance', now)
        FROM (SELECT p.* FROM leases.preemptible() p WHERE p.yield_by <= now ORDER BY p.yield_by LIMIT 1) due
        JOIN leases.leases l USING (lease_id);
    END IF;
END $$;

-- Whether time has ended this lease, and no change has recorded that yet.
CREATE FUNCTION leases.is_due(lease leases.leases, now timestamptz) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF lease.yield_by <= now AND lease.expires_at > now THEN
        RETURN EXISTS (SELECT FROM leases.preemptible() l WHERE l.lease_id = lease.lease_id);
    END IF;
    RETURN lease.ended_at IS NULL AND least(lease.expires_at, lease.confirm_by) <= now;
END $$;

-- Null if there is none. By statistics that were taken while the lab was idle, any index of live leases looks as good as
-- the one in due order. With min(), or with sorting allowed, every change could then read them all.
CREATE FUNCTION leases.next_deadline() RETURNS timestamptz LANGUAGE plpgsql STABLE SET enable_sort = off AS $$
BEGIN
    RETURN least(
        (SELECT least(l.expires_at, l.confirm_by) FROM leases.leases l WHERE l.ended_at IS NULL ORDER BY 1 LIMIT 1),
        (SELECT least(w.deadline, w.absent_at) FROM leases.waiters w WHERE w.in_line ORDER BY 1 LIMIT 1),
        (SELECT l.stop_by FROM leases.leases l WHERE l.stop_by IS NOT NULL ORDER BY l.stop_by LIMIT 1),
        (SELECT r.ends_at FROM leases.reservations r WHERE r.state = 'RESERVATION_STATE_PENDING' ORDER BY r.ends_at LIMIT 1),
        (SELECT n.fits_until FROM leases.lines n WHERE n.fits_until IS NOT NULL ORDER BY n.fits_until LIMIT 1),
        (SELECT l.yield_by FROM leases.preemptible() l ORDER BY l.yield_by LIMIT 1)
    );
END $$;

-- For readers: the time now, or null if a deadline has passed that no change has applied yet. Only a change can tell
-- what then happens, since an extension may be about to commit.
CREATE FUNCTION leases.on_time_at() RETURNS timestamptz LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    now timestamptz := clock_timestamp();
BEGIN
    RETURN CASE WHEN (leases.next_deadline() <= now) IS NOT TRUE AND NOT leases.must_follow_clock() THEN now END;
END $$;
