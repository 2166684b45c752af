-- A service hears of a rename late, and may then pin or freeze hardware by its old name. That alone would not keep the
-- next holder off the new name, so each lease remembers what was renamed while it held it.

CREATE FUNCTION leases.note_renaming(renaming leases.key_renaming) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO leases.renamings (lease_id, old_keys, new_keys)
    SELECT l.lease_id, array_agg(old), renaming.new_keys FROM unnest(renaming.old_keys) old, leases.claimants(old) l
    GROUP BY l.lease_id;
END $$;

CREATE FUNCTION leases.may_still_act(id uuid) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (SELECT FROM leases.leases l WHERE l.lease_id = id AND l.ended_at IS NULL)
        OR EXISTS (SELECT FROM leases.pins p WHERE p.lease_id = id AND p.retired_at IS NULL);
END $$;

-- The other keys that may now be the same hardware as these, however often it was renamed under this lease.
CREATE FUNCTION leases.new_names(id uuid, keys text[]) RETURNS text[] LANGUAGE plpgsql STABLE AS $$
DECLARE
    names text[] := '{}';
    more text[];
BEGIN
    LOOP
        more := ARRAY(
            SELECT unnest(r.new_keys) FROM leases.renamings r WHERE r.lease_id = id AND r.old_keys && (keys || names)
            EXCEPT SELECT unnest(keys || names)
        );
        EXIT WHEN more = '{}';
        names := names || more;
    END LOOP;
    RETURN names;
END $$;

CREATE FUNCTION leases.with_new_names(keys text[]) RETURNS text[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN keys || ARRAY(
        SELECT DISTINCT unnest(leases.new_names(r.lease_id, keys)) FROM leases.renamings r
        WHERE r.old_keys && keys AND leases.may_still_act(r.lease_id)
    );
END $$;

-- Puts a lease's pins on the new names once its holder no longer has them. Any sooner, they would be in the way of that
-- holder's own pins there. A key has one pin for each service, so this is done again whenever one is cleared.
CREATE FUNCTION leases.pin_new_names(id uuid, now timestamptz) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    pin leases.pins;
    mark jsonb;
BEGIN
    IF NOT EXISTS (SELECT FROM leases.renamings r WHERE r.lease_id = id) THEN
        RETURN;
    END IF;
    FOR pin IN SELECT p.* FROM leases.pins p WHERE p.lease_id = id AND p.retired_at IS NULL LOOP
        mark := (SELECT k.pins->pin.service FROM leases.keys k WHERE k.key = pin.keys[1]);
        CONTINUE WHEN (leases.find_lease(id)).state = 'LEASE_STATE_ACTIVE' AND NOT mark ? 'holder';
        PERFORM leases.extend_pin(pin, leases.new_names(id, pin.keys), 'service:leases', now);
    END LOOP;
END $$;

-- A lease that has gained the keys of a renamed bed takes its name too, since that is how people ask for it.
CREATE FUNCTION leases.follow_renamed_beds(renamed leases.renamed_bed[], actor text, now timestamptz) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    lease leases.leases;
    new_parts jsonb;
    words text;
BEGIN
    FOR lease IN
        SELECT l.* FROM leases.leases l WHERE l.ended_at IS NULL AND l.lease_id IN (SELECT r.lease_id FROM leases.renamings r)
    LOOP
        SELECT jsonb_agg(
                jsonb_build_object('label', coalesce(bed.new_name, part.label), 'keys', part.keys || bed.keys) ORDER BY part.place
            ),
            string_agg(part.label || ' to ' || bed.new_name, ', ' ORDER BY part.place)
        INTO new_parts, words
        FROM ROWS FROM (
            jsonb_to_recordset(coalesce(lease.parts, jsonb_build_array(jsonb_build_object('label', lease.label))))
                AS (label text, keys text[])
        ) WITH ORDINALITY part (label, keys, place)
        LEFT JOIN LATERAL (
            SELECT b.new_name, array_agg(key) FILTER (WHERE key <> ALL (part.keys)) AS keys FROM unnest(renamed) b, unnest(lease.keys) key
            WHERE lower(b.old_name) = lower(part.label) AND starts_with(key, b.new_prefix) GROUP BY b.new_name
        ) bed ON true;
        CONTINUE WHEN words IS NULL;
        UPDATE leases.leases l
        SET label = new_parts->0->>'label', is_relabelled = true,
            parts = CASE WHEN l.parts IS NOT NULL THEN new_parts END
        WHERE l.lease_id = lease.lease_id RETURNING l.* INTO lease;
        UPDATE leases.reservations r SET label = lease.label, parts = lease.parts WHERE r.reservation_id = lease.reservation_id;
        IF lease.state = 'LEASE_STATE_SUSPENDED' THEN
            PERFORM leases.wait_for_own_keys(lease);
        END IF;
        PERFORM leases.raise_tokens(lease);
        PERFORM leases.save(lease, 'EVENT_KIND_EXTENDED', actor, 'the manifest renamed ' || words, now);
    END LOOP;
END $$;
