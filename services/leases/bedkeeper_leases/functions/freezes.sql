-- Freezes: keys that nobody may be given or touch.

CREATE FUNCTION leases.freeze(command leases.freeze_command, sender leases.sender, now timestamptz) RETURNS jsonb
LANGUAGE sql AS $$ SELECT leases.set_freeze(command.keys, sender.actor, command.reason, now) $$;

CREATE FUNCTION leases.set_freeze(keys text[], actor text, reason text, now timestamptz) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
    id text := gen_random_uuid();
    mark jsonb := jsonb_build_object(id, jsonb_build_object('actor', actor, 'reason', reason, 'frozen_at', now));
BEGIN
    keys := leases.with_new_names(keys);
    INSERT INTO leases.keys AS k (key, token, freezes) SELECT unnest(keys), 0, mark
    ON CONFLICT ON CONSTRAINT one_row_per_key DO UPDATE SET freezes = coalesce(k.freezes, '{}') || mark;
    PERFORM leases.review_lines_waiting_for(keys);
    PERFORM leases.record('EVENT_KIND_FROZEN', keys, NULL, actor, reason, now);
    PERFORM leases.note_freeze_on_leases(keys, mark->id || jsonb_build_object('freeze_id', id), now);
    RETURN jsonb_build_object('freeze_id', id);
END $$;

-- On the lease itself, so that its holder hears at once, and can tell at its release even if the thaw has come since.
CREATE FUNCTION leases.note_freeze_on_leases(frozen text[], mark jsonb, now timestamptz) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    lease leases.leases;
BEGIN
    FOR lease IN
        SELECT l.* FROM leases.leases l
        WHERE l.lease_id = ANY (ARRAY(SELECT k.lease_id FROM leases.keys k WHERE k.key = ANY (frozen))) AND NOT l.overrides
    LOOP
        lease.last_freeze := mark;
        PERFORM leases.save(lease, 'EVENT_KIND_FROZEN', mark->>'actor', mark->>'reason', now);
    END LOOP;
END $$;

-- The freezes and pins on some keys. One on a shared key is a bed's if it is also on a key of that bed, its bed_key.
CREATE FUNCTION leases.freezes_and_pins_on(named text[])
RETURNS TABLE (key text, id text, actor text, pinned_by text, bed_key text) LANGUAGE sql STABLE AS $$
    SELECT k.key, f.key, f.value->>'actor', NULL, CASE WHEN starts_with(k.key, 'shared/') THEN (
        SELECT min(n.key) FROM leases.keys n WHERE n.freezes IS NOT NULL AND n.freezes ? f.key AND starts_with(n.key, 'bed/')
    ) END
    FROM leases.keys k, jsonb_each(k.freezes) f WHERE k.key = ANY (named)
    UNION ALL
    SELECT k.key, p.value->>'pin_id', NULL, p.key, CASE WHEN starts_with(k.key, 'shared/') THEN (
        SELECT min(pinned) FROM leases.pins r, unnest(r.keys) pinned
        WHERE r.service = p.key AND r.pin_id = p.value->>'pin_id' AND starts_with(pinned, 'bed/')
    ) END
    FROM leases.keys k, jsonb_each(k.pins) p WHERE k.key = ANY (named)
$$;

-- What a thaw of these keys is about. Mending a bed says nothing of a device that it shares, so a mark that is only on
-- such a device goes only when the bed has none of its own.
CREATE FUNCTION leases.to_be_thawed(command leases.thaw_command)
RETURNS TABLE (id text, actor text, pinned_by text) LANGUAGE sql STABLE AS $$
    WITH marks AS (
        SELECT m.*, starts_with(m.key, 'shared/') AS is_shared FROM leases.freezes_and_pins_on(command.keys) m
        WHERE CASE WHEN m.pinned_by IS NULL THEN command.freeze_id IN ('', m.id) ELSE command.force END
    )
    SELECT DISTINCT m.id, m.actor, m.pinned_by FROM marks m
    WHERE NOT m.is_shared OR m.id = command.freeze_id
        OR (m.bed_key IS NULL AND NOT EXISTS (SELECT FROM marks own WHERE NOT own.is_shared))
$$;

-- A freeze is lifted whole, so that thawing a bed leaves none of its addresses or shared devices behind.
CREATE FUNCTION leases.thaw(command leases.thaw_command, sender leases.sender, now timestamptz) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
    found_ids int;
    ids text[];
    thawed text[];
    unpinned text[] := '{}';
    pin record;
    has_pins boolean := false;
    is_agent_gone boolean := false;
    uncleaned text[];
BEGIN
    SELECT count(*), array_agg(m.id) FILTER (WHERE command.any_freeze OR m.actor = sender.actor)
    INTO found_ids, ids FROM leases.to_be_thawed(command) m WHERE m.pinned_by IS NULL;
    IF found_ids > 0 AND ids IS NULL THEN
        RETURN leases.refusal('REASON_NOT_AVAILABLE_TO_YOU');
    END IF;
    -- First, while the freezes still show whether the bed has marks of its own.
    FOR pin IN SELECT m.* FROM leases.to_be_thawed(command) m WHERE m.pinned_by IS NOT NULL LOOP
        unpinned := unpinned || leases.clear_pin(pin.pinned_by, pin.id, sender.actor, command.reason, now);
        has_pins := true;
        is_agent_gone := is_agent_gone OR pin.pinned_by = 'agent';
    END LOOP;
    -- Lifting a freeze or a job's pin says nothing against the lab host, which then cleans the keys as usual.
    IF command.force AND (is_agent_gone OR (found_ids = 0 AND NOT has_pins)) THEN
        uncleaned := leases.give_up_cleaning(
            ARRAY(SELECT named FROM unnest(command.keys) named WHERE NOT starts_with(named, 'shared/')), sender.actor, command.reason, now
        );
        IF cardinality(uncleaned) = 0 THEN
            uncleaned := leases.give_up_cleaning(command.keys, sender.actor, command.reason, now);
        END IF;
    END IF;
    WITH lifted AS (
        UPDATE leases.keys k SET freezes = nullif(k.freezes - ids, '{}')
        WHERE k.freezes IS NOT NULL AND k.freezes ?| ids RETURNING k.key
    )
    SELECT array_agg(lifted.key ORDER BY lifted.key) INTO thawed FROM lifted;
    IF thawed IS NOT NULL THEN
        PERFORM leases.drop_hints(thawed);
        PERFORM leases.record('EVENT_KIND_THAWED', thawed, NULL, sender.actor, command.reason, now);
    END IF;
    RETURN jsonb_build_object('thawed', thawed, 'unpinned', unpinned, 'uncleaned', uncleaned);
END $$;
