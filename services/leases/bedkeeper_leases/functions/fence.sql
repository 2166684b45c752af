-- Whether a lease's holder, or a colleague with a share, may act on its keys now.

-- The tokens of `wanted`, or of all the lease's keys if it is empty, while `holder` may act on them.
CREATE FUNCTION leases.fence(lease leases.leases, holder text, wanted text[]) RETURNS jsonb LANGUAGE plpgsql STABLE AS $$
DECLARE
    tokens jsonb;
    held int;
    elsewhere int;
    frozen text;
    closed text;
    is_changing_hands boolean;
BEGIN
    IF cardinality(wanted) = 0 THEN
        wanted := lease.keys;
    END IF;
    SELECT jsonb_object_agg(k.key, k.token), count(*) FILTER (WHERE k.lease_id = lease.lease_id),
        count(*) FILTER (WHERE k.lease_id <> lease.lease_id), min(k.key) FILTER (WHERE k.freezes IS NOT NULL),
        bool_or(k.pins #>> '{broker,holder}' <> lease.holder AND (k.pins #>> '{broker,lease_id}')::uuid = lease.lease_id)
    INTO tokens, held, elsewhere, frozen, is_changing_hands FROM leases.keys k WHERE k.key = ANY (wanted);
    -- Restored records may show a lease that has ended since. Only an override from after the closure is certain.
    IF EXISTS (SELECT FROM leases.closure c WHERE c.singleton AND NOT (lease.overrides AND lease.granted_at > c.closed_at)) THEN
        closed := (SELECT min(named) FROM unnest(wanted) named, leases.closure_at(named));
    END IF;

    IF (lease.holder <> holder AND (lease.shares ? holder) IS NOT TRUE) OR elsewhere > 0 THEN
        RETURN leases.refusal('REASON_FENCING_STALE', leases.answer(lease));
    ELSIF leases.unless_usable(lease) IS NOT NULL THEN
        RETURN leases.unless_usable(lease);
    ELSIF held < cardinality(wanted) THEN
        RETURN leases.refusal('REASON_FENCING_STALE', leases.answer(lease));
    ELSIF closed IS NOT NULL THEN
        RETURN leases.refusal('REASON_KEY_FROZEN', jsonb_build_object('state', leases.key_state(closed)));
    ELSIF frozen IS NOT NULL AND NOT lease.overrides THEN
        RETURN leases.refusal('REASON_KEY_FROZEN', jsonb_build_object('state', leases.key_state(frozen)));
    ELSIF is_changing_hands THEN
        RETURN leases.conflict(lease, 'pinned');
    END IF;
    RETURN jsonb_build_object('tokens', tokens);
END $$;

-- It takes no lock. Being STABLE, it reads the lease and its keys in one snapshot. Null if the lease is due, or if
-- no change has yet noticed a restore.
CREATE FUNCTION leases.check_fence(id uuid, holder text, wanted text[], now timestamptz) RETURNS jsonb LANGUAGE plpgsql STABLE
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off AS $$
DECLARE
    lease leases.leases;
BEGIN
    SELECT l.* INTO lease FROM leases.leases l WHERE l.lease_id = id;
    IF NOT FOUND THEN
        RETURN leases.unless_found(lease);
    END IF;
    RETURN CASE WHEN NOT (leases.is_due(lease, now) OR leases.has_moved()) THEN leases.fence(lease, holder, wanted) END;
END $$;
