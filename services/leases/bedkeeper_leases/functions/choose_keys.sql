-- Chooses the keys for a request. An offer that is not 'free' says what is in the way.

CREATE FUNCTION leases.is_worse(one leases.offer, other leases.offer) RETURNS boolean LANGUAGE sql IMMUTABLE AS $$
    SELECT (one.grade, coalesce(one.free_at, 'infinity'), one.lacks_named_keys IS TRUE)
        > (other.grade, coalesce(other.free_at, 'infinity'), other.lacks_named_keys IS TRUE)
$$;

CREATE FUNCTION leases.offer_of_keys(keys text[], asker leases.asker) RETURNS leases.offer LANGUAGE plpgsql AS $$
DECLARE
    worst leases.obstacle := leases.worst_obstacle(keys, asker);
    offer leases.offer;
BEGIN
    offer.label := '';
    offer.keys := keys;
    offer.grade := worst.grade;
    offer.free_at := worst.free_at;
    offer.key := worst.key;
    RETURN offer;
END $$;

-- The first alternative that is wholly free or, with none, the one that comes free soonest. It is null if the time
-- slice has run out. The hints then let the next call go on from there. Alternatives with the skipped labels or pool
-- groups are left out, and if that is all of them the offer has no grade and an empty list of keys.
CREATE FUNCTION leases.best_offer(
    list bigint, asker leases.asker, now timestamptz, skipped_labels text[], skipped_pools jsonb[]
) RETURNS leases.offer LANGUAGE plpgsql AS $$
DECLARE
    alternative leases.alternatives;
    found_out record;
    pools leases.known_pools;
    offer leases.offer;
    best leases.offer;
    seen int[] := '{}';
    hint_is_true boolean;
    takes_unfit boolean := leases.takes_unfit_keys(asker.rank);
    -- Null for an asker who may pass some reservations, since hints of gaps could be too gloomy for them.
    until timestamptz := CASE WHEN NOT takes_unfit AND asker.reservation_id IS NULL THEN asker.until END;
BEGIN
    best.keys := '{}';
    LOOP
        SELECT a.* INTO alternative FROM leases.alternatives a
        WHERE a.list_id = list AND a.preference <> ALL (seen) AND a.label <> ALL (skipped_labels)
            AND (skipped_pools = '{}' OR leases.pool_groups(a.groups) <> ALL (skipped_pools))
            AND (a.gap_ends_at < until) IS NOT TRUE
        ORDER BY a.list_id, a.grade, a.free_at, a.lacks_named_keys, a.tier, a.last_use, a.preference LIMIT 1;
        EXIT WHEN NOT FOUND;
        IF alternative.grade = 'free' AND alternative.last_use IS NOT NULL AND leases.move_back_if_used(alternative) THEN
            IF leases.is_out_of_time(now) THEN
                RETURN NULL;
            END IF;
            CONTINUE;
        END IF;
        found_out := leases.offer_from(alternative, asker, '{}', pools);
        offer := found_out.offer;
        pools := found_out.pools;
        IF offer.grade = 'free' THEN
            RETURN offer;
        END IF;
        -- The hint is true for others, and this asker must not undo their search.
        offer.depends_on_asker := offer.depends_on_asker OR (takes_unfit AND alternative.grade IN ('cleaning', 'unhealthy'));
        hint_is_true := NOT offer.depends_on_asker AND (offer.grade, offer.free_at, offer.lacks_named_keys)
            IS NOT DISTINCT FROM (alternative.grade, alternative.free_at, alternative.lacks_named_keys);
        IF (hint_is_true OR offer.depends_on_asker) AND (best.grade IS NULL OR leases.is_worse(best, offer)) THEN
            best := offer;
        END IF;
        PERFORM leases.set_hint(list, offer);
        -- A hint may be too hopeful, but never too gloomy. So once the best hint proves true, no later one is better.
        EXIT WHEN hint_is_true;
        IF offer.grade = 'reserved' AND until IS NOT NULL THEN
            PERFORM leases.set_gap_hint(list, offer, asker);
            IF leases.is_out_of_time(now) THEN
                RETURN NULL;
            END IF;
        ELSIF offer.depends_on_asker THEN
            seen := seen || offer.preference;
        ELSIF leases.is_out_of_time(now) THEN
            RETURN NULL;
        END IF;
    END LOOP;
    -- With nothing nearer to being free, the offer is the one with the longest gap.
    IF until IS NOT NULL AND (best.grade < 'reserved') IS NOT TRUE THEN
        FOR alternative IN
            SELECT a.* FROM leases.alternatives a
            WHERE a.list_id = list AND a.gap_ends_at < until AND a.label <> ALL (skipped_labels)
                AND (skipped_pools = '{}' OR leases.pool_groups(a.groups) <> ALL (skipped_pools))
            ORDER BY a.list_id DESC, a.gap_ends_at DESC
        LOOP
            offer := (leases.offer_from(alternative, asker, '{}', pools)).offer;
            IF best.grade IS NULL OR NOT leases.is_worse(offer, best) THEN
                best := offer;
            END IF;
            EXIT WHEN offer.grade <= 'reserved';
            offer.depends_on_asker := true;
            PERFORM leases.set_hint(list, offer);
        END LOOP;
    END IF;
    -- For an asker who takes unfit keys, these hints may be too gloomy.
    IF takes_unfit THEN
        FOR alternative IN
            SELECT a.* FROM leases.alternatives a
            WHERE a.list_id = list AND a.grade IN ('cleaning', 'unhealthy') AND a.preference <> ALL (seen)
                AND a.label <> ALL (skipped_labels) AND leases.pool_groups(a.groups) <> ALL (skipped_pools)
        LOOP
            offer := (leases.offer_from(alternative, asker, '{}', pools)).offer;
            IF offer.grade = 'free' THEN
                RETURN offer;
            ELSIF leases.is_worse(best, offer) THEN
                best := offer;
            END IF;
            offer.depends_on_asker := true;
            PERFORM leases.set_hint(list, offer);
        END LOOP;
    END IF;
    RETURN best;
