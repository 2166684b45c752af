-- One offer out of several alternatives of a list. They are chosen one by one, so combinations are never listed.

-- What a request for this list would get. Its grade is null if the time slice has run out.
CREATE FUNCTION leases.offer_of_list(list bigint, asker leases.asker, now timestamptz) RETURNS leases.offer
LANGUAGE plpgsql AS $$
DECLARE
    wanted int := (SELECT l.wanted FROM leases.lists l WHERE l.list_id = list);
    part leases.offer;
    parts leases.offer[] := '{}';
    labels text[] := '{}';
    keys text[] := '{}';
    is_free boolean := true;
BEGIN
    IF wanted = 1 THEN
        RETURN leases.best_offer(list, asker, now, '{}', '{}');
    END IF;
    FOR number IN 1 .. wanted LOOP
        -- Once one part is not free, the rest are chosen only to be earmarked, and addresses are never earmarked.
        part := leases.best_offer_beside(list, asker, now, labels, CASE WHEN is_free THEN keys ELSE '{}' END);
        IF part.grade IS NULL THEN
            RETURN NULL;
        END IF;
        parts := array_append(parts, part);
        labels := labels || part.label;
        keys := keys || part.keys;
        is_free := is_free AND part.grade = 'free';
    END LOOP;
    RETURN leases.joined(parts);
END $$;

-- The best offer with none of these labels, and none of the addresses among these keys.
CREATE FUNCTION leases.best_offer_beside(list bigint, asker leases.asker, now timestamptz, labels text[], taken text[])
RETURNS leases.offer LANGUAGE plpgsql AS $$
DECLARE
    offer leases.offer;
    alternative leases.alternatives;
    short_pools jsonb[] := '{}';
    best_short leases.offer;
BEGIN
    LOOP
        offer := leases.best_offer(list, asker, now, labels, short_pools);
        IF offer.keys IS NULL THEN
            RETURN NULL;
        END IF;
        EXIT WHEN offer.grade IS DISTINCT FROM 'free';
        IF offer.keys = offer.named_keys OR NOT offer.keys && taken THEN
            RETURN offer;
        END IF;
        SELECT a.* INTO alternative FROM leases.alternatives a WHERE a.list_id = list AND a.preference = offer.preference;
        offer := (leases.offer_from(alternative, asker, taken, NULL)).offer;
        IF offer.grade = 'free' THEN
            RETURN offer;
        END IF;
        -- It is short only beside the other parts, so that is no hint. The line is still to hear of a freed address.
        offer.depends_on_asker := true;
        PERFORM leases.set_hint(list, offer);
        short_pools := array_append(short_pools, leases.pool_groups(alternative.groups));
        IF best_short.grade IS NULL OR leases.is_worse(best_short, offer) THEN
            best_short := offer;
        END IF;
    END LOOP;
    RETURN CASE WHEN offer.grade IS NULL OR (best_short.grade IS NOT NULL AND leases.is_worse(offer, best_short))
        THEN best_short ELSE offer END;
END $$;

CREATE FUNCTION leases.pool_groups(groups jsonb) RETURNS jsonb
LANGUAGE sql IMMUTABLE AS $$ SELECT jsonb_path_query_array(groups, '$[*] ? (exists(@.pool))') $$;

-- It has the keys of all the parts, and the label and the obstacle of the worst, or of the first if all are free.
CREATE FUNCTION leases.joined(parts leases.offer[]) RETURNS leases.offer LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    whole leases.offer;
    part leases.offer;
    keys text[] := '{}';
    named_keys text[] := '{}';
    listed jsonb := '[]';
BEGIN
    FOR part IN SELECT p.* FROM unnest(parts) p ORDER BY p.preference LOOP
        IF whole.grade IS NULL OR leases.is_worse(part, whole) THEN
            whole := part;
        END IF;
        keys := keys || ARRAY(SELECT named FROM unnest(part.keys) named WHERE named <> ALL (keys));
        named_keys := named_keys || ARRAY(SELECT named FROM unnest(part.named_keys) named WHERE named <> ALL (named_keys));
        listed := listed || jsonb_build_object('label', part.label, 'keys', part.keys);
    END LOOP;
    whole.keys := keys;
    whole.named_keys := named_keys;
    whole.parts := listed;
    RETURN whole;
END $$;

-- For a lease, an offer or a reservation.
CREATE FUNCTION leases.labels_in(label text, parts jsonb) RETURNS text[] LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    IF parts IS NULL THEN
        RETURN ARRAY[label];
    END IF;
    RETURN ARRAY(SELECT part->>'label' FROM jsonb_array_elements(parts) part);
END $$;

CREATE FUNCTION leases.labels_of(lease leases.leases) RETURNS text[]
LANGUAGE sql IMMUTABLE AS $$ SELECT leases.labels_in(lease.label, lease.parts) $$;
