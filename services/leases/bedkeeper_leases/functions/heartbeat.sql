-- A heartbeat moves a lease's expiry. With none for one TTL, the lease ends in deadlines.sql.

CREATE FUNCTION leases.heartbeat(command leases.heartbeat_command, sender leases.sender, now timestamptz) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
    lease leases.leases := leases.find_lease(command.lease_id);
    refusal jsonb := coalesce(leases.unless_holder(lease, sender), leases.unless_usable(lease));
BEGIN
    IF refusal IS NOT NULL THEN
        RETURN refusal;
    ELSIF lease.term <> 'TERM_HEARTBEAT' THEN
        RETURN leases.conflict(lease, 'a booking');
    END IF;
    -- The holder counts on the last expiry that it was given, even if the clock has since stepped back.
    lease.expires_at := greatest(lease.expires_at, now + make_interval(secs => lease.ttl_seconds));
    UPDATE leases.leases l SET expires_at = lease.expires_at WHERE l.lease_id = lease.lease_id;
    RETURN leases.answer(lease);
END $$;
