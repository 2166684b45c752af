-- A new manifest can give hardware a new key. These put the leases, freezes and pins of that hardware on the new key too.

CREATE FUNCTION leases.cover_new_keys(command leases.cover_new_keys_command, sender leases.sender, now timestamptz)
RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    addition leases.key_addition;
    renaming leases.key_renaming;
    moved leases.address_move;
    covered text[] := '{}';
    obstacle text;
    answer jsonb;
BEGIN
    DELETE FROM leases.renamings r WHERE NOT leases.may_still_act(r.lease_id);
    FOREACH addition IN ARRAY command.additions LOOP
        covered := covered
            || leases.cover_by_leases(addition, command.most_keys, sender.caller, now)
            || leases.cover_by_pins(addition.whole, addition.for_production, sender.caller, now)
            || leases.cover_by_freezes(addition.whole, addition.for_freezes, sender.caller, now);
        PERFORM leases.cover_by_conditions(addition.whole, addition.for_freezes, true, sender.caller, now);
        PERFORM leases.cover_by_reservations(addition.whole, addition.for_production, addition.for_maintenance);
    END LOOP;
    FOREACH renaming IN ARRAY command.renamings LOOP
        covered := covered || leases.cover_under_maintenance(renaming, command.most_keys, sender.caller, now);
        obstacle := coalesce(
            (SELECT min(key) FROM leases.uncovered(renaming.old_keys, renaming.new_keys) key),
            -- A job's pin gains the new keys, but the job would go on asking for its devices by their old names.
            (SELECT min(k.key) FROM leases.keys k WHERE k.key = ANY (renaming.old_keys) AND k.pins ? 'dispatch')
        );
        IF obstacle IS NOT NULL THEN
            answer := leases.refusal('REASON_LEASE_UNAVAILABLE', jsonb_build_object(
                'state', leases.key_state(obstacle) - 'closure', 'renamed_to', renaming.new_keys[1]
            ));
            RAISE transaction_rollback;
        END IF;
        PERFORM leases.note_renaming(renaming);
        PERFORM leases.cover_by_conditions(renaming.old_keys, renaming.new_keys, false, sender.caller, now);
        PERFORM leases.cover_by_reservations(ARRAY[old], renaming.new_keys, renaming.new_keys) FROM unnest(renaming.old_keys) old;
        -- Any new key may be their hardware, but they keep only those that they could start on.
        PERFORM leases.ask_for_plans(ARRAY(SELECT k.reservation_id FROM leases.reserved_keys k WHERE k.key = ANY (renaming.old_keys)));
    END LOOP;
    FOREACH moved IN ARRAY command.address_moves LOOP
        obstacle := leases.obstacle_to_move(moved);
        IF obstacle IS NULL THEN
            covered := covered || leases.cover_address(moved, command.most_keys, sender.caller, now);
            obstacle := (SELECT min(key) FROM leases.uncovered(ARRAY[moved.old_key], ARRAY[moved.new_key]) key);
        END IF;
        IF obstacle IS NOT NULL THEN
            answer := leases.refusal('REASON_LEASE_UNAVAILABLE', jsonb_build_object(
                'state', leases.key_state(obstacle) - 'closure', 'renamed_to', moved.new_key
            ));
            RAISE transaction_rollback;
        END IF;
    END LOOP;
    PERFORM leases.follow_renamed_beds(command.renamed_beds, sender.caller, now);
    answer := jsonb_build_object('covered', ARRAY(SELECT DISTINCT unnest(covered) ORDER BY 1));
    IF command.dry_run THEN
        RAISE transaction_rollback;
    END IF;
    RETURN answer;
EXCEPTION WHEN transaction_rollback THEN
    -- The changes above are undone, and the variables keep their values.
    IF answer IS NULL THEN
        RAISE;
    END IF;
    RETURN answer;
END $$;

-- The leases that hold a key, or have yielded it and will get it back.
CREATE FUNCTION leases.claimants(wanted text) RETURNS SETOF leases.leases LANGUAGE sql STABLE AS $$
    SELECT l.* FROM leases.keys k JOIN leases.leases l ON l.lease_id = k.lease_id WHERE k.key = wanted
    UNION ALL
    SELECT l.* FROM leases.waiters w JOIN leases.leases l ON l.lease_id = w.resumes WHERE wanted = ANY (l.keys)
