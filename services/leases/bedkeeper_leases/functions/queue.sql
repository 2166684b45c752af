-- Serves the queue. The waiters for one list form a line. Only the first of a line is looked at, and only when
-- something in its way has changed.

-- Lower goes first. Within a tier the earlier ticket goes first, and a request with no ticket comes last.
CREATE FUNCTION leases.rank_in(tier int, ticket bigint) RETURNS bigint LANGUAGE sql IMMUTABLE AS $$
    SELECT (tier::bigint << 48) + coalesce(ticket, (1::bigint << 48) - 1)
$$;

CREATE FUNCTION leases.override_tier() RETURNS int LANGUAGE sql IMMUTABLE AS 'SELECT 0';
CREATE FUNCTION leases.maintenance_tier() RETURNS int LANGUAGE sql IMMUTABLE AS 'SELECT 1';
CREATE FUNCTION leases.yielded_tier() RETURNS int LANGUAGE sql IMMUTABLE AS 'SELECT 2';
CREATE FUNCTION leases.production_tier(priority int) RETURNS int LANGUAGE sql IMMUTABLE AS 'SELECT 1003 - priority';

CREATE FUNCTION leases.rank_of(request leases.acquire_command, ticket bigint) RETURNS bigint LANGUAGE sql IMMUTABLE AS $$
    SELECT leases.rank_in(
        CASE
            WHEN request.override_reason IS NOT NULL THEN leases.override_tier()
            WHEN request.purpose = 'PURPOSE_MAINTENANCE' THEN leases.maintenance_tier()
            ELSE leases.production_tier(request.priority)
        END,
        ticket
    )
$$;

CREATE FUNCTION leases.asker_of(request leases.acquire_command, rank bigint) RETURNS leases.asker
LANGUAGE sql IMMUTABLE AS $$
    SELECT ROW (rank, request.override_reason IS NOT NULL, NULL, request.reservation_id, NULL, NULL)::leases.asker
$$;

-- `resumes` is the lease that has yielded, if the waiter stands for one.
CREATE FUNCTION leases.enqueue(
    list bigint, name text, request leases.acquire_command, sender leases.sender, deadline timestamptz, resumes uuid,
    now timestamptz
) RETURNS leases.waiters LANGUAGE plpgsql AS $$
DECLARE
    number bigint := nextval('leases.tickets');
    waiter leases.waiters;
BEGIN
    INSERT INTO leases.waiters AS w (
        ticket, rank, caller, name, list_id, request, sender, queued_at, deadline, resumes, in_line
    ) VALUES (
        number,
        CASE WHEN resumes IS NULL THEN leases.rank_of(request, number) ELSE leases.rank_in(leases.yielded_tier(), number) END,
        sender.caller, name, list, to_jsonb(request) - 'list', to_jsonb(sender), now, deadline, resumes, true
    ) RETURNING w.* INTO waiter;
    PERFORM leases.update_line(list);
    RETURN waiter;
END $$;

CREATE FUNCTION leases.dequeue(waiter leases.waiters) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM leases.take_out_of_line(waiter);
    DELETE FROM leases.waiters w WHERE w.ticket = waiter.ticket;
END $$;

-- The waiter keeps its rank. Its stream is woken, and asks why.
CREATE FUNCTION leases.take_out_of_line(waiter leases.waiters) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE leases.waiters w SET in_line = false WHERE w.ticket = waiter.ticket;
    PERFORM leases.update_line(waiter.list_id);
    PERFORM pg_notify('bedkeeper_leases', 'waiter ' || waiter.ticket);
END $$;

-- After any change to who is in a line.
CREATE FUNCTION leases.update_line(list bigint) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    first bigint := (
        SELECT w.rank FROM leases.waiters w WHERE w.list_id = list AND w.in_line AND w.over_quota IS NULL ORDER BY w.rank LIMIT 1
    );
    before bigint := (SELECT n.rank FROM leases.lines n WHERE n.list_id = list);
BEGIN
    INSERT INTO leases.lines (list_id, rank, needs_review) VALUES (list, first, true)
    ON CONFLICT ON CONSTRAINT one_line_per_list DO UPDATE SET rank = first, needs_review = true;
    -- Its earmarks no longer hold up those who are now ahead of it.
    IF before IS NOT NULL AND (first IS NULL OR first > before) THEN
        PERFORM leases.drop_hints(leases.earmarks_of(list));
    END IF;
END $$;

