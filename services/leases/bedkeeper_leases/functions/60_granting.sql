-- From a request to a confirmed lease.

-- Each key follows its longest prefix among `terms`, and a lease follows the strictest of its keys.
CREATE OR REPLACE FUNCTION leases.terms_for(
    keys text[], terms jsonb, OUT usual interval, OUT per_grant interval, OUT total interval
) LANGUAGE plpgsql AS $$
BEGIN
    SELECT min(leases.span(t.value->'default')), min(leases.span(t.value->'per_grant')), min(leases.span(t.value->'total'))
    INTO usual, per_grant, total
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

CREATE OR REPLACE FUNCTION leases.acquire(command jsonb, now timestamptz) RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    list bigint := leases.list_of(command);
    earlier leases.leases;
    offer leases.offer;
    terms record;
    duration interval;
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
        END IF;
    END IF;

    offer := leases.best_offer(list);
    terms := leases.terms_for(offer.keys, command->'terms');
    duration := coalesce(leases.span(command->'duration'), terms.usual);
    IF duration > terms.per_grant THEN
        RETURN leases.over_cap('per_grant', terms.per_grant);
    ELSIF offer.grade > 0 THEN
        RETURN leases.refusal(
            CASE WHEN offer.pool IS NULL THEN 'REASON_LEASE_UNAVAILABLE' ELSE 'REASON_ADDRESSES_EXHAUSTED' END,
            leases.obstruction(offer, now)
        );
    END IF;
    RETURN leases.answer(leases.grant(offer, duration, command, now));
END $$;

CREATE OR REPLACE FUNCTION leases.obstruction(offer leases.offer, now timestamptz) RETURNS jsonb
LANGUAGE sql STABLE AS $$
    SELECT jsonb_build_object(
        'label', offer.label, 'pool', offer.pool, 'free_at', offer.free_at, 'now', now,
        'state', leases.key_state(offer.key)
    )
$$;

CREATE OR REPLACE FUNCTION leases.grant(offer leases.offer, duration interval, command jsonb, now timestamptz)
RETURNS leases.leases LANGUAGE plpgsql AS $$
DECLARE
    lease leases.leases;
BEGIN
    lease.lease_id := gen_random_uuid();
    lease.serial := leases.next_sequence();
    lease.holder := command->>'caller';
    lease.run_id := command->>'run_id';
    lease.keys := offer.keys;
    lease.label := offer.label;
    lease.term := 'TERM_BOOKING';
    lease.purpose := 'PURPOSE_PRODUCTION';
    lease.note := command->>'note';
    lease.station := command->>'station';
    lease.granted_at := now;
    lease.expires_at := now + duration;
    lease.confirm_by := now + leases.span(command->'confirm_within');
    lease.state := CASE WHEN lease.confirm_by IS NULL THEN 'LEASE_STATE_ACTIVE' ELSE 'LEASE_STATE_PROVISIONAL' END;

    INSERT INTO leases.leases SELECT (lease).*;
    PERFORM leases.take_keys(lease);
    PERFORM leases.record('EVENT_KIND_GRANTED', lease.keys, lease, lease.holder, NULL, now);
    RETURN lease;
END $$;

CREATE OR REPLACE FUNCTION leases.confirm(lease leases.leases, command jsonb, now timestamptz) RETURNS jsonb
LANGUAGE plpgsql AS $$
BEGIN
    IF lease.confirm_by IS NULL THEN
        RETURN leases.answer(lease);
    ELSIF lease.ended_at IS NOT NULL THEN
        RETURN leases.refusal('REASON_LEASE_EXPIRED', leases.answer(lease));
    END IF;
    lease.confirm_by := NULL;
    lease.state := 'LEASE_STATE_ACTIVE';
    RETURN leases.save(lease, 'EVENT_KIND_CONFIRMED', command->>'caller', NULL, now);
END $$;

CREATE OR REPLACE FUNCTION leases.abandon(lease leases.leases, command jsonb, now timestamptz) RETURNS jsonb
LANGUAGE plpgsql AS $$
BEGIN
    -- A slow first try must not give back what its retry has confirmed.
    IF lease.confirm_by IS NULL THEN
        RETURN leases.refusal('REASON_LEASE_STATE_CONFLICT', leases.answer(lease));
    END IF;
    RETURN leases.release(lease, 'END_CAUSE_ABANDONED', command, now);
END $$;
