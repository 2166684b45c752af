-- Stored lists of alternatives, and their hints.
--
-- An alternative found to be in use gets a hint, and is not looked at again until one of the keys in its way changes.
-- That is why a grant costs the same among 10,000 beds as among 100. A hint only ever skips work: a grant is always
-- decided from leases.keys.

-- Needs no lock, so a long list holds up no change while it is written.
CREATE OR REPLACE FUNCTION leases.store_list(list_digest text, content jsonb) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    stored bigint;
BEGIN
    INSERT INTO leases.lists AS l (digest) VALUES (list_digest)
    ON CONFLICT ON CONSTRAINT one_list_per_digest DO NOTHING RETURNING l.list_id INTO stored;
    IF stored IS NULL THEN
        RETURN (SELECT l.list_id FROM leases.lists l WHERE l.digest = list_digest);
    END IF;
    INSERT INTO leases.alternatives (list_id, place, label, groups)
    SELECT stored, place, alternative->>'label', alternative->'groups'
    FROM jsonb_array_elements(content->'alternatives') WITH ORDINALITY AS listed (alternative, place);
    INSERT INTO leases.pool_ranges (list_id, pool, first, last)
    SELECT stored, r.pool, r.first, r.last
    FROM jsonb_to_recordset(content->'ranges') AS r (pool int, first inet, last inet);
    RETURN stored;
END $$;

-- The list that a command carries or names. Null if it names one that is not stored.
CREATE OR REPLACE FUNCTION leases.list_of(command jsonb) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    stored bigint := (SELECT l.list_id FROM leases.lists l WHERE l.digest = command->>'list_digest');
BEGIN
    IF stored IS NULL AND command ? 'list' THEN
        RETURN leases.store_list(command->>'list_digest', command->'list');
    END IF;
    RETURN stored;
END $$;

CREATE OR REPLACE FUNCTION leases.forget_lists(now timestamptz) RETURNS jsonb LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM leases.waiters w WHERE NOT w.in_line AND w.offered IS NULL AND w.deadline < now - interval '1 hour';
    WITH forgotten AS (
        DELETE FROM leases.lists l
        WHERE l.stored_at < now - interval '24 hours' AND l.list_id NOT IN (SELECT w.list_id FROM leases.waiters w)
        RETURNING l.list_id
    )
    DELETE FROM leases.blocks b USING forgotten f WHERE b.list_id = f.list_id;
    RETURN '{}';
END $$;

CREATE OR REPLACE FUNCTION leases.set_hint(list bigint, offer leases.offer) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE leases.alternatives a SET grade = offer.grade, free_at = offer.free_at
    WHERE a.list_id = list AND a.place = offer.place AND NOT offer.personal;
    INSERT INTO leases.blocks (key, list_id, place) SELECT unnest(offer.blocks), list, offer.place
    ON CONFLICT DO NOTHING;
END $$;

CREATE OR REPLACE FUNCTION leases.drop_all_hints() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM leases.blocks;
    UPDATE leases.alternatives a SET grade = 0, free_at = NULL WHERE a.grade > 0;
    UPDATE leases.lines SET stirred = true;
END $$;

-- For keys that have come closer to being free. Only the lines that they held up are looked at again.
CREATE OR REPLACE FUNCTION leases.drop_hints(keys text[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    block record;
BEGIN
    IF EXISTS (SELECT FROM unnest(keys) named WHERE starts_with(named, 'ip/')) THEN
        keys := keys || 'ip/'::text;
    END IF;
    FOR block IN DELETE FROM leases.blocks b WHERE b.key = ANY (keys) RETURNING b.list_id, b.place LOOP
        UPDATE leases.alternatives a SET grade = 0, free_at = NULL
        WHERE a.list_id = block.list_id AND a.place = block.place AND a.grade > 0;
        UPDATE leases.lines n SET stirred = true WHERE n.list_id = block.list_id AND NOT n.stirred;
    END LOOP;
END $$;
