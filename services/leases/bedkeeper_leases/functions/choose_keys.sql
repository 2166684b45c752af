-- Chooses the keys for a request. An offer that is not 'free' says what is in the way.

CREATE FUNCTION leases.is_worse(one leases.offer, other leases.offer) RETURNS boolean LANGUAGE sql IMMUTABLE AS $$
    SELECT (one.grade, coalesce(one.free_at, 'infinity')) > (other.grade, coalesce(other.free_at, 'infinity'))
$$;

-- Its grade is null if the request names a list that is not stored.
CREATE FUNCTION leases.offer_for(request leases.acquire_command, asker leases.asker) RETURNS leases.offer
LANGUAGE plpgsql AS $$
DECLARE
    offer leases.offer;
BEGIN
    IF request.keys IS NULL THEN
        RETURN leases.best_offer(leases.list_of(request), asker);
    END IF;
    SELECT o.* INTO offer.grade, offer.free_at, offer.key FROM leases.worst_obstacle(request.keys, asker) o;
    offer.grade := coalesce(offer.grade, 'free');
    offer.keys := request.keys;
    offer.label := '';
    RETURN offer;
END $$;

-- The first alternative that is wholly free or, with none, the one that comes free soonest.
CREATE FUNCTION leases.best_offer(list bigint, asker leases.asker) RETURNS leases.offer LANGUAGE plpgsql AS $$
DECLARE
    alternative leases.alternatives;
    offer leases.offer;
    best leases.offer;
    seen int[] := '{}';
    hint_is_true boolean;
BEGIN
    LOOP
        SELECT a.* INTO alternative FROM leases.alternatives a WHERE a.list_id = list AND a.preference <> ALL (seen)
        ORDER BY a.list_id, a.grade, a.free_at, a.preference LIMIT 1;
        EXIT WHEN NOT FOUND;
        offer := leases.offer_from(alternative, asker);
        IF offer.grade = 'free' THEN
            RETURN offer;
        END IF;
        hint_is_true := NOT offer.depends_on_asker
            AND (offer.grade, offer.free_at) IS NOT DISTINCT FROM (alternative.grade, alternative.free_at);
        IF (hint_is_true OR offer.depends_on_asker) AND (best.grade IS NULL OR leases.is_worse(best, offer)) THEN
            best := offer;
        END IF;
        -- A hint may be too hopeful, but never too gloomy. So once the best hint proves true, no later one is better.
        EXIT WHEN hint_is_true;
        PERFORM leases.set_hint(list, offer);
        IF offer.depends_on_asker THEN
            seen := seen || offer.preference;
        END IF;
    END LOOP;
    RETURN best;
END $$;

CREATE FUNCTION leases.offer_from(alternative leases.alternatives, asker leases.asker) RETURNS leases.offer
LANGUAGE plpgsql AS $$
DECLARE
    offer leases.offer := ROW (
        alternative.preference, alternative.label, '{}', 'free', NULL, NULL, NULL, '{}', '{}', asker.overrides
    );
    part leases.offer;
    wanted jsonb;
    lacks_named_keys boolean := false;
BEGIN
    FOR number IN 0 .. jsonb_array_length(alternative.groups) - 1 LOOP
        wanted := alternative.groups->number;
        IF wanted ? 'pool' THEN
            part := leases.offer_from_pool(
                alternative.list_id, (wanted->'pool')::int, (wanted->'count')::int, offer.keys, asker
            );
        ELSE
            part := leases.offer_from_options(wanted->'options', (wanted->'count')::int, asker);
            lacks_named_keys := lacks_named_keys OR part.grade > 'free';
            offer.named_keys := offer.named_keys || part.keys;
        END IF;
        offer.keys := offer.keys || part.keys;
        offer.hint_keys := offer.hint_keys || part.hint_keys;
        offer.depends_on_asker := offer.depends_on_asker OR part.depends_on_asker IS TRUE;
        IF leases.is_worse(part, offer) THEN
            offer.grade := part.grade;
            offer.free_at := part.free_at;
            offer.key := part.key;
            offer.pool := CASE WHEN part.grade <> 'frozen' THEN wanted->>'label' END;
        END IF;
    END LOOP;
    IF lacks_named_keys AND offer.key IS NOT NULL THEN
        offer.pool := NULL;
    END IF;
    -- Nobody knows how long the waiter ahead will keep the key.
    IF offer.grade = 'earmarked' THEN
        offer.grade := 'busy';
    END IF;
    RETURN offer;
