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
