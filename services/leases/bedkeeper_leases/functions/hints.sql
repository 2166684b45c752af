-- An alternative that is found to be in use gets a hint, and is not looked at again until a key in its way changes.
-- That is why a grant costs the same among 10,000 beds as among 100. A hint only skips work: a grant is always decided
-- from leases.keys.

CREATE FUNCTION leases.set_hint(list bigint, offer leases.offer) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE leases.alternatives a SET grade = offer.grade, free_at = offer.free_at, lacks_named_keys = offer.lacks_named_keys
    WHERE a.list_id = list AND a.preference = offer.preference AND NOT offer.depends_on_asker
        AND (a.grade, a.free_at, a.lacks_named_keys) IS DISTINCT FROM (offer.grade, offer.free_at, offer.lacks_named_keys);
    INSERT INTO leases.hint_keys (key, list_id, preference) SELECT unnest(offer.hint_keys), list, offer.preference
    ON CONFLICT DO NOTHING;
END $$;

-- For keys that have come closer to being free.
CREATE FUNCTION leases.drop_hints(keys text[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF cardinality(keys) > 0 THEN
        INSERT INTO leases.freed_keys SELECT freed FROM unnest(leases.with_any_address(keys)) freed
        WHERE (SELECT true FROM leases.hint_keys h WHERE h.key = freed LIMIT 1)
            -- A line that is still to be looked at has no hints to show what it wants.
            OR (SELECT true FROM leases.lines n WHERE n.needs_review AND n.rank IS NOT NULL LIMIT 1)
        ON CONFLICT ON CONSTRAINT one_row_per_freed_key DO UPDATE SET has_hints = true;
    END IF;
END $$;

-- A hint that rests on a pool has the key 'ip/', which stands for every address.
CREATE FUNCTION leases.with_any_address(keys text[]) RETURNS text[] LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    named text;
BEGIN
    FOREACH named IN ARRAY keys LOOP
        IF starts_with(named, 'ip/') THEN
            RETURN array_remove(keys, 'ip/') || 'ip/'::text;
        END IF;
    END LOOP;
    RETURN keys;
END $$;

CREATE FUNCTION leases.drop_all_hints() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO leases.freed_keys VALUES ('') ON CONFLICT ON CONSTRAINT one_row_per_freed_key DO UPDATE SET has_hints = true;
    UPDATE leases.lines SET needs_review = true;
END $$;

-- One step of the work that those two leave for leases.serve_queue. Only the lines that were held up are looked at again.
CREATE FUNCTION leases.drop_some_hints(freed text) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    most CONSTANT int := 200;
    dropped int;
BEGIN
    WITH gone AS (
        DELETE FROM leases.hint_keys h WHERE h.ctid = ANY (ARRAY(
            SELECT n.ctid FROM leases.hint_keys n
            WHERE n.key BETWEEN freed AND CASE freed WHEN '' THEN chr(1114111) ELSE freed END ORDER BY n.key LIMIT most
        )) RETURNING h.list_id, h.preference
    ), alternatives AS (
        UPDATE leases.alternatives a SET grade = 'free', free_at = NULL, lacks_named_keys = false, gap_ends_at = NULL
        WHERE a.ctid = ANY (ARRAY(
            SELECT n.ctid FROM gone, LATERAL (
                SELECT n.ctid, n.grade, n.gap_ends_at FROM leases.alternatives n
                WHERE n.list_id = gone.list_id AND n.preference = gone.preference OFFSET 0
            ) n WHERE n.grade > 'free' OR n.gap_ends_at IS NOT NULL
        ))
    ), lines AS (
        UPDATE leases.lines n SET needs_review = true
        WHERE n.list_id = ANY (ARRAY(SELECT DISTINCT gone.list_id FROM gone)) AND NOT n.needs_review
    )
    SELECT count(*) INTO dropped FROM gone;
    UPDATE leases.freed_keys f SET has_hints = false WHERE f.key = freed AND dropped < most;
END $$;
