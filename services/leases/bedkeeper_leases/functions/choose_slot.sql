-- Chooses a reservation's keys: when it is made, and again when it starts.

-- It asks for a span ahead, so only bookings and reservations are in its way.
CREATE FUNCTION leases.asker_ahead(starts_at timestamptz, duration interval, cleanup interval) RETURNS leases.asker
LANGUAGE plpgsql STABLE AS $$
DECLARE
    asker leases.asker;
BEGIN
    asker.rank := leases.rank_in(leases.production_tier(0), NULL);
    asker.overrides := false;
    asker.starts_at := starts_at;
    asker.until := starts_at + duration;
    asker.cleanup := cleanup;
    RETURN asker;
END $$;

CREATE FUNCTION leases.cleanup_at(wanted text, cleanup interval) RETURNS interval LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN CASE WHEN EXISTS (SELECT FROM leases.conditions c WHERE c.key = wanted AND c.lab_host IS NOT NULL)
        THEN cleanup ELSE interval '0' END;
END $$;

-- The part of leases.obstacles_at that depends on the asker's times. Ahead, `free_at` is the next start worth trying.
CREATE FUNCTION leases.obstacles_in_span(wanted text, asker leases.asker) RETURNS SETOF leases.obstacle
LANGUAGE plpgsql STABLE ROWS 1 AS $$
DECLARE
    free_at timestamptz;
BEGIN
    IF asker.starts_at IS NULL THEN
        IF EXISTS (SELECT FROM leases.reservations_at(wanted, asker)) THEN
            RETURN NEXT ROW ('reserved', NULL, wanted)::leases.obstacle;
        END IF;
        RETURN;
    END IF;
    free_at := leases.cleanup_at(wanted, asker.cleanup) + greatest(
        (SELECT max(r.ends_at) FROM leases.reservations_at(wanted, asker) r),
        (SELECT max(l.expires_at) FROM leases.claimants(wanted) l WHERE l.term = 'TERM_BOOKING')
    );
    IF free_at > asker.starts_at THEN
        RETURN NEXT ROW ('booked', free_at, wanted)::leases.obstacle;
    END IF;
END $$;

-- As leases.offer_of_list, with no hints. If it is not free, it is the offer whose obstacle goes first.
CREATE FUNCTION leases.offer_ahead(list bigint, asker leases.asker) RETURNS leases.offer LANGUAGE plpgsql AS $$
DECLARE
    wanted int := (SELECT l.wanted FROM leases.lists l WHERE l.list_id = list);
    alternative leases.alternatives;
    found_out record;
    pools leases.known_pools;
    offer leases.offer;
    best leases.offer;
    parts leases.offer[] := '{}';
    labels text[] := '{}';
    taken text[] := '{}';
    -- Those that are free then, but not in order now, come last.
    doubtful int[];
    is_last_resort boolean;
    present leases.asker;
BEGIN
    present.rank := leases.rank_in(leases.production_tier(1000), 0);
    present.overrides := false;
    FOREACH is_last_resort IN ARRAY ARRAY[false, true] LOOP
        FOR alternative IN
            SELECT a.* FROM leases.alternatives a WHERE a.list_id = list AND (NOT is_last_resort OR a.preference = ANY (doubtful))
            ORDER BY a.tier, a.preference
        LOOP
            CONTINUE WHEN alternative.label = ANY (labels);
            found_out := leases.offer_from(alternative, asker, taken, pools);
            offer := found_out.offer;
            pools := found_out.pools;
            IF offer.grade > 'free' THEN
                IF best.grade IS NULL OR leases.is_worse(best, offer) THEN
                    best := offer;
                END IF;
            ELSIF NOT is_last_resort AND (leases.worst_obstacle(offer.named_keys, present)).grade >= 'busy' THEN
                doubtful := array_append(doubtful, offer.preference);
            ELSIF wanted = 1 THEN
                RETURN offer;
            ELSE
                parts := array_append(parts, offer);
                labels := labels || offer.label;
                taken := taken || offer.keys;
                IF cardinality(parts) = wanted THEN
                    RETURN leases.joined(parts);
                END IF;
            END IF;
        END LOOP;
    END LOOP;
    RETURN best;
END $$;

-- The offer for leases.reserve, or what that would answer. It takes no lock, so a long search holds up nobody.
CREATE FUNCTION leases.plan_reservation(arguments jsonb, caller text) RETURNS jsonb LANGUAGE plpgsql SET jit = off AS $$
DECLARE
    command leases.reserve_command := leases.parsed(NULL::leases.reserve_command, arguments);
    request leases.acquire_command := leases.parsed(NULL::leases.acquire_command, command.request);
    now timestamptz := clock_timestamp();
    answer jsonb := leases.unless_reservable(command, caller, now);
    list bigint := leases.list_of(request, caller);
    duration interval := leases.duration_of(request, leases.likely_terms(request, list));
    asker leases.asker := leases.asker_ahead(command.starts_at, duration, command.cleanup);
    offer leases.offer;
    later leases.offer;
    earliest timestamptz;
