-- A holder lets colleagues use a lease. A share counts only in leases.fence, so it ends with the lease.

CREATE FUNCTION leases.share(command leases.share_command, sender leases.sender, now timestamptz) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
    most CONSTANT int := 20;
    lease leases.leases := leases.find_lease(command.lease_id);
    refusal jsonb := coalesce(
        leases.unless_holder(lease, sender.caller),
        CASE WHEN NOT command.may_hold THEN leases.refusal('REASON_NOT_FOUND', jsonb_build_object('user', command.colleague)) END,
        leases.unless_usable(lease),
        leases.unless_allowed(command.colleague, command.is_admin, lease.keys)
    );
BEGIN
    IF refusal IS NOT NULL THEN
        RETURN refusal;
    ELSIF lease.purpose = 'PURPOSE_MAINTENANCE' AND (lease.overrides OR NOT command.may_maintain) THEN
        RETURN leases.conflict(lease, 'maintenance');
    ELSIF lease.shares ? command.colleague THEN
        RETURN leases.answer(lease);
    ELSIF (SELECT count(*) FROM jsonb_object_keys(lease.shares)) >= most THEN
        RETURN leases.refusal('REASON_LIMIT_EXCEEDED', jsonb_build_object('what', 'shares', 'most', most, 'user', sender.caller));
    END IF;
    lease.shares := coalesce(lease.shares, '{}') || jsonb_build_object(command.colleague, now);
    RETURN leases.save(lease, 'EVENT_KIND_SHARED', sender.caller, command.colleague, now);
END $$;

CREATE FUNCTION leases.unshare(command leases.unshare_command, sender leases.sender, now timestamptz) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
    lease leases.leases := leases.find_lease(command.lease_id);
    refusal jsonb := coalesce(leases.unless_holder(lease, sender.caller), leases.unless_usable(lease));
BEGIN
    IF refusal IS NOT NULL THEN
        RETURN refusal;
    -- A misspelt name must not look as if the colleague had been cut off.
    ELSIF (lease.shares ? command.colleague) IS NOT TRUE THEN
        RETURN leases.refusal('REASON_NOT_FOUND', jsonb_build_object('colleague', command.colleague));
    END IF;
    lease.shares := nullif(lease.shares - command.colleague, '{}');
    RETURN leases.save(lease, 'EVENT_KIND_UNSHARED', sender.caller, command.colleague, now);
END $$;
