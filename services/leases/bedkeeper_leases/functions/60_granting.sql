-- From a request to a confirmed lease.

-- Each key follows its longest prefix among `terms`, and a lease follows the strictest of its keys.
CREATE OR REPLACE FUNCTION leases.terms_for(
    keys text[], terms jsonb,
    OUT usual interval, OUT per_grant interval, OUT total interval, OUT ttl interval, OUT grace interval,
    OUT may_opt_out boolean
) LANGUAGE plpgsql AS $$
BEGIN
    SELECT min(leases.span(t.value->'default')), min(leases.span(t.value->'per_grant')), min(leases.span(t.value->'total')),
        min(leases.span(t.value->'ttl')), min(leases.span(t.value->'grace')), bool_and((t.value->'may_opt_out')::boolean)
    INTO usual, per_grant, total, ttl, grace, may_opt_out
    FROM unnest(keys || CASE WHEN cardinality(keys) = 0 THEN '{ip/}'::text[] END) named, LATERAL (
        SELECT e.value FROM jsonb_each(terms) e WHERE starts_with(named, e.key) ORDER BY length(e.key) DESC LIMIT 1
    ) t;
END $$;

CREATE OR REPLACE FUNCTION leases.over_cap(cap_name text, cap interval, facts jsonb DEFAULT '{}') RETURNS jsonb
LANGUAGE sql STABLE AS $$
    SELECT leases.refusal(
        'REASON_LEASE_TERM_EXCEEDED', jsonb_build_object('cap_name', cap_name, 'cap', extract(epoch FROM cap)) || facts
    )
$$;

-- How long a command would hold these keys, or why it may not.
CREATE OR REPLACE FUNCTION leases.term_of(keys text[], command jsonb, OUT duration interval, OUT refusal jsonb)
LANGUAGE plpgsql AS $$
DECLARE
    terms record := leases.terms_for(keys, command->'terms');
    beats boolean := command->>'term' = 'TERM_HEARTBEAT';
BEGIN
    duration := coalesce(leases.span(command->'duration'), CASE WHEN beats THEN terms.ttl ELSE terms.usual END);
    IF duration > terms.per_grant THEN
        refusal := leases.over_cap('per_grant', terms.per_grant);
    ELSIF beats AND command->>'policy' = 'HAND_OVER_POLICY_WAIT' AND NOT terms.may_opt_out THEN
        refusal := leases.over_cap('grace', terms.grace);
    END IF;
END $$;

CREATE OR REPLACE FUNCTION leases.acquire(command jsonb, now timestamptz) RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    list bigint := leases.list_of(command);
    earlier leases.leases;
    offer leases.offer;
    term record;
BEGIN
    IF list IS NULL THEN
        RETURN leases.refusal('REASON_ALTERNATIVES_UNKNOWN');
    END IF;
    IF command->>'run_id' IS NOT NULL THEN
        SELECT l.* INTO earlier FROM leases.leases l
        WHERE l.run_id = command->>'run_id' AND (l.ended_at IS NULL OR l.confirm_by IS NULL);
        IF FOUND AND earlier.confirm_by IS NULL THEN
            RETURN leases.answer(earlier);
        ELSIF FOUND THEN
            PERFORM leases.finish(earlier, 'END_CAUSE_REPLACED', command->>'caller', NULL, now);
            PERFORM leases.serve_queue(now);
        END IF;
    END IF;

    offer := leases.best_offer(list, (leases.rank_of(command, NULL), command ? 'override_reason'));
    term := leases.term_of(offer.keys, command);
    IF term.refusal IS NOT NULL THEN
        RETURN term.refusal;
    ELSIF offer.grade > 0 THEN
        RETURN leases.refusal(
            CASE
                WHEN offer.pool IS NOT NULL THEN 'REASON_ADDRESSES_EXHAUSTED'
                WHEN offer.grade = 3 THEN 'REASON_UNDER_MAINTENANCE'
                ELSE 'REASON_LEASE_UNAVAILABLE'
            END,
            jsonb_build_object(
                'label', offer.label, 'pool', offer.pool, 'grade', offer.grade, 'free_at', offer.free_at, 'now', now,
                'state', leases.key_state(offer.key)
            )
        );
    END IF;
    RETURN leases.answer(
        leases.grant(offer, term.duration, command, now + leases.span(command->'confirm_within'), NULL, now)
    );
