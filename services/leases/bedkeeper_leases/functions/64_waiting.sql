-- A waiter's stream: joining the queue, asking for news, and going away.

-- Safe to repeat. An answer with "ticket" is not final, so it is not remembered under the request id.
CREATE OR REPLACE FUNCTION leases.wait(command jsonb, now timestamptz) RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    list bigint := leases.list_of(command);
    waiter leases.waiters;
    answer jsonb;
BEGIN
    IF list IS NULL THEN
        RETURN leases.refusal('REASON_ALTERNATIVES_UNKNOWN');
    END IF;
    SELECT w.* INTO waiter FROM leases.waiters w
    WHERE w.caller = wait.command->>'caller' AND w.name = wait.command->>'waiter';
    -- Long after its deadline, the same id is a new try and not a reconnection.
    IF waiter.offered IS NULL AND waiter.deadline < now - interval '30 seconds' AND NOT command ? 'rejoins' THEN
        PERFORM leases.dequeue(waiter);
        waiter := NULL;
    END IF;

    IF waiter.ticket IS NULL AND command ? 'rejoins' THEN
        RETURN coalesce(
            (SELECT leases.answer(l) FROM leases.leases l WHERE l.run_id = command->>'run_id' AND l.confirm_by IS NULL),
            leases.refusal('REASON_LEASE_UNAVAILABLE', '{"withdrawn": true}')
        );
    ELSIF waiter.ticket IS NULL THEN
        answer := leases.acquire(command, now);
        IF NOT leases.waiting_helps(answer, command) THEN
            RETURN answer;
        END IF;
        waiter := leases.enqueue(list, command, now);
    ELSIF waiter.command->'digest' <> command->'digest' OR waiter.rank <> leases.rank_of(command, waiter.ticket) THEN
        RETURN leases.refusal('REASON_REQUEST_ID_REUSED');
    ELSIF waiter.offered IS NULL AND (waiter.refusal IS NOT NULL OR waiter.deadline <= now) THEN
        PERFORM leases.dequeue(waiter);
        PERFORM leases.serve_queue(now);
        RETURN coalesce(waiter.refusal, leases.acquire(command, now))
            || jsonb_build_object('waited', extract(epoch FROM waiter.deadline - waiter.queued_at));
    END IF;
    RETURN leases.attach(waiter, list, command, now);
END $$;

CREATE OR REPLACE FUNCTION leases.waiting_helps(answer jsonb, command jsonb) RETURNS boolean LANGUAGE sql IMMUTABLE AS $$
    SELECT coalesce(
        (answer->'grade')::int IN (1, 2) OR ((answer->'grade')::int = 4 AND command->>'purpose' = 'PURPOSE_PRODUCTION'),
        false
    )
$$;

CREATE OR REPLACE FUNCTION leases.attach(waiter leases.waiters, list bigint, asked jsonb, now timestamptz) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
    lease leases.leases;
BEGIN
    IF waiter.offered IS NULL THEN
        -- A run's list changes with the manifest, and the run keeps its place.
        UPDATE leases.waiters w
        SET in_line = true, absent_at = NULL, replica = (asked->>'replica')::uuid, stream = (asked->>'stream')::uuid,
            list_id = list, command = asked - 'list'
        WHERE w.ticket = waiter.ticket;
        -- So that its waiters are passed over even if this replica dies before its first pulse.
        INSERT INTO leases.replicas VALUES ((asked->>'replica')::uuid, now, now) ON CONFLICT DO NOTHING;
        PERFORM leases.reline(waiter.list_id), leases.reline(list);
        PERFORM leases.serve_queue(now);
    ELSIF waiter.stream IS DISTINCT FROM (asked->>'stream')::uuid THEN
        UPDATE leases.leases l SET confirm_by = greatest(l.confirm_by, leases.claim_by(now))
        WHERE l.lease_id = waiter.offered;
    END IF;
    SELECT l.* INTO lease FROM leases.waiters w JOIN leases.leases l ON l.lease_id = w.offered WHERE w.ticket = waiter.ticket;
    RETURN jsonb_build_object('ticket', waiter.ticket) || CASE WHEN FOUND THEN leases.answer(lease) ELSE '{}' END;
END $$;

-- A stream has ended with no answer. Its caller may be reconnecting, so it is not passed over at once.
CREATE OR REPLACE FUNCTION leases.detach(asked jsonb, now timestamptz) RETURNS jsonb LANGUAGE plpgsql AS $$
BEGIN
    UPDATE leases.waiters w SET absent_at = now + interval '2 seconds'
    WHERE w.caller = asked->>'caller' AND w.name = asked->>'waiter' AND w.stream = (asked->>'stream')::uuid;
    RETURN '{}';
END $$;

