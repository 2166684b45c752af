-- What a holder can do with a live lease.

-- Null if the lease is confirmed and has not ended.
CREATE OR REPLACE FUNCTION leases.unusable(lease leases.leases) RETURNS jsonb LANGUAGE sql STABLE AS $$
    SELECT CASE
        WHEN lease.end_cause IN ('END_CAUSE_FORCED', 'END_CAUSE_PREEMPTED')
            THEN leases.refusal('REASON_FENCING_STALE', leases.answer(lease))
        WHEN lease.ended_at IS NOT NULL THEN leases.refusal('REASON_LEASE_EXPIRED', leases.answer(lease))
        WHEN lease.confirm_by IS NOT NULL THEN leases.conflict(lease, 'provisional')
    END
$$;

CREATE OR REPLACE FUNCTION leases.extend(lease leases.leases, command jsonb, now timestamptz) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
    terms record := leases.terms_for(lease.keys, command->'terms');
    duration interval := coalesce(leases.span(command->'duration'), terms.usual);
BEGIN
    IF leases.unusable(lease) IS NOT NULL THEN
        RETURN leases.unusable(lease);
    ELSIF lease.term <> 'TERM_BOOKING' THEN
        RETURN leases.conflict(lease, 'not a booking');
    ELSIF lease.purpose = 'PURPOSE_MAINTENANCE' AND NOT (command->'may_maintain')::boolean THEN
        RETURN leases.refusal('REASON_NOT_AVAILABLE_TO_YOU');
    ELSIF duration > terms.per_grant THEN
        RETURN leases.over_cap('per_grant', terms.per_grant);
    ELSIF lease.expires_at + duration > lease.granted_at + terms.total THEN
        RETURN leases.over_cap('total', terms.total, leases.answer(lease));
    END IF;
    lease.expires_at := lease.expires_at + duration;
    PERFORM leases.raise_tokens(lease);
    RETURN leases.save(lease, 'EVENT_KIND_EXTENDED', command->>'caller', NULL, now);
END $$;

CREATE OR REPLACE FUNCTION leases.transfer(lease leases.leases, command jsonb, now timestamptz) RETURNS jsonb
LANGUAGE plpgsql AS $$
BEGIN
    -- The bed would be left with someone who can never release it.
    IF NOT (command->'may_hold')::boolean THEN
        RETURN leases.refusal('REASON_NOT_FOUND', jsonb_build_object('user', command->'to_user'));
    ELSIF leases.unusable(lease) IS NOT NULL THEN
        RETURN leases.unusable(lease);
    ELSIF lease.term <> 'TERM_BOOKING' THEN
        RETURN leases.conflict(lease, 'not a booking');
    ELSIF lease.state = 'LEASE_STATE_SUSPENDED' THEN
        RETURN leases.conflict(lease, 'suspended');
    ELSIF lease.purpose = 'PURPOSE_MAINTENANCE' AND (lease.overrides OR NOT (command->'may_maintain')::boolean) THEN
        RETURN leases.conflict(lease, 'maintenance');
    ELSIF EXISTS (SELECT FROM leases.keys k WHERE k.key = ANY (lease.keys) AND k.pins - 'broker' <> '{}') THEN
        RETURN leases.conflict(lease, 'pinned');
    ELSIF EXISTS (SELECT FROM unnest(lease.keys) named, leases.closure_at(named)) THEN
        RETURN leases.conflict(lease, 'closed');
    END IF;
    -- A broker's pin lasts until it has made the device safe. It now names whose it is, and fails anyone else's fence.
    UPDATE leases.keys k SET pins = jsonb_set(k.pins, '{broker,holder}', to_jsonb(lease.holder))
    WHERE k.key = ANY (lease.keys) AND k.pins ? 'broker' AND NOT k.pins->'broker' ? 'holder';
    lease.holder := command->>'to_user';
    PERFORM leases.raise_tokens(lease);
    RETURN leases.save(lease, 'EVENT_KIND_TRANSFERRED', command->>'caller', NULL, now);
END $$;

CREATE OR REPLACE FUNCTION leases.heartbeat(lease leases.leases, now timestamptz) RETURNS jsonb LANGUAGE plpgsql AS $$
BEGIN
    IF leases.unusable(lease) IS NOT NULL THEN
        RETURN leases.unusable(lease);
    ELSIF lease.term <> 'TERM_HEARTBEAT' THEN
        RETURN leases.conflict(lease, 'a booking');
    END IF;
    -- The holder counts on the last expiry that it was given, even if the clock has since stepped back.
    lease.expires_at := greatest(lease.expires_at, now + make_interval(secs => lease.ttl_seconds));
    UPDATE leases.leases l SET expires_at = lease.expires_at WHERE l.lease_id = lease.lease_id;
    RETURN leases.answer(lease);
END $$;

-- The tokens of `wanted`, or of all the lease's keys if it is empty, while `holder` may act on them.
CREATE OR REPLACE FUNCTION leases.fence(lease leases.leases, holder text, wanted text[]) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
DECLARE
    tokens jsonb;
    held int;
    elsewhere int;
    frozen text;
    is_changing_hands boolean;
BEGIN
    IF cardinality(wanted) = 0 THEN
        wanted := lease.keys;
    END IF;
    SELECT jsonb_object_agg(k.key, k.token), count(*) FILTER (WHERE k.lease_id = lease.lease_id),
        count(*) FILTER (WHERE k.lease_id <> lease.lease_id), min(k.key) FILTER (WHERE k.freezes IS NOT NULL),
        bool_or(k.pins #>> '{broker,holder}' <> lease.holder AND (k.pins #>> '{broker,lease_id}')::uuid = lease.lease_id)
    INTO tokens, held, elsewhere, frozen, is_changing_hands FROM leases.keys k WHERE k.key = ANY (wanted);

    IF lease.holder <> holder OR elsewhere > 0 THEN
        RETURN leases.refusal('REASON_FENCING_STALE', leases.answer(lease));
    ELSIF leases.unusable(lease) IS NOT NULL THEN
        RETURN leases.unusable(lease);
    ELSIF held < cardinality(wanted) THEN
        RETURN leases.refusal('REASON_FENCING_STALE', leases.answer(lease));
    ELSIF frozen IS NOT NULL AND NOT lease.overrides THEN
        RETURN leases.refusal('REASON_KEY_FROZEN', jsonb_build_object('state', leases.key_state(frozen)));
    ELSIF is_changing_hands THEN
        RETURN leases.conflict(lease, 'pinned');
    END IF;
    RETURN jsonb_build_object('tokens', tokens);
END $$;

CREATE OR REPLACE FUNCTION leases.check_fence(id uuid, holder text, wanted text[]) RETURNS jsonb
LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET jit = off AS $$
BEGIN
    PERFORM leases.catch_up();
    -- One statement, so the lease and its keys are read in one snapshot.
    RETURN coalesce(
        (SELECT leases.fence(l, check_fence.holder, wanted) FROM leases.leases l WHERE l.lease_id = id),
        leases.refusal('REASON_NOT_FOUND')
    );
END $$;