END $$;

CREATE OR REPLACE FUNCTION leases.grant(
    offer leases.offer, duration interval, command jsonb, confirm_by timestamptz, queued_at timestamptz, now timestamptz
) RETURNS leases.leases LANGUAGE plpgsql AS $$
DECLARE
    lease leases.leases;
BEGIN
    lease.lease_id := gen_random_uuid();
    lease.serial := leases.next_sequence();
    lease.version := 1;
    lease.holder := command->>'caller';
    lease.run_id := command->>'run_id';
    lease.keys := offer.keys;
    lease.label := offer.label;
    lease.term := command->>'term';
    lease.purpose := command->>'purpose';
    lease.policy := command->>'policy';
    lease.overrides := command ? 'override_reason';
    lease.note := command->>'note';
    lease.station := command->>'station';
    lease.ttl_seconds := CASE lease.term WHEN 'TERM_HEARTBEAT' THEN extract(epoch FROM duration) END;
    lease.process := command->'process';
    lease.queued_at := queued_at;
    lease.granted_at := now;
    lease.expires_at := now + duration;
    lease.confirm_by := confirm_by;
    lease.state := CASE WHEN confirm_by IS NULL THEN 'LEASE_STATE_ACTIVE' ELSE 'LEASE_STATE_PROVISIONAL' END;

    INSERT INTO leases.leases SELECT (lease).*;
    PERFORM leases.take_keys(lease);
    IF lease.purpose = 'PURPOSE_MAINTENANCE' THEN
        PERFORM leases.stir_earmarkers(lease.keys);
    END IF;
    PERFORM leases.record('EVENT_KIND_GRANTED', lease.keys, lease, lease.holder, command->>'override_reason', now);
    RETURN lease;
END $$;

CREATE OR REPLACE FUNCTION leases.confirm(lease leases.leases, command jsonb, now timestamptz) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
    answer jsonb;
    waited jsonb;
BEGIN
    -- A user must not confirm a grant whose run may never be stored.
    IF command ? 'holder_only' AND lease.run_id IS NOT NULL THEN
        RETURN leases.refusal('REASON_NOT_AVAILABLE_TO_YOU');
    ELSIF lease.confirm_by IS NULL THEN
        RETURN leases.answer(lease);
    ELSIF lease.ended_at IS NOT NULL THEN
        RETURN leases.refusal('REASON_LEASE_EXPIRED', leases.answer(lease));
    END IF;
    lease.confirm_by := NULL;
    lease.state := 'LEASE_STATE_ACTIVE';
    lease.expires_at := greatest(lease.expires_at, now + make_interval(secs => lease.ttl_seconds));
    answer := leases.save(lease, 'EVENT_KIND_CONFIRMED', command->>'caller', NULL, now);
    IF lease.queued_at IS NOT NULL THEN
        DELETE FROM leases.waiters w WHERE w.offered = lease.lease_id RETURNING w.command INTO waited;
        PERFORM leases.remember(waited, answer, now);
    END IF;
    RETURN answer;
END $$;

CREATE OR REPLACE FUNCTION leases.abandon(lease leases.leases, command jsonb, now timestamptz) RETURNS jsonb
LANGUAGE plpgsql AS $$
BEGIN
    -- A slow first try must not give back what its retry has confirmed.
    IF lease.confirm_by IS NULL THEN
        RETURN leases.conflict(lease, 'confirmed');
    END IF;
    RETURN leases.release(lease, 'END_CAUSE_ABANDONED', command, now);
END $$;