CREATE OR REPLACE FUNCTION leases.leave(asked jsonb, now timestamptz) RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    waiter leases.waiters;
BEGIN
    SELECT w.* INTO waiter FROM leases.waiters w WHERE w.caller = asked->>'caller' AND w.name = asked->>'waiter';
    IF FOUND THEN
        PERFORM leases.dequeue(waiter);
        PERFORM leases.finish(l, 'END_CAUSE_ABANDONED', waiter.caller, NULL, now)
        FROM leases.leases l WHERE l.lease_id = waiter.offered;
    END IF;
    IF asked ? 'undo' THEN
        PERFORM leases.undo_request(asked->'undo', now);
    END IF;
    RETURN '{}';
END $$;

-- The digest keeps an id that was spent on something else from ending that lease.
CREATE OR REPLACE FUNCTION leases.undo_request(command jsonb, now timestamptz) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    granted uuid;
BEGIN
    DELETE FROM leases.requests r
    WHERE r.caller = leases.requester(command) AND r.request_id = command->>'request_id' AND r.digest = command->>'digest'
        AND NOT r.answer ? 'refused'
    RETURNING r.answer->'lease'->>'lease_id' INTO granted;
    PERFORM leases.release(l, 'END_CAUSE_RELEASED', command, now)
    FROM leases.leases l WHERE l.lease_id = granted AND l.holder = command->>'caller';
    PERFORM leases.remember(command, leases.refusal('REASON_LEASE_UNAVAILABLE', '{"withdrawn": true}'), now);
END $$;

-- What each replica calls once a second. It takes the lock only if something is due.
CREATE OR REPLACE FUNCTION leases.pulse(me uuid) RETURNS jsonb LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET jit = off AS $$
DECLARE
    now timestamptz := leases.catch_up();
    steady timestamptz;
BEGIN
    -- So that readers see a closed lab before anybody asks it for something.
    IF leases.has_moved() THEN
        PERFORM leases.change('{"action": "settle"}');
    END IF;
    -- After a start or an outage of the database every replica looks dead, so only one that has been up for a while judges.
    SELECT r.steady_since INTO steady FROM leases.replicas r WHERE r.replica = me AND r.seen_at > now - interval '3 seconds';
    IF steady <= now - interval '5 seconds' AND EXISTS (SELECT FROM leases.dead_replicas(now)) THEN
        PERFORM leases.change('{"action": "drop_replicas"}');
    END IF;
    -- Last, so that this row is never locked by someone who waits for the lease lock.
    INSERT INTO leases.replicas VALUES (me, clock_timestamp(), now)
    ON CONFLICT ON CONSTRAINT one_row_per_replica
    DO UPDATE SET seen_at = excluded.seen_at, steady_since = coalesce(steady, now);
    RETURN jsonb_build_object(
        'queue_version', (SELECT c.queue_version FROM leases.counters c),
        'sequence', leases.next_sequence() - 1,
        'due_in', extract(epoch FROM leases.next_due() - clock_timestamp())
    );
END $$;

CREATE OR REPLACE FUNCTION leases.dead_replicas(now timestamptz) RETURNS SETOF uuid
LANGUAGE sql STABLE AS $$ SELECT r.replica FROM leases.replicas r WHERE r.seen_at < now - interval '5 seconds' $$;

CREATE OR REPLACE FUNCTION leases.drop_replicas(now timestamptz) RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    dead uuid[] := ARRAY(SELECT leases.dead_replicas(now));
BEGIN
    PERFORM leases.step_aside(w) FROM leases.waiters w WHERE w.in_line AND w.replica = ANY (dead);
    DELETE FROM leases.replicas r WHERE r.replica = ANY (dead);
    RETURN '{}';
END $$;

-- The whole queue in one snapshot.
CREATE OR REPLACE FUNCTION leases.queue() RETURNS jsonb LANGUAGE plpgsql STABLE SET jit = off AS $$
BEGIN
    RETURN jsonb_build_object(
        'waiters', ARRAY(
            SELECT jsonb_build_object(
                'ticket', w.ticket, 'rank', w.rank, 'list_id', w.list_id, 'caller', w.caller, 'queued_at', w.queued_at,
                'deadline', w.deadline, 'resumes', w.resumes, 'purpose', w.command->'purpose',
                'priority', w.command->'priority', 'note', w.command->'note'
            )
            FROM leases.waiters w WHERE w.in_line ORDER BY w.rank
        ),
        'lines', ARRAY(
            SELECT jsonb_build_object(
                'list_id', n.list_id, 'label', n.label, 'pool', n.pool, 'state', leases.key_state(n.obstacle),
                'earmarks', leases.earmarks_of(n.list_id)
            )
            FROM leases.lines n
        ),
        'yielding', ARRAY(SELECT to_jsonb(l) FROM leases.leases l WHERE l.yield_by IS NOT NULL)
    );
END $$;
