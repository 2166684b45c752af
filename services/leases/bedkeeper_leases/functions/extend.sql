-- Who may extend a lease, and by how much: only its holder, only a booking, and only within the terms.

CREATE FUNCTION leases.extend(command leases.extend_command, sender leases.sender, now timestamptz) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
    lease leases.leases := leases.find_lease(command.lease_id);
    refusal jsonb := coalesce(leases.unless_holder(lease, sender.caller), leases.unless_usable(lease));
    terms leases.terms := leases.terms_for(lease.keys);
    duration interval := coalesce(command.duration, terms.usual);
BEGIN
    IF refusal IS NOT NULL THEN
        RETURN refusal;
    ELSIF lease.term <> 'TERM_BOOKING' THEN
        RETURN leases.conflict(lease, 'not a booking');
    ELSIF lease.purpose = 'PURPOSE_MAINTENANCE' AND NOT command.may_maintain THEN
        RETURN leases.refusal('REASON_NOT_AVAILABLE_TO_YOU');
    ELSIF command.exceed_term_reason IS NULL AND duration > terms.per_grant THEN
        RETURN leases.over_cap('per_grant', terms.per_grant);
    ELSIF command.exceed_term_reason IS NULL AND lease.expires_at + duration > lease.granted_at + terms.total THEN
        RETURN leases.over_cap('total', terms.total, leases.answer(lease));
    END IF;
    refusal := coalesce(
        leases.unless_may_go_on(lease, lease.holder, command.is_admin, lease.expires_at + duration, now),
        leases.unless_gap_until(lease, lease.expires_at + duration), leases.count_locks(lease.holder, lease.keys, 0, now)
    );
    IF refusal IS NOT NULL THEN
        RETURN refusal;
    END IF;
    lease.expires_at := lease.expires_at + duration;
    PERFORM leases.raise_tokens(lease);
    RETURN leases.save(lease, 'EVENT_KIND_EXTENDED', sender.caller, 'beyond its term: ' || command.exceed_term_reason, now);
END $$;
