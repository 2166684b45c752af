-- Serves the queue. Waiters for one list form a line, and a line is looked at only when something in its way has changed.

-- Lower goes first: maintenance that overrides, other maintenance, leases that yielded, and then production by priority.
-- Within each, the earlier ticket. A request with no ticket comes last among its kind.
CREATE OR REPLACE FUNCTION leases.rank_of(command jsonb, ticket bigint) RETURNS bigint LANGUAGE sql IMMUTABLE AS $$
    SELECT (
        CASE
            WHEN command ? 'override_reason' THEN 0
            WHEN command->>'purpose' = 'PURPOSE_MAINTENANCE' THEN 1
            WHEN command ? 'resumes' THEN 2
            ELSE 1003 - (command->'priority')::int
        END::bigint << 48
    ) + coalesce(ticket, (1::bigint << 48) - 1)
$$;

CREATE OR REPLACE FUNCTION leases.enqueue(list bigint, command jsonb, now timestamptz) RETURNS leases.waiters
LANGUAGE plpgsql AS $$
DECLARE
    number bigint := nextval('leases.tickets');
    waiter leases.waiters;
BEGIN
    INSERT INTO leases.waiters AS w (ticket, rank, caller, name, list_id, command, queued_at, deadline, resumes, in_line)
    VALUES (
        number, leases.rank_of(command, number), command->>'caller', command->>'waiter', list, command - 'list', now,
        now + leases.span(command->'timeout'), (command->>'resumes')::uuid, true
    ) RETURNING w.* INTO waiter;
    PERFORM leases.reline(list);
    RETURN waiter;
END $$;

CREATE OR REPLACE FUNCTION leases.dequeue(waiter leases.waiters) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM leases.step_aside(waiter);
    DELETE FROM leases.waiters w WHERE w.ticket = waiter.ticket;
END $$;

-- Takes a waiter out of its line, and has its stream come and ask why.
CREATE OR REPLACE FUNCTION leases.step_aside(waiter leases.waiters) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE leases.waiters w SET in_line = false WHERE w.ticket = waiter.ticket;
    PERFORM leases.reline(waiter.list_id);
    PERFORM pg_notify('bedkeeper_leases', 'waiter ' || waiter.ticket);
END $$;

-- After any change to who is in a line.
CREATE OR REPLACE FUNCTION leases.reline(list bigint) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    first bigint := (SELECT w.rank FROM leases.waiters w WHERE w.list_id = list AND w.in_line ORDER BY w.rank LIMIT 1);
    before bigint := (SELECT n.rank FROM leases.lines n WHERE n.list_id = list);
BEGIN
    INSERT INTO leases.lines (list_id, rank, stirred) VALUES (list, first, true)
    ON CONFLICT ON CONSTRAINT one_line_per_list DO UPDATE SET rank = first, stirred = true;
    -- Its earmarks no longer hold up those who are now ahead of it.
    IF before IS NOT NULL AND (first IS NULL OR first > before) THEN
        PERFORM leases.drop_hints(leases.earmarks_of(list));
    END IF;
END $$;

CREATE OR REPLACE FUNCTION leases.earmarks_of(list bigint) RETURNS text[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(SELECT e.key FROM leases.earmarks e WHERE e.list_id = list);
END $$;

CREATE OR REPLACE FUNCTION leases.set_earmarks(list bigint, keys text[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM leases.drop_hints(leases.earmarks_of(list));
    DELETE FROM leases.earmarks e WHERE e.list_id = list;
    INSERT INTO leases.earmarks (key, list_id) SELECT unnest(keys), list;
END $$;

-- For keys that have gone out of use, so that whoever waits for them can look for others.
CREATE OR REPLACE FUNCTION leases.stir_earmarkers(keys text[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE leases.lines n SET stirred = true
    WHERE n.list_id = ANY (ARRAY(SELECT e.list_id FROM leases.earmarks e WHERE e.key = ANY (keys)));
END $$;

CREATE OR REPLACE FUNCTION leases.serve_queue(now timestamptz) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    line leases.lines;
    served boolean := false;
BEGIN
    LOOP
        SELECT n.* INTO line FROM leases.lines n WHERE n.stirred ORDER BY n.rank NULLS FIRST LIMIT 1;
        EXIT WHEN NOT FOUND;
        served := true;
        IF line.rank IS NULL THEN
            DELETE FROM leases.lines n WHERE n.list_id = line.list_id;
        ELSE
            PERFORM leases.serve((SELECT w FROM leases.waiters w WHERE w.rank = line.rank), now);
        END IF;
    END LOOP;
    IF served THEN
        PERFORM leases.mark_hand_overs(now);
        UPDATE leases.counters SET queue_version = queue_version + 1 WHERE singleton;
    END IF;
END $$;

CREATE OR REPLACE FUNCTION leases.serve(waiter leases.waiters, now timestamptz) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    asker leases.asker := (waiter.rank, waiter.command ? 'override_reason');
    offer leases.offer := leases.best_offer(waiter.list_id, asker);
    term record;
    lease leases.leases;
    news text;
BEGIN
    IF offer.grade > 0 THEN
        UPDATE leases.lines n SET stirred = false, label = offer.label, obstacle = offer.key, pool = offer.pool
        WHERE n.list_id = waiter.list_id;
        PERFORM leases.earmark(waiter, offer, asker);
        RETURN;
    END IF;
    -- Each way on from here takes the waiter out of the line, which is then looked at again.
    PERFORM leases.set_earmarks(waiter.list_id, '{}');
    IF waiter.resumes IS NOT NULL THEN
        PERFORM leases.resume(waiter, now);
        RETURN;
    END IF;
    term := leases.term_of(offer.keys, waiter.command);
    IF term.refusal IS NULL THEN
        -- A waiter whose stream has just gone delays the next one no longer than it would have anyway.
        lease := leases.grant(
            offer, term.duration, waiter.command, coalesce(waiter.absent_at, leases.claim_by(now)), waiter.queued_at, now
        );
        waiter.offered := lease.lease_id;
        -- Spares its stream a query. A notification holds under 8,000 bytes.
        news := 'granted ' || waiter.ticket || ' ' || to_jsonb(lease);
        IF octet_length(news) < 8000 THEN
            PERFORM pg_notify('bedkeeper_leases', news);
        END IF;
    END IF;
    UPDATE leases.waiters w SET offered = waiter.offered, refusal = term.refusal WHERE w.ticket = waiter.ticket;
    PERFORM leases.step_aside(waiter);
END $$;

CREATE OR REPLACE FUNCTION leases.claim_by(now timestamptz) RETURNS timestamptz
LANGUAGE sql STABLE AS $$ SELECT now + interval '5 seconds' $$;

-- Earmarks stay where they are unless their keys have gone out of use. A waiter that always chased the nearest
-- alternative could be starved on all of them.
CREATE OR REPLACE FUNCTION leases.earmark(waiter leases.waiters, offer leases.offer, asker leases.asker) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    marked text[] := leases.earmarks_of(waiter.list_id);
    worst int := (SELECT max(o.grade) FROM unnest(marked) named, leases.obstacle_at(named, asker) o);
BEGIN
    -- A lease that yielded is owed these very keys, frozen or not.
    IF offer.grade >= 4 AND waiter.resumes IS NULL THEN
        IF cardinality(marked) > 0 THEN
            PERFORM leases.set_earmarks(waiter.list_id, '{}');
        END IF;
    ELSIF cardinality(marked) = 0 OR (worst >= 3 AND offer.grade < worst) THEN
        PERFORM leases.set_earmarks(waiter.list_id, offer.named);
    END IF;
END $$;