-- For keys that have gone out of use, so that whoever waits for them can look for others.
CREATE FUNCTION leases.review_lines_waiting_for(keys text[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE leases.lines n SET needs_review = true
    WHERE n.list_id = ANY (ARRAY(SELECT e.list_id FROM leases.earmarks e WHERE e.key = ANY (keys)));
END $$;

-- It follows each command, so that a key passes to its waiter with no free gap. False if the time slice ran out first.
CREATE FUNCTION leases.serve_queue(now timestamptz) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    freed text;
    list bigint;
    first bigint;
    has_worked boolean := false;
BEGIN
    LOOP
        SELECT (SELECT f.key FROM leases.freed_keys f WHERE f.has_hints ORDER BY f.key LIMIT 1), n.list_id, n.rank INTO freed, list, first
        FROM (SELECT) always LEFT JOIN (
            SELECT n.list_id, n.rank FROM leases.lines n WHERE n.needs_review ORDER BY n.rank NULLS FIRST LIMIT 1
        ) n ON true;
        EXIT WHEN freed IS NULL AND list IS NULL;
        IF has_worked AND leases.is_out_of_time(now) THEN
            RETURN false;
        ELSIF freed IS NOT NULL THEN
            PERFORM leases.drop_some_hints(freed);
        ELSIF first IS NULL THEN
            DELETE FROM leases.lines n WHERE n.list_id = list;
        ELSE
            PERFORM leases.serve((SELECT w FROM leases.waiters w WHERE w.rank = first), now);
        END IF;
        has_worked := true;
    END LOOP;
    IF has_worked THEN
        DELETE FROM leases.freed_keys f WHERE f.key >= '';
        PERFORM leases.request_hand_overs(now);
        UPDATE leases.counters SET queue_version = queue_version + 1 WHERE singleton;
    END IF;
    RETURN true;
END $$;

-- Whether an earlier call of leases.serve_queue ran out of time.
CREATE FUNCTION leases.has_backlog() RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT min(f.key) FROM leases.freed_keys f) IS NOT NULL
        OR (SELECT true FROM leases.lines n WHERE n.needs_review ORDER BY n.rank NULLS FIRST LIMIT 1) IS NOT NULL;
END $$;

-- A backlog holds up only a request that it may concern: one for keys that a waiter may be about to get, or one that
-- would be refused by hints that may be out of date.
CREATE FUNCTION leases.must_follow_backlog(offer leases.offer) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF offer.grade > 'free' THEN
        RETURN leases.has_backlog();
    END IF;
    RETURN EXISTS (SELECT FROM leases.freed_keys f WHERE f.key = ANY (leases.with_any_address(offer.keys) || ''::text));
END $$;

CREATE FUNCTION leases.serve(waiter leases.waiters, now timestamptz) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    request leases.acquire_command := jsonb_populate_record(NULL::leases.acquire_command, waiter.request);
    found_out record := leases.offer_for(request, waiter.list_id, leases.asker_of(request, waiter.rank), now);
    asker leases.asker := found_out.asker;
    offer leases.offer := found_out.offer;
BEGIN
    IF offer.grade IS NULL THEN
        RETURN;
    ELSIF leases.pass_over(waiter, offer, request, now) THEN
        PERFORM leases.set_earmarks(waiter.list_id, '{}');
        RETURN;
    ELSIF offer.grade > 'free' THEN
        UPDATE leases.lines n SET needs_review = false, label = offer.label, obstacle = offer.key, pool = offer.pool,
            is_too_long = offer.grade = 'reserved'
        WHERE n.list_id = waiter.list_id;
        PERFORM leases.earmark(waiter, offer, asker, now);
        IF asker.until IS NOT NULL AND leases.serve_shorter(waiter, asker.until, now) THEN
            UPDATE leases.lines n SET needs_review = true WHERE n.list_id = waiter.list_id;
        END IF;
        RETURN;
    END IF;
    -- Each way on from here takes the waiter out of the line, which is then looked at again.
    PERFORM leases.set_earmarks(waiter.list_id, '{}');
    IF waiter.resumes IS NOT NULL THEN
        PERFORM leases.resume(waiter, now);
    ELSE
        PERFORM leases.grant_to_waiter(waiter, request, offer, now);
    END IF;
END $$;

CREATE FUNCTION leases.grant_to_waiter(waiter leases.waiters, request leases.acquire_command, offer leases.offer, now timestamptz)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    answer jsonb;
    news text;
BEGIN
    -- A waiter whose stream has just gone delays the next one no longer than it would have anyway.
    answer := leases.grant(
        offer, request, waiter.caller, waiter.sender->>'acted_by',
        coalesce(waiter.absent_at, leases.back_by(waiter, now), leases.confirm_deadline(now)), waiter.queued_at, now
    );
    -- This spares its stream a query. A notification holds under 8,000 bytes.
    news := 'granted ' || waiter.ticket || ' ' || (answer->'lease');
    IF octet_length(news) < 8000 THEN
        PERFORM pg_notify('bedkeeper_leases', news);
    END IF;
    UPDATE leases.waiters w
    SET offered = (answer->'lease'->>'lease_id')::uuid, refusal = CASE WHEN answer ? 'refused' THEN answer END
    WHERE w.ticket = waiter.ticket;
    PERFORM leases.take_out_of_line(waiter);
END $$;

-- For a grant after a wait, or at a reservation's start.
CREATE FUNCTION leases.confirm_deadline(now timestamptz) RETURNS timestamptz
LANGUAGE sql STABLE AS $$ SELECT now + interval '5 seconds' $$;

-- The whole queue in one snapshot.
CREATE FUNCTION leases.queue() RETURNS jsonb LANGUAGE plpgsql STABLE SET jit = off AS $$
BEGIN
    RETURN jsonb_build_object(
        'waiters', ARRAY(
            SELECT jsonb_build_object(
                'ticket', w.ticket, 'rank', w.rank, 'list_id', w.list_id, 'caller', w.caller, 'queued_at', w.queued_at,
                'deadline', w.deadline, 'resumes', w.resumes, 'purpose', w.request->'purpose',
                'priority', w.request->'priority', 'note', w.request->'note', 'over_quota', w.over_quota
            )
            FROM leases.waiters w WHERE w.in_line ORDER BY w.rank
        ),
        'lines', ARRAY(
            SELECT jsonb_build_object(
                'list_id', n.list_id, 'label', n.label, 'pool', n.pool, 'state', leases.key_state(n.obstacle),
                'is_too_long', n.is_too_long,
                'earmarks', leases.earmarks_of(n.list_id),
                'unhealthy', (
                    SELECT leases.unhealthy_in(n.list_id) FROM leases.keys k WHERE k.key = n.obstacle AND k.fitness = 'unhealthy'
                )
            )
            FROM leases.lines n
        ),
        'yielding', ARRAY(SELECT to_jsonb(l) FROM leases.leases l WHERE l.yield_by IS NOT NULL)
    );
END $$;
