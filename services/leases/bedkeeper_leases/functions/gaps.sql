-- How requests, waiters and leases keep to the gaps between reservations.

-- The reservations of a key that begin before the asker is done with it.
CREATE FUNCTION leases.reservations_at(wanted text, asker leases.asker) RETURNS SETOF leases.reserved_keys
LANGUAGE sql STABLE AS $$
    SELECT r.* FROM leases.reserved_keys r
    WHERE r.key = wanted AND r.needed_from < asker.until AND r.reservation_id IS DISTINCT FROM asker.reservation_id
        AND NOT (asker.rank <= leases.rank_in(leases.maintenance_tier(), NULL) AND leases.is_stuck(r.reservation_id))
$$;

-- Such a reservation does not keep maintenance out, since that may be what it needs in order to start.
CREATE FUNCTION leases.is_stuck(id uuid) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT r.late_reason IS NOT NULL OR EXISTS (SELECT FROM leases.keys k WHERE k.key = ANY (r.keys) AND k.fitness = 'unhealthy')
        FROM leases.reservations r WHERE r.reservation_id = id
    );
END $$;

-- The first of them on any of these keys. Its fields are null if there is none.
CREATE FUNCTION leases.first_reserved(keys text[], asker leases.asker) RETURNS leases.reserved_keys LANGUAGE plpgsql STABLE AS $$
DECLARE
    first leases.reserved_keys;
BEGIN
    IF asker.until IS NOT NULL THEN
        SELECT r.* INTO first
        FROM unnest(keys) named, LATERAL (SELECT n.* FROM leases.reservations_at(named, asker) n ORDER BY n.needed_from LIMIT 1) r
        ORDER BY r.needed_from LIMIT 1;
    END IF;
    RETURN first;
END $$;

-- When the next reservation needs any of these keys, however far off that is. Null if none does, or the asker overrides.
CREATE FUNCTION leases.gap_end(keys text[], asker leases.asker) RETURNS timestamptz LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF asker.overrides OR starts_with(keys[1], 'lock/') THEN
        RETURN NULL;
    END IF;
    asker.until := 'infinity';
    RETURN (leases.first_reserved(keys, asker)).needed_from;
END $$;

CREATE FUNCTION leases.asker_of_lease(lease leases.leases) RETURNS leases.asker LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    request leases.acquire_command;
BEGIN
    request.purpose := lease.purpose;
    request.priority := 0;
    request.override_reason := CASE WHEN lease.overrides THEN '' END;
    RETURN leases.asker_of(request, leases.rank_of(request, NULL));
END $$;

-- In seconds. A plain subtraction gives days, which stretch when the session's time zone changes its clocks.
CREATE FUNCTION leases.time_between(first timestamptz, last timestamptz) RETURNS interval
LANGUAGE sql IMMUTABLE AS $$ SELECT make_interval(secs => extract(epoch FROM last - first)) $$;

-- The gap that a request needs. A heartbeat is refused in the last TTL of a gap, so that one is of no use.
CREATE FUNCTION leases.span_of(request leases.acquire_command, terms leases.terms) RETURNS interval LANGUAGE sql IMMUTABLE AS $$
    SELECT leases.duration_of(request, terms) + CASE request.term
        WHEN 'TERM_HEARTBEAT' THEN greatest(leases.duration_of(request, terms), request.needed_for) ELSE interval '0'
    END
$$;

-- Those of its first alternative stand for all while keys are chosen. leases.grant checks by the true ones.
CREATE FUNCTION leases.likely_terms(request leases.acquire_command, list bigint) RETURNS leases.terms LANGUAGE plpgsql AS $$
BEGIN
    RETURN leases.terms_for(coalesce(request.keys, ARRAY(
        SELECT jsonb_array_elements_text(a.groups->0->'options'->0) FROM leases.alternatives a
        WHERE a.list_id = list AND a.preference = 1
    )));
END $$;