BEGIN
    IF answer IS NOT NULL THEN
        RETURN answer;
    END IF;
    offer := leases.offer_ahead(list, asker);
    IF offer.grade IS NULL THEN
        RETURN leases.refusal('REASON_ALTERNATIVES_UNKNOWN');
    ELSIF offer.grade = 'free' THEN
        RETURN jsonb_build_object('offer', jsonb_build_object(
            'label', offer.label, 'keys', offer.keys, 'parts', offer.parts,
            'duration', extract(epoch FROM least(duration, leases.duration_of(request, leases.terms_for(offer.keys))))
        ));
    END IF;
    later := offer;
    WHILE later.grade = 'booked' AND later.free_at <= now + command.horizon AND clock_timestamp() < now + interval '5 seconds' LOOP
        earliest := date_trunc('second', later.free_at + interval '999999 microseconds');
        later := leases.offer_ahead(list, leases.asker_ahead(earliest, duration, command.cleanup));
    END LOOP;
    RETURN coalesce(
        -- What is in the way may be another try of this very request.
        leases.unless_reservable(command, caller, now),
        leases.unless_within(request, leases.terms_for(offer.keys)),
        leases.unless_allowed(caller, request.is_admin, offer.keys),
        leases.slot_taken(offer, CASE later.grade WHEN 'free' THEN earliest END, later.label)
    );
END $$;

CREATE FUNCTION leases.slot_taken(offer leases.offer, earliest_start timestamptz, earliest_label text) RETURNS jsonb
LANGUAGE sql STABLE AS $$
    SELECT leases.refusal(
        CASE WHEN offer.pool IS NULL THEN 'REASON_LEASE_UNAVAILABLE' ELSE 'REASON_ADDRESSES_EXHAUSTED' END,
        jsonb_build_object(
            'label', offer.label, 'pool', offer.pool, 'key', offer.key, 'free_at', offer.free_at,
            'earliest_start', earliest_start, 'earliest_label', earliest_label
        )
    )
$$;

-- The list's alternatives with the reserved labels, filled with the reserved keys where those still fit them. Its grade
-- is null unless all are free.
CREATE FUNCTION leases.offer_as_reserved(list bigint, asker leases.asker) RETURNS leases.offer LANGUAGE plpgsql AS $$
DECLARE
    reservation leases.reservations := leases.find_reservation(asker.reservation_id);
    reserved record;
    alternative leases.alternatives;
    offer leases.offer;
    parts leases.offer[] := '{}';
    taken text[] := reservation.keys;
BEGIN
    FOR reserved IN
        SELECT p.label, p.keys FROM jsonb_to_recordset(
            coalesce(reservation.parts, jsonb_build_array(jsonb_build_object('label', reservation.label, 'keys', reservation.keys)))
        ) AS p (label text, keys text[])
    LOOP
        offer := NULL;
        FOR alternative IN
            SELECT a.* FROM leases.alternatives a WHERE a.list_id = list AND lower(a.label) = lower(reserved.label)
            ORDER BY a.preference
        LOOP
            alternative.groups := leases.groups_preferring(alternative, reserved.keys, asker);
            offer := (leases.offer_from(alternative, asker, taken, NULL)).offer;
            EXIT WHEN offer.grade = 'free';
        END LOOP;
        IF offer.grade IS DISTINCT FROM 'free' THEN
            RETURN NULL;
        END IF;
        parts := array_append(parts, offer);
        taken := taken || offer.keys;
    END LOOP;
    RETURN CASE WHEN reservation.parts IS NULL THEN offer ELSE leases.joined(parts) END;
END $$;

-- Options among the keys go first. A pool gives way to the addresses among them, if enough are in it and free.
CREATE FUNCTION leases.groups_preferring(alternative leases.alternatives, keys text[], asker leases.asker) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
    groups jsonb := '[]';
    wanted jsonb;
    addresses text[];
BEGIN
    FOR wanted IN SELECT jsonb_array_elements(alternative.groups) LOOP
        IF wanted ? 'options' THEN
            wanted := wanted || jsonb_build_object('options', ARRAY(
                SELECT o.option FROM jsonb_array_elements(wanted->'options') WITH ORDINALITY AS o (option, number)
                ORDER BY o.option <@ to_jsonb(keys) DESC, o.number
            ));
        ELSE
            addresses := ARRAY(
                SELECT named FROM unnest(keys) named, leases.address_in(named) address
                WHERE (leases.worst_obstacle(ARRAY[named], asker)).grade = 'free' AND EXISTS (
                    SELECT FROM leases.pool_ranges r
                    WHERE r.list_id = alternative.list_id AND r.pool = (wanted->'pool')::int AND address BETWEEN r.first AND r.last
                        AND leases.address_key(r.network, address) = named
                )
                LIMIT (wanted->'count')::int
            );
            IF cardinality(addresses) = (wanted->'count')::int THEN
                wanted := jsonb_build_object('count', 1, 'options', jsonb_build_array(addresses));
                keys := ARRAY(SELECT named FROM unnest(keys) named WHERE named <> ALL (addresses));
            END IF;
        END IF;
        groups := groups || wanted;
    END LOOP;
    RETURN groups;
END $$;