END $$;

-- Its pools give none of the `taken` keys.
CREATE FUNCTION leases.offer_from(
    alternative leases.alternatives, asker leases.asker, taken text[], INOUT pools leases.known_pools, OUT offer leases.offer
) LANGUAGE plpgsql AS $$
DECLARE
    part leases.offer;
    wanted jsonb;
    addresses text[];
    question text;
    lacks_named_keys boolean := false;
    is_pool_the_worst boolean := false;
BEGIN
    offer := ROW (alternative.preference, alternative.label, '{}', 'free', NULL, NULL, NULL, NULL, '{}', '{}', asker.overrides, NULL);
    FOR number IN 0 .. jsonb_array_length(alternative.groups) - 1 LOOP
        wanted := alternative.groups->number;
        IF wanted ? 'pool' THEN
            addresses := ARRAY(SELECT named FROM unnest(offer.keys || taken) named WHERE starts_with(named, 'ip/'));
            question := concat(wanted, addresses);
            part := pools.offers[array_position(pools.questions, question)];
            IF part.grade IS NULL THEN
                part := leases.offer_from_pool(
                    alternative.list_id, (wanted->'pool')::int, (wanted->'count')::int, addresses, asker
                );
                pools := ROW (pools.questions || question, pools.offers || part);
            END IF;
        ELSE
            part := leases.offer_from_options(wanted->'options', (wanted->'count')::int, asker);
            lacks_named_keys := lacks_named_keys OR part.grade > 'free';
            offer.named_keys := offer.named_keys || part.keys;
            offer.hint_keys := offer.hint_keys || part.hint_keys;
        END IF;
        offer.keys := offer.keys || part.keys;
        offer.depends_on_asker := offer.depends_on_asker OR part.depends_on_asker IS TRUE;
        IF leases.is_worse(part, offer) THEN
            offer.grade := part.grade;
            offer.free_at := part.free_at;
            offer.key := part.key;
            offer.pool := CASE WHEN part.grade <> 'frozen' THEN wanted->>'label' END;
            is_pool_the_worst := wanted ? 'pool';
        END IF;
    END LOOP;
    -- A bed that is held for longer than its pool is short gains nothing when an address comes free.
    IF is_pool_the_worst THEN
        offer.hint_keys := offer.hint_keys || 'ip/'::text;
    END IF;
    offer.lacks_named_keys := lacks_named_keys;
    IF lacks_named_keys AND offer.key IS NOT NULL THEN
        offer.pool := NULL;
    END IF;
    -- Nobody knows how long the waiter ahead will keep the key.
    IF offer.grade = 'earmarked' THEN
        offer.grade := 'busy';
    END IF;
END $$;

-- The first `wanted` free options or, with too few, those that come free soonest.
CREATE FUNCTION leases.offer_from_options(options jsonb, wanted int, asker leases.asker) RETURNS leases.offer
LANGUAGE plpgsql AS $$
DECLARE
    offer leases.offer;
    option leases.offer;
    in_use leases.offer[] := '{}';
    hint_keys text[] := '{}';
    has_unhealthy boolean := false;
BEGIN
    offer.grade := 'free';
    FOR number IN 0 .. jsonb_array_length(options) - 1 LOOP
        option := leases.offer_of_keys(ARRAY(SELECT jsonb_array_elements_text(options->number)), asker);
        IF option.grade > 'free' THEN
            in_use := array_append(in_use, option);
            hint_keys := array_append(hint_keys, option.key);
            offer.depends_on_asker := offer.depends_on_asker OR option.grade IN ('earmarked', 'reserved');
            has_unhealthy := has_unhealthy OR option.grade = 'unhealthy';
            CONTINUE;
        END IF;
        offer.keys := offer.keys || option.keys;
        wanted := wanted - 1;
        IF wanted = 0 THEN
            offer.depends_on_asker := false;
            RETURN offer;
        END IF;
    END LOOP;

    IF cardinality(in_use) > 1 THEN
        in_use := ARRAY(
            SELECT listed.each FROM (SELECT unnest(in_use) AS each, generate_subscripts(in_use, 1) AS number) listed
            ORDER BY (listed.each).grade, (listed.each).free_at, listed.number
        );
    END IF;
    FOREACH option IN ARRAY in_use[:wanted] LOOP
        offer.keys := offer.keys || option.keys;
    END LOOP;
    offer.grade := option.grade;
    offer.free_at := option.free_at;
    offer.key := option.key;
    offer.hint_keys := hint_keys;
    -- Maintenance could take an unhealthy option that was passed over.
    offer.depends_on_asker := offer.depends_on_asker OR (offer.grade < 'unhealthy' AND has_unhealthy);
    RETURN offer;
END $$;
