-- How leases end.

CREATE FUNCTION leases.release(command leases.release_command, sender leases.sender, now timestamptz) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
    lease leases.leases := leases.find_lease(command.lease_id);
    refusal jsonb := leases.unless_holder(lease, sender.caller);
BEGIN
    IF refusal IS NOT NULL THEN
        RETURN refusal;
    ELSIF lease.term = 'TERM_HEARTBEAT' AND command.process_may_be_running THEN
        RETURN leases.end_running(lease, 'END_CAUSE_RELEASED', sender.caller, NULL, now);
    END IF;
    RETURN leases.end_stopped(lease, 'END_CAUSE_RELEASED', sender.caller, now);
END $$;

CREATE FUNCTION leases.force_release(command leases.force_release_command, sender leases.sender, now timestamptz)
RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    lease leases.leases := leases.find_lease(command.lease_id);
BEGIN
    RETURN coalesce(
        leases.unless_found(lease), leases.end_running(lease, 'END_CAUSE_FORCED', sender.caller, command.reason, now)
    );
END $$;

-- The holder has seen that the lease's process has gone.
CREATE FUNCTION leases.reclaim(command leases.reclaim_command, sender leases.sender, now timestamptz) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
    lease leases.leases := leases.find_lease(command.lease_id);
    refusal jsonb := leases.unless_holder(lease, sender.caller);
BEGIN
    IF refusal IS NOT NULL THEN
        RETURN refusal;
    -- From anywhere else a live process looks just like a dead one.
    ELSIF (lease.process @> command.witness) IS NOT TRUE THEN
        RETURN leases.conflict(lease, 'out of sight');
    END IF;
    RETURN leases.end_stopped(lease, 'END_CAUSE_RECLAIMED', sender.caller, now);
END $$;

-- For a lease whose holder has stopped using its keys.
CREATE FUNCTION leases.end_stopped(lease leases.leases, cause leases.end_cause, actor text, now timestamptz)
RETURNS jsonb LANGUAGE plpgsql AS $$
BEGIN
    IF lease.stop_by IS NOT NULL THEN
        lease := leases.stop_waiting_for(lease, 'its process has stopped', now);
    END IF;
    RETURN leases.finish(lease, cause, actor, NULL, now);
END $$;

-- For a lease whose holder may not have. A heartbeat lease's process counts on its keys until the expiry, and may not
-- even hear of the ending, so they stay pinned until then unless it is known to have stopped.
CREATE FUNCTION leases.end_running(lease leases.leases, cause leases.end_cause, actor text, reason text, now timestamptz)
RETURNS jsonb LANGUAGE plpgsql AS $$
BEGIN
    IF lease.term = 'TERM_HEARTBEAT' AND lease.state = 'LEASE_STATE_ACTIVE' THEN
        -- The row lock keeps a heartbeat from moving the expiry after this.
        SELECT l.expires_at INTO lease.expires_at FROM leases.leases l WHERE l.lease_id = lease.lease_id FOR UPDATE;
        PERFORM leases.set_pin(
            'lease', lease.lease_id::text, lease, lease.keys, false, 'service:leases', 'until its process has stopped', now
        );
        lease.stop_by := lease.expires_at;
    END IF;
    RETURN leases.finish(lease, cause, actor, reason, now);
END $$;

CREATE FUNCTION leases.stop_waiting_for(lease leases.leases, reason text, now timestamptz) RETURNS leases.leases
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM leases.clear_pin('lease', lease.lease_id::text, 'service:leases', reason, now);
    RETURN leases.find_lease(lease.lease_id);
END $$;

-- The one way that a lease ends. Safe to repeat.
CREATE FUNCTION leases.finish(lease leases.leases, cause leases.end_cause, actor text, reason text, now timestamptz)
RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    answer jsonb;
    may_need_cleaning boolean;
BEGIN
    IF lease.state = 'LEASE_STATE_ENDED' THEN
        RETURN leases.answer(lease) || '{"already_ended": true}';
    ELSIF cause IN ('END_CAUSE_FORCED', 'END_CAUSE_PREEMPTED', 'END_CAUSE_RECLAIMED') THEN
        PERFORM leases.raise_tokens(lease);
    END IF;
    IF lease.label <> '' THEN
        PERFORM leases.quota_freed(lease.holder);
    END IF;
    SELECT leases.free_keys(lease), leases.remove_locks(lease.holder, lease.keys), leases.note_use(lease) INTO may_need_cleaning;
    IF lease.state = 'LEASE_STATE_SUSPENDED' THEN
        may_need_cleaning := true;
        PERFORM leases.dequeue(w) FROM leases.waiters w WHERE w.resumes = lease.lease_id;
    ELSIF lease.state = 'LEASE_STATE_PROVISIONAL' AND lease.queued_at IS NOT NULL THEN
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
    PERFORM leases.pin_new_names(lease.lease_id, now);
    IF may_need_cleaning AND lease.confirm_by IS NULL THEN
        PERFORM leases.clean_after(lease, now);
    END IF;
    IF lease.purpose = 'PURPOSE_MAINTENANCE' AND lease.confirm_by IS NULL
        AND cause IN ('END_CAUSE_EXPIRED', 'END_CAUSE_RECLAIMED')
    THEN
        PERFORM leases.set_freeze(lease.keys, lease.holder, 'maintenance ended unreleased, so it may be half wired', now);
    END IF;
    RETURN answer;
END $$;