$$;

-- The old keys that have a lease, freeze or pin which some new key lacks, or that are being reset.
CREATE FUNCTION leases.uncovered(old_keys text[], new_keys text[]) RETURNS SETOF text LANGUAGE sql STABLE AS $$
    SELECT k.key FROM leases.keys k
    WHERE k.key = ANY (old_keys) AND (
        EXISTS (SELECT FROM leases.claimants(k.key) l WHERE NOT l.keys @> new_keys)
        OR (k.is_claimed AND EXISTS (SELECT FROM leases.conditions c WHERE c.key = k.key AND c.claim_until IS NULL))
        OR (coalesce(k.freezes, k.pins) IS NOT NULL AND cardinality(new_keys) > (
            SELECT count(*) FROM leases.keys n
            WHERE n.key = ANY (new_keys) AND coalesce(n.freezes, '{}') @> coalesce(k.freezes, '{}')
                AND coalesce(n.pins, '{}') @> coalesce(k.pins, '{}')
        ))
    )
$$;

-- The key that keeps a bed from taking an address into its new network. Null if none does.
CREATE FUNCTION leases.obstacle_to_move(moved leases.address_move) RETURNS text LANGUAGE sql STABLE AS $$
    SELECT CASE
        WHEN EXISTS (SELECT FROM leases.claimants(moved.new_key) l WHERE moved.old_key <> ALL (l.keys)) THEN moved.new_key
        WHEN EXISTS (
            SELECT FROM leases.keys n LEFT JOIN leases.keys o ON o.key = moved.old_key
            WHERE n.key = moved.new_key AND (n.fitness > 'free' OR NOT coalesce(o.pins, '{}') @> n.pins)
        ) THEN moved.new_key
        -- It may still be on a device, and no lease is left to cover it.
        WHEN EXISTS (SELECT FROM leases.set_aside s WHERE s.address_key = moved.old_key) THEN moved.old_key
    END
$$;

CREATE FUNCTION leases.cover_address(moved leases.address_move, most_keys int, actor text, now timestamptz)
RETURNS text[] LANGUAGE plpgsql AS $$
DECLARE
    whole text[] := ARRAY[moved.old_key];
    added text[] := ARRAY[moved.new_key];
BEGIN
    PERFORM leases.cover_by_reservations(whole, added, added);
    RETURN leases.cover_by_leases((whole, added, added, added), most_keys, actor, now)
        || leases.cover_by_pins(whole, added, actor, now) || leases.cover_by_freezes(whole, added, actor, now);
END $$;

-- Whoever maintains a device may rename it, since nobody else is then using it.
CREATE FUNCTION leases.cover_under_maintenance(renaming leases.key_renaming, most_keys int, actor text, now timestamptz)
RETURNS text[] LANGUAGE plpgsql AS $$
DECLARE
    maintained text;
    added text[] := renaming.new_keys;
    covered text[] := '{}';
BEGIN
    FOR maintained IN
        SELECT k.key FROM leases.keys k JOIN leases.leases l ON l.lease_id = k.lease_id
        WHERE k.key = ANY (renaming.old_keys) AND l.purpose = 'PURPOSE_MAINTENANCE' AND l.confirm_by IS NULL
    LOOP
        covered := covered
            || leases.cover_by_leases((ARRAY[maintained], added, added, added), most_keys, actor, now)
            || leases.cover_by_freezes(ARRAY[maintained], added, actor, now);
    END LOOP;
    RETURN covered;
END $$;

-- Each of these three gives the keys that something has gained.
CREATE FUNCTION leases.cover_by_leases(addition leases.key_addition, most_keys int, actor text, now timestamptz)
RETURNS text[] LANGUAGE plpgsql AS $$
DECLARE
    lease leases.leases;
    gained leases.leases;
    covered text[] := '{}';
