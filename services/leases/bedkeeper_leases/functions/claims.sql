-- A lab host claims keys to reset or check them, and nobody is granted them meanwhile. A claim writes no event.

-- The keys of a unit that a claim would take now. It is null if there are none.
CREATE FUNCTION leases.claimable(wanted text, host text) RETURNS text[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        WITH own AS (
            SELECT c.key, c.lease_end, c.unhealthy_because, c.failure, first.rank IS NOT NULL AS is_earmarked,
                k.lease_id IS NULL AND k.pins IS NULL AND k.freezes IS NULL AND c.claim_id IS NULL
                    AND leases.takes_unfit_keys(first.rank) IS NOT TRUE
                    AND NOT EXISTS (SELECT FROM leases.closure_at(c.key)) AS is_idle
            FROM leases.conditions c, LATERAL (SELECT k.* FROM leases.keys k WHERE k.key = c.key OFFSET 0) k, LATERAL (
                SELECT min((SELECT n.rank FROM leases.lines n WHERE n.list_id = e.list_id)) AS rank
                FROM leases.earmarks e WHERE e.key = c.key
            ) first
            WHERE c.unit = wanted AND c.lab_host = host
        ), judged AS (
            -- The devices of one lease are cleaned together, since what still acts on one may reach the others.
            SELECT own.*, CASE
                WHEN own.lease_end IS NULL THEN own.is_idle AND own.failure IS NOT NULL
                ELSE bool_and(own.is_idle) OVER (PARTITION BY own.lease_end)
            END AS is_needy
            FROM own
        )
        SELECT CASE
            WHEN bool_and(j.is_idle) AND (bool_or(j.unhealthy_because IS NOT NULL) OR NOT bool_or(j.is_needy OR j.is_earmarked))
                THEN array_agg(j.key ORDER BY j.key)
            ELSE array_agg(j.key ORDER BY j.key) FILTER (WHERE j.is_needy)
        END
        FROM judged j
    );
END $$;

-- Null if it does not stand.
CREATE FUNCTION leases.find_claim(id uuid, host text) RETURNS jsonb LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT jsonb_build_object(
            'claim_id', id, 'unit', min(c.unit), 'keys', array_agg(c.key ORDER BY c.key),
            'reset_ids', jsonb_object_agg(c.key, c.claimed_end) FILTER (WHERE c.claim_resets)
        )
        FROM leases.conditions c WHERE c.claim_id = id AND c.claimed_by = host HAVING count(*) > 0
    );
END $$;

CREATE FUNCTION leases.claim(command leases.claim_command, now timestamptz) RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    standing jsonb := leases.find_claim(command.claim_id, command.lab_host);
    keys text[];
    resets boolean;
BEGIN
    IF standing IS NOT NULL THEN
        RETURN jsonb_build_object('claim', standing);
    END IF;
    keys := leases.claimable(command.unit, command.lab_host);
    IF keys IS NULL THEN
        RETURN '{"claim": null}';
    END IF;
    resets := EXISTS (SELECT FROM leases.conditions c WHERE c.key = ANY (keys) AND c.has_reset AND c.owes_reset);
    UPDATE leases.conditions c
    SET claim_id = command.claim_id, claimed_by = command.lab_host, claimed_at = now, claimed_end = c.lease_end,
        claim_resets = c.has_reset AND c.owes_reset, claim_until = CASE WHEN NOT resets THEN now + command.duration END
    WHERE c.key = ANY (keys);
    UPDATE leases.keys k SET fitness = greatest(k.fitness, 'cleaning'), is_claimed = true WHERE k.key = ANY (keys);
    RETURN jsonb_build_object('claim', leases.find_claim(command.claim_id, command.lab_host));
END $$;

CREATE FUNCTION leases.end_claim(command leases.end_claim_command, sender leases.sender, now timestamptz) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
    c leases.conditions;
    units text[];
BEGIN
    FOR c IN SELECT n.* FROM leases.conditions n WHERE n.claim_id = command.claim_id AND n.claimed_by = command.lab_host LOOP
        PERFORM leases.apply_result(c, (SELECT r FROM unnest(command.results) r WHERE c.key = ANY (r.keys) LIMIT 1), now);
        units := ARRAY[c.unit];
    END LOOP;
    PERFORM leases.settle(units, sender.actor, now);
    RETURN jsonb_build_object('was_standing', units IS NOT NULL);
END $$;

-- Ends the claim on one key. With no result, nothing was found out, and a reset may have been sent.
CREATE FUNCTION leases.apply_result(c leases.conditions, result leases.claim_result, now timestamptz) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    outcome text := CASE WHEN result.reset_id = c.claimed_end::text THEN result.reset_outcome END;
    -- Another lease may have ended since the claim began, as one that had yielded can.
    is_current boolean := c.lease_end IS NOT DISTINCT FROM c.claimed_end;
    has_verdict boolean := (result.verdict <> 'CHECK_VERDICT_UNSPECIFIED') IS TRUE;
    is_clean boolean;
    left_over text[];
