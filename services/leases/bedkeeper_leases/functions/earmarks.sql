-- The first waiter of a line earmarks the keys that it expects to get, so that smaller requests cannot starve it.

CREATE FUNCTION leases.earmarks_of(list bigint) RETURNS text[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(SELECT e.key FROM leases.earmarks e WHERE e.list_id = list);
END $$;

CREATE FUNCTION leases.set_earmarks(list bigint, keys text[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM leases.drop_hints(leases.earmarks_of(list));
    DELETE FROM leases.earmarks e WHERE e.list_id = list;
    INSERT INTO leases.earmarks (key, list_id) SELECT unnest(keys), list;
END $$;

-- Earmarks stay where they are unless their keys have gone out of use. A waiter that always chased the nearest
-- alternative could be starved on all of them. One that does not fit before a reservation leaves the gap to others.
CREATE FUNCTION leases.earmark(waiter leases.waiters, offer leases.offer, asker leases.asker, now timestamptz) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    marked text[] := leases.earmarks_of(waiter.list_id);
    worst leases.grade := (leases.worst_obstacle(marked, asker)).grade;
BEGIN
    -- A lease that yielded is owed these very keys, frozen or not.
    IF (offer.grade >= 'frozen' AND waiter.resumes IS NULL) OR offer.grade = 'reserved' THEN
        IF cardinality(marked) > 0 THEN
            PERFORM leases.set_earmarks(waiter.list_id, '{}');
        END IF;
    ELSIF cardinality(marked) = 0 OR (worst >= 'unhealthy' AND offer.grade < worst)
        OR (leases.first_reserved(marked, asker)).key IS NOT NULL
    THEN
        IF (leases.first_reserved(offer.named_keys, asker)).key IS NULL THEN
            PERFORM leases.set_earmarks(waiter.list_id, offer.named_keys);
        ELSE
            PERFORM leases.set_earmarks(waiter.list_id, '{}');
            -- So that the line hears when the reservation has gone.
            offer.hint_keys := offer.named_keys;
            offer.depends_on_asker := true;
            PERFORM leases.set_hint(waiter.list_id, offer);
        END IF;
    END IF;
    IF asker.until IS NOT NULL THEN
        UPDATE leases.lines n
        SET fits_until = leases.gap_end(leases.earmarks_of(n.list_id), asker) - leases.time_between(now, asker.until) + interval '1 microsecond'
        WHERE n.list_id = waiter.list_id;
    END IF;
END $$;