-- What a request would get now. The offer's grade is null if the time slice has run out.
CREATE FUNCTION leases.offer_for(
    request leases.acquire_command, list bigint, INOUT asker leases.asker, now timestamptz, OUT offer leases.offer
) LANGUAGE plpgsql AS $$
DECLARE
    terms leases.terms;
    roomy leases.asker := asker;
BEGIN
    -- A lease that has yielded asks with no term: its time was settled when it was granted.
    IF request.term IS NOT NULL AND NOT asker.overrides AND starts_with(request.keys[1], 'lock/') IS NOT TRUE THEN
        IF (SELECT r.ends_at FROM leases.reservations r WHERE r.state = 'RESERVATION_STATE_PENDING' ORDER BY r.ends_at LIMIT 1) IS NOT NULL THEN
            IF request.duration IS NULL OR request.term = 'TERM_HEARTBEAT' THEN
                terms := leases.likely_terms(request, list);
            END IF;
            asker.until := now + leases.span_of(request, terms);
            roomy.until := CASE request.term WHEN 'TERM_HEARTBEAT' THEN asker.until + terms.usual END;
        END IF;
    END IF;
    IF list IS NULL THEN
        offer := leases.offer_of_keys(request.keys, asker);
        RETURN;
    ELSIF request.reservation_id IS NOT NULL THEN
        offer := leases.offer_as_reserved(list, asker);
    -- Nobody knows how long a heartbeat lease will last, so it prefers keys with no reservation near.
    ELSIF roomy.until IS NOT NULL THEN
        offer := leases.offer_of_list(list, roomy, now);
        IF offer.grade IS NULL THEN
            RETURN;
        END IF;
    END IF;
    IF offer.grade IS DISTINCT FROM 'free' THEN
        offer := leases.offer_of_list(list, asker, now);
    END IF;
END $$;

-- For an alternative whose offer is 'reserved'. That stays true for whoever needs it as long, until a hint key changes.
CREATE FUNCTION leases.set_gap_hint(list bigint, offer leases.offer, asker leases.asker) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE leases.alternatives a
    SET gap_ends_at = coalesce(
        (
            SELECT max((leases.first_reserved(ARRAY[named], asker)).needed_from) FROM unnest(offer.hint_keys) named
            WHERE 'ip/' <> ALL (offer.hint_keys)
        ),
        asker.until - interval '1 microsecond'
    )
    WHERE a.list_id = list AND a.preference = offer.preference;
END $$;

-- What a refusal says of the reservation that is first in the way of these keys.
CREATE FUNCTION leases.gap_facts(keys text[], asker leases.asker, since timestamptz) RETURNS jsonb LANGUAGE plpgsql STABLE AS $$
DECLARE
    first leases.reserved_keys := leases.first_reserved(keys, asker);
BEGIN
    RETURN jsonb_build_object(
        'reserved_key', first.key, 'reservation', leases.shown_reservation(first.reservation_id) - '{keys,parts}'::text[],
        'could_have', extract(epoch FROM first.needed_from - since)
    );
END $$;

-- The reservation that the asker would run into if it asked again when the offer comes free. Null if there is none.
CREATE FUNCTION leases.gap_once_free(offer leases.offer, asker leases.asker, now timestamptz) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
BEGIN
    asker.until := offer.free_at + leases.time_between(now, asker.until);
    IF (leases.first_reserved(offer.keys, asker)).key IS NULL THEN
        RETURN NULL;
    END IF;
    RETURN leases.gap_facts(offer.keys, asker, offer.free_at);
END $$;

-- It promises the gap only where nothing else is in the way.
CREATE FUNCTION leases.too_long(offer leases.offer, request leases.acquire_command, asker leases.asker, now timestamptz)
RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    terms leases.terms := leases.terms_for(offer.keys);
    facts jsonb := leases.gap_facts(
        array_append(offer.keys, offer.key), asker,
        now + CASE request.term WHEN 'TERM_HEARTBEAT' THEN leases.duration_of(request, terms) ELSE interval '0' END
    );
