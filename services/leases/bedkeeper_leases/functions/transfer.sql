-- A holder gives a booking to another user.

CREATE FUNCTION leases.transfer(command leases.transfer_command, sender leases.sender, now timestamptz) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
    lease leases.leases := leases.find_lease(command.lease_id);
    refusal jsonb := coalesce(
        leases.unless_holder(lease, sender.caller),
        -- The bed would be left with someone who can never release it.
        CASE WHEN NOT command.may_hold THEN leases.refusal('REASON_NOT_FOUND', jsonb_build_object('user', command.to_user)) END,
        leases.unless_usable(lease)
    );
    answer jsonb;
BEGIN
    IF refusal IS NOT NULL THEN
        RETURN refusal;
    ELSIF lease.term <> 'TERM_BOOKING' THEN
        RETURN leases.conflict(lease, 'not a booking');
    ELSIF lease.state = 'LEASE_STATE_SUSPENDED' THEN
        RETURN leases.conflict(lease, 'suspended');
    ELSIF lease.purpose = 'PURPOSE_MAINTENANCE' AND (lease.overrides OR NOT command.may_maintain) THEN
        RETURN leases.conflict(lease, 'maintenance');
    ELSIF EXISTS (SELECT FROM leases.keys k WHERE k.key = ANY (lease.keys) AND k.pins - 'broker' - 'agent' <> '{}') THEN
        RETURN leases.conflict(lease, 'pinned');
    ELSIF EXISTS (SELECT FROM unnest(lease.keys) named, leases.closure_at(named)) THEN
        RETURN leases.conflict(lease, 'closed');
    END IF;
    refusal := coalesce(
        leases.unless_may_go_on(lease, command.to_user, command.is_admin, lease.expires_at, now),
        leases.unless_sessions_ended(lease, sender.caller, now), leases.move_locks(lease.holder, command.to_user, lease.keys, now)
    );
    IF refusal IS NOT NULL THEN
        RETURN refusal;
    END IF;
    -- A broker's pin lasts until it has made the device safe. It now names whose it is, and fails anyone else's fence.
    UPDATE leases.keys k SET pins = jsonb_set(k.pins, '{broker,holder}', to_jsonb(lease.holder))
    WHERE k.key = ANY (lease.keys) AND k.pins ? 'broker' AND NOT k.pins->'broker' ? 'holder';
    PERFORM leases.quota_freed(lease.holder), leases.quota_used(command.to_user);
    lease.holder := command.to_user;
    lease.acted_by := NULL;
    lease.shares := NULL;
    lease.transferred_at := now;
    PERFORM leases.raise_tokens(lease);
    answer := leases.save(lease, 'EVENT_KIND_TRANSFERRED', sender.caller, NULL, now);
    PERFORM leases.pin_new_names(lease.lease_id, now);
    RETURN answer;
END $$;
