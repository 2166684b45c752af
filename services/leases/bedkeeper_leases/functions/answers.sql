-- Answers and refusals, and the checks that several commands begin with. refusals.py puts refusals into words.

CREATE FUNCTION leases.answer(lease leases.leases) RETURNS jsonb
LANGUAGE sql STABLE AS $$ SELECT jsonb_build_object('lease', to_jsonb(lease)) $$;

CREATE FUNCTION leases.refusal(reason text, facts jsonb DEFAULT '{}') RETURNS jsonb
LANGUAGE sql STABLE AS $$ SELECT jsonb_build_object('refused', reason) || facts $$;

-- `why` is a key of _CONFLICTS in refusals.py.
CREATE FUNCTION leases.conflict(lease leases.leases, why text) RETURNS jsonb LANGUAGE sql STABLE AS $$
    SELECT leases.refusal('REASON_LEASE_STATE_CONFLICT', leases.answer(lease) || jsonb_build_object('why', why))
$$;

-- Its lease_id is null if there is no such lease.
CREATE FUNCTION leases.find_lease(id uuid) RETURNS leases.leases LANGUAGE plpgsql AS $$
DECLARE
    lease leases.leases;
BEGIN
    SELECT l.* INTO lease FROM leases.leases l WHERE l.lease_id = id;
    RETURN lease;
END $$;

-- Each of these gives a refusal, or null if all is well.

CREATE FUNCTION leases.unless_found(lease leases.leases) RETURNS jsonb LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN lease.lease_id IS NULL THEN leases.refusal('REASON_NOT_FOUND') END
$$;

CREATE FUNCTION leases.unless_holder(lease leases.leases, caller text) RETURNS jsonb LANGUAGE sql STABLE AS $$
    SELECT coalesce(
        leases.unless_found(lease),
        CASE WHEN lease.shares ? caller THEN leases.refusal('REASON_NOT_AVAILABLE_TO_YOU', '{"is_shared": true}') END,
        CASE WHEN lease.holder IS DISTINCT FROM caller THEN leases.refusal('REASON_NOT_AVAILABLE_TO_YOU') END
    )
$$;

-- The lease must be confirmed, and must not have ended.
CREATE FUNCTION leases.unless_usable(lease leases.leases) RETURNS jsonb LANGUAGE sql STABLE AS $$
    SELECT CASE
        WHEN lease.end_cause IN ('END_CAUSE_FORCED', 'END_CAUSE_PREEMPTED')
            THEN leases.refusal('REASON_FENCING_STALE', leases.answer(lease))
        WHEN lease.state = 'LEASE_STATE_ENDED' THEN leases.refusal('REASON_LEASE_EXPIRED', leases.answer(lease))
        WHEN lease.state = 'LEASE_STATE_PROVISIONAL' THEN leases.conflict(lease, 'provisional')
    END
$$;
