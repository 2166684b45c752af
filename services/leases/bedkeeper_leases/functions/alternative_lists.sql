-- Stored lists of alternatives. All of it is a cache, which a caller can fill again.

-- Needs no lock, so a long list holds up no change while it is written.
CREATE FUNCTION leases.store_list(list_digest text, content jsonb, sender text) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    stored bigint;
BEGIN
    INSERT INTO leases.lists AS l (digest, owner, size, wanted)
    VALUES (list_digest, sender, pg_column_size(content), coalesce((content->'count')::int, 1))
    ON CONFLICT ON CONSTRAINT one_list_per_digest DO NOTHING RETURNING l.list_id INTO stored;
    IF stored IS NULL THEN
        RETURN (SELECT l.list_id FROM leases.lists l WHERE l.digest = list_digest);
    END IF;
    INSERT INTO leases.alternatives (list_id, preference, label, groups, tier, last_use)
    SELECT stored, preference, alternative->>'label', alternative->'groups', coalesce((alternative->'tier')::int, preference),
        CASE WHEN alternative ? 'tier' THEN leases.last_use_of(alternative->>'label') END
    FROM jsonb_array_elements(content->'alternatives') WITH ORDINALITY AS listed (alternative, preference);
    INSERT INTO leases.pool_ranges (list_id, pool, network, first, last)
    SELECT stored, r.pool, r.network, r.first, r.last
    FROM jsonb_to_recordset(content->'ranges') AS r (pool int, network text, first inet, last inet);
    RETURN stored;
END $$;

-- A list with one alternative: all of these keys. Each `line` is a line of its own in the queue.
CREATE FUNCTION leases.store_list_of_keys(keys text[], label text, line text, sender text) RETURNS bigint
LANGUAGE plpgsql AS $$
DECLARE
    all_keys jsonb := jsonb_build_object('count', 1, 'options', jsonb_build_array(keys));
    alternative jsonb := jsonb_build_object('label', label, 'groups', jsonb_build_array(all_keys));
BEGIN
    RETURN leases.store_list(
        concat_ws(' ', line, encode(sha256(convert_to(alternative::text, 'UTF8')), 'hex')),
        jsonb_build_object('alternatives', jsonb_build_array(alternative)), sender
    );
END $$;

-- The list that a request carries or names. Null if it names one that is not stored.
CREATE FUNCTION leases.list_of(request leases.acquire_command, sender text) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    stored bigint;
BEGIN
    IF request.keys IS NOT NULL THEN
        RETURN leases.store_list_of_keys(request.keys, '', 'anybody', sender);
    END IF;
    SELECT l.list_id INTO stored FROM leases.lists l WHERE l.digest = request.list_digest;
    IF stored IS NULL AND request.list IS NOT NULL THEN
        RETURN leases.store_list(request.list_digest, request.list, sender);
    END IF;
    RETURN stored;
END $$;
