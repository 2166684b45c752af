-- Chooses addresses from a pool. A pool is a set of ranges, and is never enumerated.

CREATE FUNCTION leases.address_key(network_name text, address inet) RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT 'ip/' || host(network(set_masklen(address, CASE family(address) WHEN 4 THEN 24 ELSE 64 END)))
        || CASE WHEN network_name <> '' THEN '@' || network_name ELSE '' END || '/' || host(address)
$$;

-- Null unless leases.address_key gives this very key.
CREATE FUNCTION leases.address_in(key text) RETURNS inet LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    address inet;
BEGIN
    address := split_part(key, '/', 3);
    RETURN CASE WHEN leases.address_key(split_part(split_part(key, '/', 2), '@', 2), address) = key THEN address END;
EXCEPTION WHEN invalid_text_representation THEN
    RETURN NULL;
END $$;

-- Those that have been held and are not free now. An address that is only earmarked, or frozen unused, is not here.
CREATE FUNCTION leases.addresses_in_use(network_name text, first inet, last inet) RETURNS SETOF leases.keys
LANGUAGE sql STABLE AS $$
    SELECT k.* FROM leases.keys k
    WHERE split_part(split_part(k.key, '/', 2), '@', 2) = network_name AND k.address BETWEEN first AND last
        AND (k.lease_id IS NOT NULL OR k.pins IS NOT NULL OR k.freezes IS NOT NULL OR k.fitness > 'free')
$$;

-- The last of the unbroken run of addresses in use that starts at `first`. Null if `first` is not in use.
CREATE FUNCTION leases.end_of_run(network_name text, first inet, last inet) RETURNS inet LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF NOT EXISTS (SELECT FROM leases.addresses_in_use(network_name, first, first)) THEN
        RETURN NULL;
    END IF;
    RETURN (
        SELECT run.address
        FROM (
            SELECT k.address, lead(k.address) OVER (ORDER BY k.address) AS next
            FROM leases.addresses_in_use(network_name, first, last) k
        ) run
        WHERE (run.next - 1 = run.address) IS NOT TRUE ORDER BY run.address LIMIT 1
    );
END $$;

-- The first `wanted` free addresses that are not among `taken`.
CREATE FUNCTION leases.offer_from_pool(list bigint, pool_number int, wanted int, taken text[], asker leases.asker)
RETURNS leases.offer LANGUAGE plpgsql AS $$
DECLARE
    offer leases.offer;
    range record;
    address inet;
    run_end inet;
    candidate text;
    obstacle leases.obstacle;
    others leases.obstacle[] := '{}';
BEGIN
    offer.grade := 'free';
    FOR range IN
        SELECT r.network, r.first, r.last FROM leases.pool_ranges r
        WHERE r.list_id = list AND r.pool = pool_number ORDER BY r.first
    LOOP
        address := range.first;
        -- Addresses reopen only with the whole lab, so there is no free one to look for.
        IF NOT asker.overrides AND asker.starts_at IS NULL AND EXISTS (SELECT FROM leases.closure c WHERE c.singleton) THEN
            offer.grade := 'frozen';
            offer.key := leases.address_key(range.network, address);
            RETURN offer;
        END IF;
        LOOP
            candidate := leases.address_key(range.network, address);
            IF NOT candidate = ANY (taken) THEN
                SELECT o.* INTO obstacle FROM leases.obstacles_at(candidate, asker) o ORDER BY o.grade DESC LIMIT 1;
                IF NOT FOUND THEN
                    offer.keys := array_append(offer.keys, candidate);
                    wanted := wanted - 1;
                    IF wanted = 0 THEN
                        RETURN offer;
                    END IF;
                ELSE
                    run_end := CASE WHEN asker.starts_at IS NULL THEN leases.end_of_run(range.network, address, range.last) END;
                    others := CASE WHEN run_end IS NULL THEN array_append(others, obstacle) ELSE others END;
                    address := coalesce(run_end, address);
                END IF;
            END IF;
            EXIT WHEN address = range.last;
            address := address + 1;
        END LOOP;
    END LOOP;

    obstacle := leases.pool_obstacle(list, pool_number, wanted, others, asker.starts_at IS NOT NULL);
    offer.grade := obstacle.grade;
    offer.free_at := obstacle.free_at;
    offer.key := obstacle.key;
    offer.depends_on_asker := EXISTS (SELECT FROM unnest(others) o WHERE o.grade IN ('earmarked', 'reserved'));
    RETURN offer;
END $$;

-- When the last of `missing` more addresses comes free. `others` are the obstacles at addresses that are not in use,
-- or all of them for a span ahead.
CREATE FUNCTION leases.pool_obstacle(list bigint, pool_number int, missing int, others leases.obstacle[], is_ahead boolean)
RETURNS leases.obstacle LANGUAGE plpgsql STABLE AS $$
DECLARE
    -- With more in use than this, it is not worth the time, and no time is promised.
    most CONSTANT int := 4096;
    obstacle leases.obstacle;
    looked_at int;
BEGIN
    -- Whatever holds an address, the pool is only short of it.
    SELECT CASE WHEN o.free_at IS NOT NULL THEN 'booked' WHEN o.grade = 'reserved' THEN o.grade ELSE least(o.grade, 'busy') END,
        o.free_at, o.key, count(*) OVER ()
    INTO obstacle.grade, obstacle.free_at, obstacle.key, looked_at
    FROM (
        (
            SELECT CASE WHEN num_nonnulls(k.lease_id, k.pins, k.freezes) = 0 THEN k.fitness ELSE 'busy' END AS grade, k.key, (
                SELECT l.expires_at FROM leases.leases l
                WHERE l.lease_id = k.lease_id AND l.term = 'TERM_BOOKING' AND l.purpose = 'PURPOSE_PRODUCTION'
                    AND k.freezes IS NULL
            ) AS free_at
            FROM leases.pool_ranges r, leases.addresses_in_use(r.network, r.first, r.last) k
            WHERE r.list_id = list AND r.pool = pool_number AND NOT is_ahead LIMIT most
        )
        UNION ALL
        SELECT other.grade, other.key, other.free_at FROM unnest(others) other
    ) o
    ORDER BY 1, 2 OFFSET missing - 1 LIMIT 1;
    IF NOT FOUND THEN
        obstacle.grade := 'impossible';
    ELSIF looked_at >= most AND NOT is_ahead THEN
        obstacle.grade := 'busy';
        obstacle.free_at := NULL;
    END IF;
    RETURN obstacle;
END $$;