BEGIN
    asker.until := NULL;
    IF (leases.worst_obstacle(offer.keys, asker)).grade > 'free' THEN
        facts := facts - 'could_have';
    END IF;
    RETURN leases.refusal('REASON_LEASE_UNAVAILABLE', facts || jsonb_build_object('label', offer.label, 'grade', 'reserved'));
END $$;

-- Null if the lease may last until then.
CREATE FUNCTION leases.unless_gap_until(lease leases.leases, until timestamptz) RETURNS jsonb LANGUAGE plpgsql STABLE AS $$
DECLARE
    asker leases.asker := leases.asker_of_lease(lease);
BEGIN
    IF (leases.gap_end(lease.keys, asker) < until) IS NOT TRUE THEN
        RETURN NULL;
    END IF;
    asker.until := until;
    RETURN leases.refusal(
        'REASON_LEASE_UNAVAILABLE',
        leases.gap_facts(lease.keys, asker, lease.expires_at) || jsonb_build_object('label', lease.label, 'is_extension', true)
    );
END $$;

-- The first of a line may be too long for a gap that would do for one behind it. True if the line needs another look.
CREATE FUNCTION leases.serve_shorter(first leases.waiters, until timestamptz, now timestamptz) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    waiter leases.waiters;
    request leases.acquire_command := jsonb_populate_record(NULL::leases.acquire_command, first.request);
    terms leases.terms := leases.likely_terms(request, first.list_id);
    offer leases.offer;
BEGIN
    FOR waiter IN
        SELECT (w.whole).* FROM (
            SELECT DISTINCT ON (w.request->'term', w.request->'duration', w.request->'needed_for') w.rank, w AS whole
            FROM leases.waiters w WHERE w.list_id = first.list_id AND w.in_line AND w.over_quota IS NULL AND w.rank > first.rank
                AND (w.request->'term', w.request->'duration', w.request->'needed_for')
                    IS DISTINCT FROM (first.request->'term', first.request->'duration', first.request->'needed_for')
            ORDER BY w.request->'term', w.request->'duration', w.request->'needed_for', w.rank
        ) w ORDER BY w.rank
    LOOP
        request := jsonb_populate_record(NULL::leases.acquire_command, waiter.request);
        CONTINUE WHEN now + leases.span_of(request, terms) >= until;
        until := now + leases.span_of(request, terms);
        offer := (leases.offer_for(request, first.list_id, leases.asker_of(request, waiter.rank), now)).offer;
        IF offer.grade = 'free' THEN
            IF NOT leases.pass_over(waiter, offer, request, now) THEN
                PERFORM leases.grant_to_waiter(waiter, request, offer, now);
            END IF;
        END IF;
        IF offer.grade IS NULL OR offer.grade = 'free' THEN
            RETURN true;
        END IF;
    END LOOP;
    RETURN false;
END $$;

-- For keys whose reservation has gone. One that was made after a heartbeat lease's grant never stops that lease.
CREATE FUNCTION leases.put_off_ends(keys text[], now timestamptz) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    lease leases.leases;
    next timestamptz;
BEGIN
    FOR lease IN
        SELECT DISTINCT ON (l.lease_id) l.* FROM unnest(keys) named, leases.claimants(named) l WHERE l.must_end_by IS NOT NULL
    LOOP
        SELECT min(k.needed_from) INTO next FROM leases.reserved_keys k JOIN leases.reservations r USING (reservation_id)
        WHERE k.key = ANY (lease.keys) AND r.serial <= lease.serial;
        CONTINUE WHEN next <= lease.must_end_by;
        lease.must_end_by := next;
        PERFORM leases.save(lease, 'EVENT_KIND_EXTENDED', 'service:leases', 'the reservation that it had to end for has gone', now);
    END LOOP;
END $$;
