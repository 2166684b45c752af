-- A holder turns a heartbeat lease into a booking. The lease does not end, so its keys are never free in between.

CREATE FUNCTION leases.keep(command leases.keep_command, sender leases.sender, now timestamptz) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
    lease leases.leases := leases.find_lease(command.lease_id);
    refusal jsonb := coalesce(leases.unless_holder(lease, sender.caller), leases.unless_usable(lease));
    terms leases.terms := leases.terms_for(lease.keys);
BEGIN
    IF refusal IS NOT NULL THEN
        RETURN refusal;
    ELSIF lease.term = 'TERM_BOOKING' THEN
        RETURN leases.conflict(lease, 'booked already');
    -- The maintainer has been told when this lease will give way, and a booking is never forced out.
    ELSIF lease.yield_by IS NOT NULL OR lease.state = 'LEASE_STATE_SUSPENDED' THEN
        RETURN leases.conflict(lease, 'wanted for maintenance');
    ELSIF lease.purpose = 'PURPOSE_MAINTENANCE' AND NOT command.may_maintain THEN
        RETURN leases.refusal('REASON_NOT_AVAILABLE_TO_YOU');
    ELSIF command.duration > terms.per_grant THEN
        RETURN leases.over_cap('per_grant', terms.per_grant);
    ELSIF lease.granted_at + terms.total <= now THEN
        RETURN leases.over_cap('total', terms.total, leases.answer(lease));
    END IF;
    refusal := leases.unless_may_go_on(lease, lease.holder, command.is_admin, now + command.duration, now);
    IF refusal IS NOT NULL THEN
        RETURN refusal;
    END IF;
    lease := leases.as_booking(lease);
    lease.kept_at := now;
    lease.expires_at := least(now + command.duration, lease.granted_at + terms.total, leases.gap_end(lease.keys, leases.asker_of_lease(lease)));
    UPDATE leases.leases l
    SET (term, policy, ttl_seconds, process, renewer, beat_number, kept_at)
        = (lease.term, lease.policy, lease.ttl_seconds, lease.process, lease.renewer, lease.beat_number, lease.kept_at)
    WHERE l.lease_id = lease.lease_id;
    -- Its keys now have a free time, so they are nearer to being free than their hints say.
    PERFORM leases.drop_hints(lease.keys);
    RETURN leases.save(lease, 'EVENT_KIND_EXTENDED', sender.caller, 'kept as a booking', now);
END $$;

-- Events store only kept_at, and leases.lease_at works these out from it.
CREATE FUNCTION leases.as_booking(lease leases.leases) RETURNS leases.leases LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    lease.term := 'TERM_BOOKING';
    lease.policy := 'HAND_OVER_POLICY_WAIT';
    lease.ttl_seconds := NULL;
    lease.process := NULL;
    lease.renewer := NULL;
    lease.beat_number := NULL;
    lease.must_end_by := NULL;
    RETURN lease;
END $$;
