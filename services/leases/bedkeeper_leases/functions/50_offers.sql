-- Chooses keys. An offer of grade 0 can be granted; any other says what is in the way.

CREATE OR REPLACE FUNCTION leases.is_worse(one leases.offer, other leases.offer) RETURNS boolean
LANGUAGE sql IMMUTABLE AS $$
    SELECT (one.grade, coalesce(one.free_at, 'infinity')) > (other.grade, coalesce(other.free_at, 'infinity'))
$$;

-- The first `wanted` free options or, with too few, those that come free soonest.
CREATE OR REPLACE FUNCTION leases.offer_from_options(options jsonb, wanted int, asker leases.asker)
RETURNS leases.offer LANGUAGE plpgsql AS $$
DECLARE
    offer leases.offer;
    option record;
BEGIN
    FOR option IN
        SELECT ARRAY(SELECT jsonb_array_elements_text(listed.keys)) AS keys, coalesce(worst.grade, 0) AS grade,
            worst.free_at, worst.key
        FROM jsonb_array_elements(options) WITH ORDINALITY AS listed (keys, place)
        LEFT JOIN LATERAL (
            SELECT o.grade, o.free_at, o.key
            FROM jsonb_array_elements_text(listed.keys) named, leases.obstacle_at(named, asker) o
            ORDER BY o.grade DESC, o.free_at DESC LIMIT 1
        ) worst ON true
        ORDER BY coalesce(worst.grade, 0), worst.free_at, listed.place
    LOOP
        IF wanted > 0 THEN
            offer.keys := offer.keys || option.keys;
            offer.grade := option.grade;
            offer.free_at := option.free_at;
            offer.key := option.key;
            wanted := wanted - 1;
        END IF;
        EXIT WHEN wanted = 0 AND offer.grade = 0;
        IF option.grade > 0 THEN
            offer.blocks := offer.blocks || option.key;
            offer.personal := offer.personal OR option.free_at = '-infinity';
        END IF;
    END LOOP;
    RETURN offer;
END $$;

-- The first `wanted` free addresses. It steps over held addresses only, so a pool's size costs nothing.
CREATE OR REPLACE FUNCTION leases.offer_from_pool(
    list bigint, pool_number int, wanted int, taken text[], asker leases.asker
) RETURNS leases.offer LANGUAGE plpgsql AS $$
DECLARE
    offer leases.offer;
    span record;
    address inet;
    candidate text;
    obstacle leases.obstacle;
    obstacles leases.obstacle[];
BEGIN
    offer.grade := 0;
    FOR span IN
        SELECT r.first, r.last FROM leases.pool_ranges r WHERE r.list_id = list AND r.pool = pool_number ORDER BY r.first
    LOOP
        address := span.first;
        -- Addresses reopen only with the whole lab, so there is no free one to look for.
        IF NOT asker.overrides AND EXISTS (SELECT FROM leases.closure c WHERE c.singleton) THEN
            offer.grade := 4;
            offer.key := leases.address_key(address);
            RETURN offer;
        END IF;
        LOOP
            candidate := leases.address_key(address);
            IF NOT candidate = ANY (taken) THEN
                -- Whatever holds an address, the pool is only short of it.
                SELECT least(o.grade, 2), o.free_at, o.key INTO obstacle FROM leases.obstacle_at(candidate, asker) o
                ORDER BY o.grade DESC, o.free_at DESC LIMIT 1;
                IF FOUND THEN
                    obstacles := array_append(obstacles, obstacle);
                ELSE
                    offer.keys := array_append(offer.keys, candidate);
                    wanted := wanted - 1;
                    IF wanted = 0 THEN
                        RETURN offer;
                    END IF;
                END IF;
            END IF;
            EXIT WHEN address = span.last;
            address := address + 1;
        END LOOP;
    END LOOP;

    SELECT o.* INTO obstacle FROM unnest(obstacles) o ORDER BY o.grade, o.free_at OFFSET wanted - 1 LIMIT 1;
    offer.grade := coalesce(obstacle.grade, 5);
    offer.free_at := obstacle.free_at;
    offer.key := obstacle.key;
    offer.blocks := '{ip/}';
    offer.personal := EXISTS (SELECT FROM unnest(obstacles) o WHERE o.free_at = '-infinity');
    RETURN offer;
END $$;

CREATE OR REPLACE FUNCTION leases.offer_from(alternative leases.alternatives, asker leases.asker) RETURNS leases.offer
LANGUAGE plpgsql AS $$
DECLARE
    offer leases.offer := ROW (alternative.place, alternative.label, '{}', 0, NULL, NULL, NULL, '{}', '{}', asker.overrides);
    part leases.offer;
    wish jsonb;
    lacks_named_keys boolean := false;
BEGIN
    FOR number IN 0 .. jsonb_array_length(alternative.groups) - 1 LOOP
        wish := alternative.groups->number;
        IF wish ? 'pool' THEN
            part := leases.offer_from_pool(
                alternative.list_id, (wish->'pool')::int, (wish->'count')::int, offer.keys, asker
            );
        ELSE
            part := leases.offer_from_options(wish->'options', (wish->'count')::int, asker);
            lacks_named_keys := lacks_named_keys OR part.grade > 0;
            offer.named := offer.named || part.keys;
        END IF;
        offer.keys := offer.keys || part.keys;
        offer.blocks := offer.blocks || part.blocks;
        offer.personal := offer.personal OR part.personal IS TRUE;
        IF leases.is_worse(part, offer) THEN
            offer.grade := part.grade;
            offer.free_at := part.free_at;
            offer.key := part.key;
            offer.pool := CASE WHEN part.grade <> 4 THEN wish->>'label' END;
        END IF;
    END LOOP;
    IF lacks_named_keys AND offer.key IS NOT NULL THEN
        offer.pool := NULL;
    END IF;
    -- An earmark is named only where no holder is in the way, and then it promises no time.
    IF offer.free_at = '-infinity' THEN
        offer.grade := 2;
        offer.free_at := NULL;
    END IF;
    RETURN offer;
END $$;

-- The first alternative that is wholly free or, with none, the one that comes free soonest.
CREATE OR REPLACE FUNCTION leases.best_offer(list bigint, asker leases.asker) RETURNS leases.offer
LANGUAGE plpgsql AS $$
DECLARE
    alternative leases.alternatives;
    offer leases.offer;
    best leases.offer;
    seen int[] := '{}';
    hint_is_true boolean;
BEGIN
    LOOP
        SELECT a.* INTO alternative FROM leases.alternatives a WHERE a.list_id = list AND a.place <> ALL (seen)
        ORDER BY a.list_id, a.grade, a.free_at, a.place LIMIT 1;
        EXIT WHEN NOT FOUND;
        offer := leases.offer_from(alternative, asker);
        IF offer.grade = 0 THEN
            RETURN offer;
        END IF;
        hint_is_true := NOT offer.personal
            AND (offer.grade, offer.free_at) IS NOT DISTINCT FROM (alternative.grade, alternative.free_at);
        IF (hint_is_true OR offer.personal) AND (best.grade IS NULL OR leases.is_worse(best, offer)) THEN
            best := offer;
        END IF;
        -- A hint can only flatter, so nothing after the best hint that proves true is better.
        EXIT WHEN hint_is_true;
        PERFORM leases.set_hint(list, offer);
        IF offer.personal THEN
            seen := seen || offer.place;
        END IF;
    END LOOP;
    RETURN best;
END $$;
