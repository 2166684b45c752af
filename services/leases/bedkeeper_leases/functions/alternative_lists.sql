-- Stored lists of alternatives, and their hints.
--
-- An alternative that is found to be in use gets a hint, and is not looked at again until a key in its way changes.
-- That is why a grant costs the same among 10,000 beds as among 100. A hint only skips work: a grant is always decided
-- from leases.keys.

-- Needs no lock, so a long list holds up no change while it is written.
CREATE FUNCTION leases.store_list(list_digest text, content jsonb) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    stored bigint;
BEGIN
    INSERT INTO leases.lists AS l (digest) VALUES (list_digest)
    ON CONFLICT ON CONSTRAINT one_list_per_digest DO NOTHING RETURNING l.list_id INTO stored;
    IF stored IS NULL THEN
        RETURN (SELECT l.list_id FROM leases.lists l WHERE l.digest = list_digest);
    END IF;
    INSERT INTO leases.alternatives (list_id, preference, label, groups)
    SELECT stored, preference, alternative->>'label', alternative->'groups'
    FROM jsonb_array_elements(content->'alternatives') WITH ORDINALITY AS listed (alternative, preference);
    INSERT INTO leases.pool_ranges (list_id, pool, first, last)
    SELECT stored, r.pool, r.first, r.last
    FROM jsonb_to_recordset(content->'ranges') AS r (pool int, first inet, last inet);
    RETURN stored;
END $$;

-- A list with one alternative: all of these keys. Lists with different owners form different lines in the queue.
CREATE FUNCTION leases.store_list_of_keys(keys text[], label text, owner text) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    all_keys jsonb := jsonb_build_object('count', 1, 'options', jsonb_build_array(keys));
    alternative jsonb := jsonb_build_object('label', label, 'groups', jsonb_build_array(all_keys));
BEGIN
    RETURN leases.store_list(
        concat_ws(' ', owner, encode(sha256(convert_to(alternative::text, 'UTF8')), 'hex')),
        jsonb_build_object('alternatives', jsonb_build_array(alternative))
    );
END $$;

-- The list that a request carries or names. Null if it names one that is not stored.
CREATE FUNCTION leases.list_of(request leases.acquire_command) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    stored bigint;
BEGIN
    IF request.keys IS NOT NULL THEN
        RETURN leases.store_list_of_keys(request.keys, '', 'anybody');
    END IF;
    SELECT l.list_id INTO stored FROM leases.lists l WHERE l.digest = request.list_digest;
    IF stored IS NULL AND request.list IS NOT NULL THEN
        RETURN leases.store_list(request.list_digest, request.list);
    END IF;
    RETURN stored;
END $$;

CREATE FUNCTION leases.forget_lists(now timestamptz) RETURNS jsonb LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM leases.waiters w WHERE NOT w.in_line AND w.offered IS NULL AND w.deadline < now - interval '1 hour';
    WITH forgotten AS (
        DELETE FROM leases.lists l
        WHERE l.stored_at < now - interval '24 hours' AND l.list_id NOT IN (SELECT w.list_id FROM leases.waiters w)
        RETURNING l.list_id
    )
    DELETE FROM leases.hint_keys h USING forgotten f WHERE h.list_id = f.list_id;
    RETURN '{}';
END $$;

CREATE FUNCTION leases.set_hint(list bigint, offer leases.offer) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE leases.alternatives a SET grade = offer.grade, free_at = offer.free_at
    WHERE a.list_id = list AND a.preference = offer.preference AND NOT offer.depends_on_asker;
    INSERT INTO leases.hint_keys (key, list_id, preference) SELECT unnest(offer.hint_keys), list, offer.preference
    ON CONFLICT DO NOTHING;
END $$;

CREATE FUNCTION leases.drop_all_hints() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM leases.hint_keys;
    UPDATE leases.alternatives a SET grade = 'free', free_at = NULL WHERE a.grade > 'free';
    UPDATE leases.lines SET needs_review = true;
END $$;

-- For keys that have come closer to being free. Only the lines that they held up are looked at again.
CREATE FUNCTION leases.drop_hints(keys text[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    hint record;
    named text;
BEGIN
    -- A hint that rests on a pool has the key 'ip/', which stands for every address.
    FOREACH named IN ARRAY keys LOOP
        IF starts_with(named, 'ip/') THEN
            keys := keys || 'ip/'::text;
            EXIT;
        END IF;
    END LOOP;
    FOR hint IN DELETE FROM leases.hint_keys h WHERE h.key = ANY (keys) RETURNING h.list_id, h.preference LOOP
        UPDATE leases.alternatives a SET grade = 'free', free_at = NULL
        WHERE a.list_id = hint.list_id AND a.preference = hint.preference AND a.grade > 'free';
        UPDATE leases.lines n SET needs_review = true WHERE n.list_id = hint.list_id AND NOT n.needs_review;
    END LOOP;
END $$;
