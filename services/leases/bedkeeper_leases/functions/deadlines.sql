-- What time alone changes. No task cleans up: each change first applies the deadlines that have passed.

CREATE FUNCTION leases.apply_deadlines(now timestamptz) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    lease leases.leases;
    waiter leases.waiters;
BEGIN
    IF (leases.next_deadline() <= now) IS NOT TRUE THEN
        RETURN;
    END IF;
    FOR lease IN
        SELECT l.* FROM leases.leases l WHERE l.ended_at IS NULL AND least(l.expires_at, l.confirm_by) <= now
        ORDER BY least(l.expires_at, l.confirm_by)
    LOOP
        PERFORM leases.finish(
            lease, CASE WHEN lease.confirm_by IS NULL THEN 'END_CAUSE_EXPIRED'::leases.end_cause ELSE 'END_CAUSE_LAPSED' END,
            NULL, NULL, now
        );
    END LOOP;
    FOR lease IN SELECT l.* FROM leases.leases l WHERE l.stop_by <= now LOOP
        PERFORM leases.stop_waiting_for(lease, 'its TTL has passed', now);
    END LOOP;
    FOR waiter IN SELECT w.* FROM leases.waiters w WHERE w.in_line AND least(w.deadline, w.absent_at) <= now LOOP
        PERFORM leases.take_out_of_line(waiter);
    END LOOP;
    -- Before pre-empting, so that nobody is forced out for a maintainer who has gone.
    PERFORM leases.serve_queue(now);
    FOR lease IN SELECT l.* FROM leases.preemptible() l WHERE l.yield_by <= now LOOP
        PERFORM leases.end_running(lease, 'END_CAUSE_PREEMPTED', lease.maintainer, 'for maintenance', now);
    END LOOP;
    PERFORM leases.serve_queue(now);
END $$;

-- Null if there is none.
CREATE FUNCTION leases.next_deadline() RETURNS timestamptz LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN least(
        (SELECT min(least(l.expires_at, l.confirm_by)) FROM leases.leases l WHERE l.ended_at IS NULL),
        (SELECT min(least(w.deadline, w.absent_at)) FROM leases.waiters w WHERE w.in_line),
        (SELECT min(l.stop_by) FROM leases.leases l WHERE l.stop_by IS NOT NULL),
        (SELECT min(l.yield_by) FROM leases.preemptible() l)
    );
END $$;

-- For readers. If a deadline has passed it takes the lock, since an extension may be about to commit. Gives the time up
-- to which all deadlines have been applied.
CREATE FUNCTION leases.catch_up() RETURNS timestamptz LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    now timestamptz := clock_timestamp();
BEGIN
    IF leases.next_deadline() <= now THEN
        PERFORM leases.change('[]');
    END IF;
    RETURN now;
END $$;
