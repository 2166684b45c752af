-- Who has a key, and its token.

CREATE OR REPLACE FUNCTION leases.take_keys(lease leases.leases) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    taken int;
BEGIN
    INSERT INTO leases.keys AS k (key, token, lease_id) SELECT unnest(lease.keys), 1, lease.lease_id
    ON CONFLICT ON CONSTRAINT one_row_per_key
    DO UPDATE SET token = k.token + 1, lease_id = excluded.lease_id WHERE k.lease_id IS NULL;
    GET DIAGNOSTICS taken = ROW_COUNT;
    IF taken <> cardinality(lease.keys) THEN
        RAISE unique_violation USING MESSAGE = 'a key already has a holder', CONSTRAINT = 'one_row_per_key';
    END IF;
END $$;

CREATE OR REPLACE FUNCTION leases.raise_tokens(lease leases.leases) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE leases.keys k SET token = k.token + 1 WHERE k.key = ANY (lease.keys) AND k.lease_id = lease.lease_id;
END $$;

CREATE OR REPLACE FUNCTION leases.free_keys(lease leases.leases) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE leases.keys k SET lease_id = NULL WHERE k.key = ANY (lease.keys) AND k.lease_id = lease.lease_id;
    PERFORM leases.drop_hints(lease.keys);
END $$;

-- No row if the key is free. Grade 1: held until free_at. Grade 5 is kept for what could never be met.
CREATE OR REPLACE FUNCTION leases.obstacle_at(wanted text) RETURNS SETOF leases.obstacle LANGUAGE sql STABLE AS $$
    SELECT 1, l.expires_at, wanted
    FROM leases.keys k JOIN leases.leases l ON l.lease_id = k.lease_id
    WHERE k.key = wanted
$$;

CREATE OR REPLACE FUNCTION leases.key_state(wanted text) RETURNS jsonb LANGUAGE sql STABLE AS $$
    SELECT jsonb_build_object(
        'key', wanted,
        'free_at', (SELECT o.free_at FROM leases.obstacle_at(wanted) o),
        'lease', (
            SELECT to_jsonb(l) - 'keys' FROM leases.keys k JOIN leases.leases l ON l.lease_id = k.lease_id
            WHERE k.key = wanted
        )
    )
$$;

CREATE OR REPLACE FUNCTION leases.address_key(address inet) RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT 'ip/' || host(network(set_masklen(address, CASE family(address) WHEN 4 THEN 24 ELSE 64 END)))
        || '/' || host(address)
$$;