BEGIN
    FOR lease IN SELECT l.* FROM leases.claimants(addition.whole[1]) l WHERE l.keys @> addition.whole LOOP
        gained := lease;
        -- A lease that has yielded takes nothing now, so it may gain what maintenance holds.
        gained.keys := ARRAY(
            SELECT named FROM unnest(
                CASE lease.purpose WHEN 'PURPOSE_MAINTENANCE' THEN addition.for_maintenance ELSE addition.for_production END
            ) named
            WHERE named <> ALL (lease.keys) AND (lease.state = 'LEASE_STATE_SUSPENDED' OR NOT EXISTS (
                SELECT FROM leases.keys k WHERE k.key = named AND (k.lease_id IS NOT NULL OR k.pins IS NOT NULL)
            ))
        );
        CONTINUE WHEN cardinality(gained.keys) = 0 OR cardinality(lease.keys || gained.keys) > most_keys;
        PERFORM leases.raise_tokens(lease);
        lease.keys := lease.keys || gained.keys;
        IF lease.state = 'LEASE_STATE_SUSPENDED' THEN
            PERFORM leases.wait_for_own_keys(lease);
        ELSE
            PERFORM leases.take_keys(gained);
        END IF;
        PERFORM leases.save(lease, 'EVENT_KIND_EXTENDED', actor, leases.added_words(gained.keys), now);
        covered := covered || gained.keys;
    END LOOP;
    RETURN covered;
END $$;

CREATE FUNCTION leases.wait_for_own_keys(lease leases.leases) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    waiter leases.waiters := (SELECT w FROM leases.waiters w WHERE w.resumes = lease.lease_id);
    list bigint := leases.list_of_own_keys(lease);
BEGIN
    UPDATE leases.waiters w SET list_id = list WHERE w.ticket = waiter.ticket;
    PERFORM leases.update_line(waiter.list_id), leases.update_line(list);
END $$;

-- A broker's or an agent's pin is about one device, even where that is all that its bed has.
CREATE FUNCTION leases.cover_by_pins(whole text[], added text[], actor text, now timestamptz)
RETURNS text[] LANGUAGE plpgsql AS $$
DECLARE
    pin leases.pins;
    covered text[] := '{}';
BEGIN
    FOR pin IN
        SELECT p.* FROM leases.keys k, jsonb_each(k.pins) mark, leases.pins p
        WHERE k.key = whole[1] AND (p.service, p.pin_id) = (mark.key, mark.value->>'pin_id')
            AND p.service NOT IN ('broker', 'agent') AND p.keys @> whole
    LOOP
        covered := covered || leases.extend_pin(pin, added, actor, now);
    END LOOP;
    RETURN covered;
END $$;

CREATE FUNCTION leases.cover_by_freezes(whole text[], added text[], actor text, now timestamptz)
RETURNS text[] LANGUAGE plpgsql AS $$
DECLARE
    marks jsonb := (
        SELECT jsonb_object_agg(f.key, f.value) FROM leases.keys k, jsonb_each(k.freezes) f
        WHERE k.key = whole[1]
            AND cardinality(whole) = (SELECT count(*) FROM leases.keys n WHERE n.key = ANY (whole) AND n.freezes ? f.key)
    );
    gained text[];
BEGIN
    WITH marked AS (
        INSERT INTO leases.keys AS k (key, token, freezes) SELECT unnest(added), 0, marks WHERE marks IS NOT NULL
        ON CONFLICT ON CONSTRAINT one_row_per_key DO UPDATE SET freezes = coalesce(k.freezes, '{}') || marks
        WHERE (k.freezes @> marks) IS NOT TRUE
        RETURNING k.key
    )
    SELECT array_agg(marked.key) INTO gained FROM marked;
    IF gained IS NOT NULL THEN
        PERFORM leases.review_lines_waiting_for(gained);
        PERFORM leases.record('EVENT_KIND_FROZEN', gained, NULL, actor, concat_ws(
            '; ', (SELECT string_agg(DISTINCT m.value->>'reason', '; ') FROM jsonb_each(marks) m), leases.added_words(gained)
        ), now);
    END IF;
    RETURN gained;
END $$;

CREATE FUNCTION leases.added_words(keys text[]) RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT 'the manifest added ' || keys[1]
        || CASE WHEN cardinality(keys) > 1 THEN ' and ' || cardinality(keys) - 1 || ' more' ELSE '' END
$$;
