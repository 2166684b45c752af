-- Freezes: keys that nobody may be given or touch.

CREATE OR REPLACE FUNCTION leases.freeze_keys(keys text[], actor text, reason text, now timestamptz) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
    id text := gen_random_uuid();
    mark jsonb := jsonb_build_object(id, jsonb_build_object('actor', actor, 'reason', reason, 'frozen_at', now));
BEGIN
    INSERT INTO leases.keys AS k (key, token, freezes) SELECT unnest(keys), 0, mark
    ON CONFLICT ON CONSTRAINT one_row_per_key DO UPDATE SET freezes = coalesce(k.freezes, '{}') || mark;
    PERFORM leases.stir_earmarkers(keys);
    PERFORM leases.record('EVENT_KIND_FROZEN', keys, NULL, actor, reason, now);
    RETURN jsonb_build_object('freeze_id', id);
END $$;

-- A freeze is lifted whole, so that thawing a bed leaves none of its addresses or shared devices behind.
CREATE OR REPLACE FUNCTION leases.thaw(command jsonb, now timestamptz) RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    named text[] := leases.keys_in(command);
    found_ids int;
    ids text[];
    thawed text[];
    unpinned text[] := '{}';
    pin record;
BEGIN
    SELECT count(*), array_agg(f.key) FILTER (WHERE (command->'any_freeze')::boolean OR f.value->'actor' = command->'actor')
    INTO found_ids, ids
    FROM leases.keys k, jsonb_each(k.freezes) f WHERE k.key = ANY (named) AND command->>'freeze_id' IN ('', f.key);
    IF found_ids > 0 AND ids IS NULL THEN
        RETURN leases.refusal('REASON_NOT_AVAILABLE_TO_YOU');
    END IF;
    WITH lifted AS (
        UPDATE leases.keys k SET freezes = nullif(k.freezes - ids, '{}')
        WHERE k.freezes IS NOT NULL AND k.freezes ?| ids RETURNING k.key
    )
    SELECT array_agg(lifted.key ORDER BY lifted.key) INTO thawed FROM lifted;
    IF thawed IS NOT NULL THEN
        PERFORM leases.drop_hints(thawed);
        PERFORM leases.record('EVENT_KIND_THAWED', thawed, NULL, command->>'actor', command->>'reason', now);
    END IF;
    FOR pin IN
        SELECT DISTINCT p.key AS service, p.value->>'pin_id' AS id FROM leases.keys k, jsonb_each(k.pins) p
        WHERE k.key = ANY (named) AND (command->'force')::boolean
    LOOP
        unpinned := unpinned || leases.keys_in(leases.unpin(pin.service, pin.id, command, now));
    END LOOP;
    RETURN jsonb_build_object('thawed', thawed, 'unpinned', unpinned);
END $$;