BEGIN
    IF c.claim_resets AND outcome IS DISTINCT FROM 'RESET_OUTCOME_NOT_SENT' THEN
        c.owes_reset := NOT is_current;
        c.reset_failure := CASE outcome
            WHEN 'RESET_OUTCOME_DONE' THEN c.reset_failure
            WHEN 'RESET_OUTCOME_FAILED' THEN coalesce(result.reason, format('the reset of %s failed', c.key))
            ELSE format('the reset of %s may have been sent, and its outcome is unknown', c.key) || coalesce(': ' || result.reason, '')
        END;
    END IF;
    is_clean := is_current AND NOT (c.has_reset AND c.owes_reset);

    IF has_verdict THEN
        c.is_checked := result.verdict <> 'CHECK_VERDICT_NOT_CHECKABLE';
        c.checked_at := CASE WHEN c.is_checked THEN c.claimed_at END;
        c.asked_at := CASE WHEN c.asked_at > c.claimed_at THEN c.asked_at END;
        c.failure := CASE
            WHEN result.verdict = 'CHECK_VERDICT_FAILED' THEN coalesce(result.reason, format('%s failed its check', c.key))
            -- Or it would be due again at once, for ever.
            WHEN is_current AND NOT is_clean THEN format('the reset of %s could not be sent', c.key)
        END;
    END IF;
    IF has_verdict AND is_clean THEN
        c.lease_end := NULL;
        c.cleaning_since := NULL;
        c.owes_reset := false;
        left_over := ARRAY(
            SELECT s.address_key FROM leases.set_aside s
            WHERE s.key = c.key AND c.has_reset AND leases.address_in(s.address_key) = ANY (result.addresses) ORDER BY 1
        );
        IF result.has_read_addresses OR NOT c.is_checked THEN
            PERFORM leases.free_addresses(ARRAY[c.key], left_over);
        END IF;
        IF cardinality(left_over) > 0 THEN
            c.failure := coalesce(c.failure, format('%s still has %s after its reset', c.key, host(leases.address_in(left_over[1]))));
        END IF;
    END IF;

    UPDATE leases.conditions n
    SET is_checked = c.is_checked, checked_at = c.checked_at, asked_at = c.asked_at, lease_end = c.lease_end,
        cleaning_since = c.cleaning_since, owes_reset = c.owes_reset, failure = c.failure, reset_failure = c.reset_failure,
        since = coalesce(c.since, c.checked_at),
        claim_id = NULL, claimed_by = NULL, claimed_at = NULL, claim_until = NULL, claimed_end = NULL, claim_resets = false
    WHERE n.key = c.key;
END $$;

-- The poll finds these, so that no change has to look for them. A claim that ends late harms nobody.
CREATE FUNCTION leases.end_lapsed_claims(now timestamptz) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    lapsed record;
BEGIN
    LOOP
        SELECT c.claim_id, c.claimed_by INTO lapsed FROM leases.conditions c WHERE c.claim_until <= now
        ORDER BY c.claim_until LIMIT 1;
        EXIT WHEN NOT FOUND;
        PERFORM leases.end_claim((lapsed.claimed_by, lapsed.claim_id, '{}'), NULL, now);
        EXIT WHEN leases.is_out_of_time(now);
    END LOOP;
END $$;

-- An admin says that these keys' lab host is gone. Ill health stays. Gives the keys that had a claim or were to be cleaned.
CREATE FUNCTION leases.give_up_cleaning(keys text[], actor text, reason text, now timestamptz) RETURNS text[]
LANGUAGE plpgsql AS $$
DECLARE
    given_up text[] := ARRAY(
        SELECT c.key FROM leases.conditions c
        WHERE c.key = ANY (keys) AND (c.claim_id IS NOT NULL OR (c.lease_end IS NOT NULL AND c.unhealthy_because IS NULL))
        ORDER BY c.key
    );
    healthy text[] := ARRAY(SELECT c.key FROM leases.conditions c WHERE c.key = ANY (keys) AND c.unhealthy_because IS NULL);
BEGIN
    PERFORM leases.apply_result(c, NULL, now) FROM leases.conditions c WHERE c.key = ANY (keys) AND c.claim_id IS NOT NULL;
    UPDATE leases.conditions c
    SET lease_end = NULL, cleaning_since = NULL, owes_reset = false, reset_failure = NULL, is_checked = false,
        checked_at = NULL, since = NULL,
        -- Until it is checked again, a lease's end does not wait for a check. So a host that is alive checks it at once.
        asked_at = CASE WHEN c.is_checked THEN now END
    WHERE c.key = ANY (healthy);
    PERFORM leases.free_addresses(healthy, '{}');
    PERFORM leases.settle(leases.units_of(keys), actor, now);
    IF cardinality(given_up) > 0 THEN
        PERFORM leases.record('EVENT_KIND_THAWED', given_up, NULL, actor, 'cleaning given up: ' || reason, now);
    END IF;
    RETURN given_up;
END $$;

-- As ListUnitWork. It takes no lock.
CREATE FUNCTION leases.work_of(host text) RETURNS SETOF jsonb LANGUAGE plpgsql STABLE
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
BEGIN
    RETURN QUERY
    SELECT jsonb_build_object(
        'unit', w.unit, 'is_unhealthy', w.is_unhealthy,
        'is_due', CASE WHEN w.due IS NOT NULL THEN w.due && leases.claimable(w.unit, host) END,
        'claims', ARRAY(SELECT leases.find_claim(id, host) FROM unnest(w.claims) id)
    )
    FROM (
        SELECT c.unit, bool_or(c.unhealthy_because IS NOT NULL AND c.lab_host = host) AS is_unhealthy,
            array_agg(c.key) FILTER (WHERE c.asked_at IS NOT NULL OR (c.lease_end IS NOT NULL AND c.failure IS NULL)) AS due,
            array_agg(DISTINCT c.claim_id) FILTER (WHERE c.claimed_by = host) AS claims
        FROM (
            SELECT c.* FROM leases.conditions c
            WHERE c.lab_host = host AND (c.lease_end IS NOT NULL OR c.asked_at IS NOT NULL OR c.unhealthy_because IS NOT NULL)
            UNION ALL
            SELECT c.* FROM leases.conditions c WHERE c.claim_id IS NOT NULL AND c.claimed_by = host
        ) c GROUP BY c.unit
    ) w ORDER BY w.unit;
END $$;
