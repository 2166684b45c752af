-- How leases end. No task cleans up: each change first ends the leases that are due.

CREATE OR REPLACE FUNCTION leases.finish(lease leases.leases, cause text, actor text, reason text, now timestamptz)
RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    answer jsonb;
BEGIN
    IF cause IN ('END_CAUSE_FORCED', 'END_CAUSE_PREEMPTED', 'END_CAUSE_RECLAIMED') THEN
        PERFORM leases.raise_tokens(lease);
    END IF;
    PERFORM leases.free_keys(lease);
    IF lease.state = 'LEASE_STATE_SUSPENDED' THEN
        PERFORM leases.dequeue(w) FROM leases.waiters w WHERE w.resumes = lease.lease_id;
    ELSIF lease.queued_at IS NOT NULL AND lease.confirm_by IS NOT NULL THEN
        UPDATE leases.waiters w SET offered = NULL WHERE w.offered = lease.lease_id;
    END IF;
    lease.state := 'LEASE_STATE_ENDED';
    lease.ended_at := least(now, lease.expires_at, lease.confirm_by);
    lease.end_cause := cause;
    lease.end_actor := actor;
    lease.end_reason := reason;
    lease.yield_by := NULL;
    lease.maintainer := NULL;
    answer := leases.save(lease, 'EVENT_KIND_ENDED', actor, reason, now);
    IF lease.purpose = 'PURPOSE_MAINTENANCE' AND lease.confirm_by IS NULL
        AND cause IN ('END_CAUSE_EXPIRED', 'END_CAUSE_RECLAIMED')
    THEN
        PERFORM leases.freeze_keys(lease.keys, lease.holder, 'maintenance ended unreleased, so it may be half wired', now);
    END IF;
    RETURN answer;
END $$;

-- Whether a command comes from outside the process that a heartbeat lease is for.
CREATE OR REPLACE FUNCTION leases.may_be_running(lease leases.leases, command jsonb) RETURNS boolean
LANGUAGE sql IMMUTABLE AS $$
    SELECT lease.term = 'TERM_HEARTBEAT' AND command @> '{"process_may_be_running": true}'
$$;

-- Ends a lease whose holder has not said that it has stopped. A heartbeat lease's process counts on its keys until the
-- expiry, and may not even hear of the ending, so they stay pinned until then unless it is known to have stopped.
CREATE OR REPLACE FUNCTION leases.take_away(lease leases.leases, cause text, actor text, reason text, now timestamptz)
RETURNS jsonb LANGUAGE plpgsql AS $$
BEGIN
    IF lease.term = 'TERM_HEARTBEAT' AND lease.state = 'LEASE_STATE_ACTIVE' THEN
        PERFORM leases.set_pin(
            'lease', lease.lease_id::text, lease, lease.keys, false, 'service:leases', 'until its process has stopped', now
        );
        lease.stop_by := lease.expires_at;
    END IF;
    RETURN leases.finish(lease, cause, actor, reason, now);
END $$;

CREATE OR REPLACE FUNCTION leases.stop_waiting_for(lease leases.leases, reason text, now timestamptz)
RETURNS leases.leases LANGUAGE plpgsql AS $$
BEGIN
    PERFORM leases.unpin('lease', lease.lease_id::text, jsonb_build_object('actor', 'service:leases', 'reason', reason), now);
    RETURN (SELECT l FROM leases.leases l WHERE l.lease_id = lease.lease_id);
END $$;

CREATE OR REPLACE FUNCTION leases.release(lease leases.leases, cause text, command jsonb, now timestamptz)
RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    has_stopped boolean := cause <> 'END_CAUSE_FORCED' AND NOT leases.may_be_running(lease, command);
BEGIN
    IF lease.ended_at IS NOT NULL THEN
        IF lease.stop_by IS NOT NULL AND has_stopped THEN
            lease := leases.stop_waiting_for(lease, 'its process has stopped', now);
        END IF;
        RETURN leases.answer(lease) || '{"already_ended": true}';
    ELSIF has_stopped THEN
        RETURN leases.finish(lease, cause, command->>'caller', command->>'reason', now);
    END IF;
    RETURN leases.take_away(lease, cause, command->>'caller', command->>'reason', now);
END $$;

CREATE OR REPLACE FUNCTION leases.reclaim(lease leases.leases, command jsonb, now timestamptz) RETURNS jsonb
LANGUAGE plpgsql AS $$
BEGIN
    -- From anywhere else a live process looks just like a dead one.
    IF (lease.process @> (command->'witness')) IS NOT TRUE THEN
        RETURN leases.conflict(lease, 'out of sight');
    END IF;
    RETURN leases.release(lease, 'END_CAUSE_RECLAIMED', command, now);
END $$;

CREATE OR REPLACE FUNCTION leases.settle(now timestamptz) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    lease leases.leases;
    waiter leases.waiters;
BEGIN
    IF (leases.next_due() <= now) IS NOT TRUE THEN
        RETURN;
    END IF;
    FOR lease IN
        SELECT l.* FROM leases.leases l WHERE l.ended_at IS NULL AND least(l.expires_at, l.confirm_by) <= now
        ORDER BY least(l.expires_at, l.confirm_by)
    LOOP
        PERFORM leases.finish(
            lease, CASE WHEN lease.confirm_by IS NULL THEN 'END_CAUSE_EXPIRED' ELSE 'END_CAUSE_LAPSED' END, NULL, NULL, now
        );
    END LOOP;
    FOR lease IN SELECT l.* FROM leases.leases l WHERE l.stop_by <= now LOOP
        PERFORM leases.stop_waiting_for(lease, 'its TTL has passed', now);
    END LOOP;
    FOR waiter IN SELECT w.* FROM leases.waiters w WHERE w.in_line AND least(w.deadline, w.absent_at) <= now LOOP
        PERFORM leases.step_aside(waiter);
    END LOOP;
    -- Before pre-empting, so that nobody is forced out for a maintainer who has gone.
    PERFORM leases.serve_queue(now);
    FOR lease IN SELECT l.* FROM leases.preemptible() l WHERE l.yield_by <= now LOOP
        PERFORM leases.take_away(lease, 'END_CAUSE_PREEMPTED', lease.maintainer, 'for maintenance', now);
    END LOOP;
    PERFORM leases.serve_queue(now);
END $$;

-- When time alone next changes something. Null if it never does.
CREATE OR REPLACE FUNCTION leases.next_due() RETURNS timestamptz LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN least(
        (SELECT min(least(l.expires_at, l.confirm_by)) FROM leases.leases l WHERE l.ended_at IS NULL),
        (SELECT min(least(w.deadline, w.absent_at)) FROM leases.waiters w WHERE w.in_line),
        (SELECT min(l.stop_by) FROM leases.leases l WHERE l.stop_by IS NOT NULL),
        (SELECT min(l.yield_by) FROM leases.preemptible() l)
    );
END $$;

-- For readers. It takes the lock only if something is due, since an extension may be about to commit. Gives the time as
-- of which the tables are settled.
CREATE OR REPLACE FUNCTION leases.catch_up() RETURNS timestamptz LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    now timestamptz := clock_timestamp();
BEGIN
    IF leases.next_due() <= now THEN
        PERFORM leases.change('{"action": "settle"}');
    END IF;
    RETURN now;
END $$;
