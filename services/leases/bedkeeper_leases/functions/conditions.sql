-- Whether a key is fit for its next holder: what a lease's end leaves to be cleaned, and what ill health keeps out of use.

-- Maintenance gets keys as they are, and a lease that has yielded gets its own back.
CREATE FUNCTION leases.takes_unfit_keys(rank bigint) RETURNS boolean
LANGUAGE sql IMMUTABLE AS $$ SELECT rank <= leases.rank_in(leases.yielded_tier(), NULL) $$;

CREATE FUNCTION leases.fitness_of(c leases.conditions) RETURNS leases.grade LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE
        WHEN c.unhealthy_because IS NOT NULL THEN 'unhealthy'::leases.grade
        WHEN c.lease_end IS NOT NULL OR c.claim_id IS NOT NULL THEN 'cleaning'
        ELSE 'free'
    END
$$;

CREATE FUNCTION leases.units_of(keys text[]) RETURNS text[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(SELECT DISTINCT c.unit FROM leases.conditions c WHERE c.key = ANY (keys));
END $$;

-- Follows every change to leases.conditions. It judges each unit, and brings leases.keys and the queue up to date.
CREATE FUNCTION leases.settle(units text[], actor text, now timestamptz) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    judged record;
    changed text[];
BEGIN
    FOR judged IN
        SELECT c.unit, array_agg(c.key ORDER BY c.key) AS keys,
            coalesce('reported: ' || min(c.report->>'reason'), min(c.reset_failure), min(c.failure)) AS reason,
            bool_or(c.report IS NOT NULL) AS is_reported,
            bool_or(c.report IS NOT NULL OR c.reset_failure IS NOT NULL) AS needs_maintainer,
            bool_or(c.unhealthy_because IS NOT NULL) AS was_unhealthy, bool_or(c.lab_host IS NULL) AS lacks_lab_host
        FROM leases.conditions c WHERE c.unit = ANY (units) GROUP BY c.unit
    LOOP
        UPDATE leases.conditions c
        SET unhealthy_because = judged.reason, needs_maintainer = judged.needs_maintainer,
            since = CASE WHEN (c.unhealthy_because IS NULL) = (judged.reason IS NULL) THEN c.since ELSE now END
        WHERE c.unit = judged.unit
            AND (c.unhealthy_because, c.needs_maintainer) IS DISTINCT FROM (judged.reason, judged.needs_maintainer);
        WITH marked AS (
            INSERT INTO leases.keys AS k (key, token, fitness, is_claimed)
            SELECT c.key, 0, leases.fitness_of(c), c.claim_id IS NOT NULL FROM leases.conditions c WHERE c.unit = judged.unit
            ON CONFLICT ON CONSTRAINT one_row_per_key DO UPDATE SET fitness = excluded.fitness, is_claimed = excluded.is_claimed
            WHERE (k.fitness, k.is_claimed) IS DISTINCT FROM (excluded.fitness, excluded.is_claimed)
            RETURNING k.key
        )
        SELECT array_agg(marked.key) INTO changed FROM marked;
        PERFORM leases.drop_hints(changed);

        -- Ill health decides whether maintenance may go ahead of a reservation, on all of that reservation's keys.
        IF (judged.reason IS NOT NULL) <> judged.was_unhealthy THEN
            PERFORM leases.drop_hints(r.keys), leases.review_lines_waiting_for(r.keys) FROM leases.reservations r
            WHERE r.reservation_id = ANY (ARRAY(SELECT k.reservation_id FROM leases.reserved_keys k WHERE k.key = ANY (judged.keys)));
        END IF;
        IF judged.reason IS NULL AND judged.was_unhealthy THEN
            PERFORM leases.record('EVENT_KIND_RETURNED', judged.keys, NULL, actor, NULL, now);
        ELSIF judged.reason IS NOT NULL AND NOT judged.was_unhealthy THEN
            PERFORM leases.review_lines_waiting_for(judged.keys);
            -- A report has an event of its own.
            IF NOT judged.is_reported THEN
                PERFORM leases.record('EVENT_KIND_UNHEALTHY', judged.keys, NULL, actor, judged.reason, now);
            END IF;
        END IF;
        IF judged.lacks_lab_host THEN
            PERFORM leases.forget_conditions(ARRAY(
                SELECT c.key FROM leases.conditions c WHERE c.unit = judged.unit AND c.lab_host IS NULL AND c.report IS NULL
            ));
        END IF;
    END LOOP;
END $$;

CREATE FUNCTION leases.forget_conditions(keys text[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM leases.free_addresses(keys, '{}');
    DELETE FROM leases.conditions c WHERE c.key = ANY (keys);
    UPDATE leases.keys k SET fitness = NULL, is_claimed = NULL WHERE k.key = ANY (keys);
    -- The audit knows a key only by its events or its condition.
    DELETE FROM leases.keys k
    WHERE k.key = ANY (keys) AND k.token = 0 AND NOT EXISTS (SELECT FROM leases.event_keys e WHERE e.key = k.key);
    PERFORM leases.drop_hints(keys);
END $$;

-- In the transaction that ends a confirmed lease, so that its keys are at no moment free.
CREATE FUNCTION leases.clean_after(lease leases.leases, now timestamptz) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    units text[] := leases.units_of(lease.keys);
BEGIN
    IF lease.purpose = 'PURPOSE_MAINTENANCE' THEN
        PERFORM leases.mend(units, lease.lease_id, now);
    END IF;
    PERFORM leases.set_addresses_aside(
        leases.owe_cleaning(lease.keys, now), ARRAY(SELECT named FROM unnest(lease.keys) named WHERE starts_with(named, 'ip/')), now
    );
    PERFORM leases.settle(units, 'service:leases', now);
END $$;

-- Gives those of the keys that can be cleaned.
CREATE FUNCTION leases.owe_cleaning(keys text[], now timestamptz) RETURNS text[] LANGUAGE plpgsql AS $$
DECLARE
    id uuid := gen_random_uuid();
    owed text[];
BEGIN
    WITH marked AS (
        UPDATE leases.conditions c
        SET lease_end = id, cleaning_since = now, owes_reset = true,
            -- A key that has failed is otherwise left to its lab host's back-off.
            asked_at = CASE WHEN c.failure IS NULL THEN c.asked_at ELSE now END
        WHERE c.key = ANY (keys) AND (c.has_reset OR c.is_checked) RETURNING c.key
    )
    SELECT array_agg(marked.key) INTO owed FROM marked;
    RETURN owed;
END $$;

CREATE FUNCTION leases.set_addresses_aside(keys text[], address_keys text[], now timestamptz) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF cardinality(keys) > 0 AND cardinality(address_keys) > 0 THEN
        INSERT INTO leases.set_aside SELECT named, address_key, now FROM unnest(keys) named, unnest(address_keys) address_key
        ON CONFLICT DO NOTHING;
        UPDATE leases.keys k SET fitness = 'cleaning' WHERE k.key = ANY (address_keys);
    END IF;
END $$;

-- These keys no longer keep any address aside, apart from those in `kept`.
CREATE FUNCTION leases.free_addresses(keys text[], kept text[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    freed text[];
BEGIN
    WITH gone AS (
        DELETE FROM leases.set_aside s WHERE s.key = ANY (keys) AND s.address_key <> ALL (kept) RETURNING s.address_key
    )
    SELECT array_agg(DISTINCT gone.address_key) INTO freed FROM gone;
    IF freed IS NOT NULL THEN
        UPDATE leases.keys k SET fitness = NULL
        WHERE k.key = ANY (freed) AND NOT EXISTS (SELECT FROM leases.set_aside s WHERE s.address_key = k.key);
        PERFORM leases.drop_hints(freed);
    END IF;
END $$;

-- A person has seen to these units. Reports end, and a failed reset is owed again. A key that can be checked stays
-- unhealthy until it passes. A report that was made under the lease `ending` outlasts it.
CREATE FUNCTION leases.mend(units text[], ending uuid, now timestamptz) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE leases.conditions c
    SET report = NULL, asked_at = CASE WHEN c.is_checked THEN now ELSE c.asked_at END,
        failure = coalesce(c.failure, CASE WHEN c.is_checked THEN 'it has not been checked since it was reported' END)
    WHERE c.unit = ANY (units) AND c.report IS NOT NULL AND ((c.report->>'lease_id')::uuid = ending) IS NOT TRUE;
    UPDATE leases.conditions c
    SET failure = coalesce(c.failure, c.reset_failure), reset_failure = NULL, asked_at = now,
        lease_end = gen_random_uuid(), cleaning_since = now, owes_reset = true
    WHERE c.unit = ANY (units) AND c.reset_failure IS NOT NULL;
END $$;

CREATE FUNCTION leases.request_check(command leases.request_check_command, sender leases.sender, now timestamptz)
RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    units text[] := leases.units_of(command.keys);
BEGIN
    IF command.may_maintain THEN
        PERFORM leases.mend(units, NULL, now);
    END IF;
    UPDATE leases.conditions c SET asked_at = now WHERE c.unit = ANY (units) AND c.lab_host IS NOT NULL;
    PERFORM leases.settle(units, sender.caller, now);
    RETURN '{}';
END $$;

CREATE FUNCTION leases.report(command leases.report_command, sender leases.sender, now timestamptz) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
    held uuid := (
        SELECT l.lease_id FROM leases.keys k JOIN leases.leases l ON l.lease_id = k.lease_id
        WHERE k.key = ANY (command.keys) AND l.holder = sender.caller AND l.confirm_by IS NULL
        ORDER BY l.purpose DESC LIMIT 1
    );
BEGIN
    IF held IS NULL AND NOT command.may_maintain THEN
        RETURN leases.refusal('REASON_NOT_AVAILABLE_TO_YOU');
    END IF;
    INSERT INTO leases.conditions AS c (key, unit, report)
    SELECT unnest(command.keys), command.unit, jsonb_build_object('actor', sender.caller, 'reason', command.reason, 'lease_id', held)
    ON CONFLICT ON CONSTRAINT one_condition_per_key DO UPDATE SET report = excluded.report;
    PERFORM leases.settle(ARRAY[command.unit], sender.caller, now);
    PERFORM leases.record('EVENT_KIND_REPORTED', command.keys, NULL, sender.caller, command.reason, now);
    RETURN '{}';
END $$;

-- As KeyState.condition.
CREATE FUNCTION leases.condition_at(wanted text) RETURNS jsonb LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce(
        (SELECT to_jsonb(c) FROM leases.conditions c WHERE c.key = wanted),
        (SELECT jsonb_build_object('cleaning_since', min(s.since)) FROM leases.set_aside s WHERE s.address_key = wanted)
    );
END $$;

-- For a request whose best offer is unhealthy. Its search has then left a true hint on every such alternative.
CREATE FUNCTION leases.unhealthy_in(list bigint) RETURNS jsonb LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN jsonb_build_object(
        'count', (SELECT count(DISTINCT a.label) FROM leases.alternatives a WHERE a.list_id = list AND a.grade = 'unhealthy'),
        'first', ARRAY(
            SELECT jsonb_build_object('label', a.label, 'reason', (
                SELECT min(c.unhealthy_because) FROM leases.conditions c
                WHERE c.key = ANY (ARRAY(SELECT jsonb_path_query(a.groups, '$[*].options[*][*]') #>> '{}'))
            ))
            FROM (
                SELECT a.* FROM leases.alternatives a WHERE a.list_id = list AND a.grade = 'unhealthy'
                ORDER BY a.list_id, a.grade, a.free_at, a.lacks_named_keys, a.tier, a.last_use, a.preference LIMIT 5
            ) a
        )
    );
END $$;