END $$;

-- The first `wanted` free options or, with too few, those that come free soonest.
CREATE FUNCTION leases.offer_from_options(options jsonb, wanted int, asker leases.asker) RETURNS leases.offer
LANGUAGE plpgsql AS $$
DECLARE
    offer leases.offer;
    option record;
BEGIN
    FOR option IN
        SELECT listed.keys, coalesce(worst.grade, 'free') AS grade, worst.free_at, worst.key
        FROM (
            SELECT ARRAY(SELECT jsonb_array_elements_text(each.keys)) AS keys, each.preference
            FROM jsonb_array_elements(options) WITH ORDINALITY AS each (keys, preference) OFFSET 0
        ) listed
        LEFT JOIN LATERAL leases.worst_obstacle(listed.keys, asker) worst ON true
        ORDER BY coalesce(worst.grade, 'free'), worst.free_at, listed.preference
    LOOP
        IF wanted > 0 THEN
            offer.keys := offer.keys || option.keys;
            offer.grade := option.grade;
            offer.free_at := option.free_at;
            offer.key := option.key;
            wanted := wanted - 1;
        END IF;
        EXIT WHEN wanted = 0 AND offer.grade = 'free';
        IF option.grade > 'free' THEN
            offer.hint_keys := offer.hint_keys || option.key;
            offer.depends_on_asker := offer.depends_on_asker OR option.grade = 'earmarked';
        END IF;
    END LOOP;
    RETURN offer;
END $$;

-- The first `wanted` free addresses. It steps over held addresses only, so a pool's size costs nothing.
CREATE FUNCTION leases.offer_from_pool(list bigint, pool_number int, wanted int, taken text[], asker leases.asker)
RETURNS leases.offer LANGUAGE plpgsql AS $$
DECLARE
    offer leases.offer;
    range record;
    address inet;
    candidate text;
    obstacle leases.obstacle;
    obstacles leases.obstacle[];
BEGIN
    offer.grade := 'free';
    FOR range IN
        SELECT r.first, r.last FROM leases.pool_ranges r WHERE r.list_id = list AND r.pool = pool_number ORDER BY r.first
    LOOP
        address := range.first;
        -- Addresses reopen only with the whole lab, so there is no free one to look for.
        IF NOT asker.overrides AND EXISTS (SELECT FROM leases.closure c WHERE c.singleton) THEN
            offer.grade := 'frozen';
            offer.key := leases.address_key(address);
            RETURN offer;
        END IF;
        LOOP
            candidate := leases.address_key(address);
            IF NOT candidate = ANY (taken) THEN
                -- Whatever holds an address, the pool is only short of it.
                SELECT least(o.grade, 'busy'), o.free_at, o.key INTO obstacle FROM leases.obstacles_at(candidate, asker) o
                ORDER BY o.grade DESC LIMIT 1;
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
            EXIT WHEN address = range.last;
            address := address + 1;
        END LOOP;
    END LOOP;

    SELECT o.* INTO obstacle FROM unnest(obstacles) o ORDER BY o.grade, o.free_at OFFSET wanted - 1 LIMIT 1;
    offer.grade := coalesce(obstacle.grade, 'impossible');
    offer.free_at := obstacle.free_at;
    offer.key := obstacle.key;
    offer.hint_keys := '{ip/}';
    offer.depends_on_asker := EXISTS (SELECT FROM unnest(obstacles) o WHERE o.grade = 'earmarked');
    RETURN offer;
END $$;
