-- A waiter's stream: joining the queue, asking for news, and going away.

-- Safe to repeat. An answer with "ticket" is not final, so it is not remembered under the request id.
CREATE FUNCTION leases.wait(command leases.wait_command, sender leases.sender, now timestamptz) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
    asked leases.acquire_command := leases.parsed(NULL::leases.acquire_command, command.request);
    list bigint := leases.list_of(asked, sender.caller);
    waiter leases.waiters := leases.find_waiter(sender.caller, command.waiter);
    answer jsonb;
BEGIN
    IF list IS NULL THEN
        RETURN leases.refusal('REASON_ALTERNATIVES_UNKNOWN');
    END IF;
    -- Long after its deadline, the same id is a new try and not a reconnection.
    IF waiter.offered IS NULL AND waiter.deadline < now - interval '30 seconds' AND command.deadline IS NULL THEN
        PERFORM leases.dequeue(waiter);
        RETURN leases.unfinished();
    END IF;

    IF command.is_shortlist THEN
        -- Acquiring would replace a grant that the waiter has been offered, and so lose its place.
        RETURN CASE WHEN waiter.ticket IS NULL THEN leases.acquire(asked, sender, now) ELSE leases.withdrawn() END;
    ELSIF waiter.ticket IS NULL AND command.deadline IS NOT NULL THEN
        RETURN coalesce(
            (SELECT leases.answer(l) FROM leases.leases l WHERE l.run_id = asked.run_id AND l.confirm_by IS NULL),
            -- The stream of an earlier try may still be open behind a broken connection, and have taken the timeout.
            CASE WHEN command.deadline <= now THEN leases.withdrawn() || jsonb_build_object('waited', extract(epoch FROM command.timeout)) END,
            leases.withdrawn()
        );
    ELSIF waiter.ticket IS NULL THEN
        answer := leases.acquire(asked, sender, now);
        IF NOT leases.waiting_helps((answer->>'grade')::leases.grade, asked.purpose) THEN
            RETURN answer;
        END IF;
        answer := leases.unless_room_in_queue(sender.caller);
        IF answer IS NOT NULL THEN
            RETURN answer;
        END IF;
        waiter := leases.enqueue(list, command.waiter, asked, sender, now + command.timeout, NULL, now);
    ELSIF waiter.sender->>'digest' <> sender.digest OR waiter.rank <> leases.rank_of(asked, waiter.ticket) THEN
        RETURN leases.refusal('REASON_REQUEST_ID_REUSED');
    ELSIF waiter.offered IS NULL AND (waiter.refusal IS NOT NULL OR waiter.deadline <= now) THEN
        answer := coalesce(waiter.refusal, leases.acquire(asked, sender, now));
        IF answer = leases.unfinished() THEN
            RETURN answer;
        ELSIF waiter.refusal IS NULL AND answer ? 'refused' THEN
            PERFORM leases.record_timeout(waiter, answer);
        END IF;
        PERFORM leases.dequeue(waiter);
        RETURN answer || jsonb_build_object('waited', extract(epoch FROM waiter.deadline - waiter.queued_at));
    END IF;
    -- A run's list changes with the manifest, and the run keeps its place.
    waiter.request := to_jsonb(asked) - 'list';
    RETURN leases.attach(waiter, list, command, now);
END $$;

-- Its ticket is null if there is no such waiter.
CREATE FUNCTION leases.find_waiter(text, text) RETURNS leases.waiters LANGUAGE plpgsql AS $$
BEGIN
    RETURN (SELECT w FROM leases.waiters w WHERE w.caller = $1 AND w.name = $2);
END $$;

CREATE FUNCTION leases.withdrawn() RETURNS jsonb
LANGUAGE sql STABLE AS $$ SELECT leases.refusal('REASON_LEASE_UNAVAILABLE', '{"withdrawn": true}') $$;

CREATE FUNCTION leases.waiting_helps(grade leases.grade, purpose leases.purpose) RETURNS boolean
LANGUAGE sql IMMUTABLE AS $$
    SELECT (grade BETWEEN 'cleaning' AND 'unhealthy' OR (grade = 'frozen' AND purpose = 'PURPOSE_PRODUCTION')) IS TRUE
$$;

CREATE FUNCTION leases.attach(waiter leases.waiters, list bigint, command leases.wait_command, now timestamptz)
RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    lease leases.leases;
BEGIN
    IF waiter.offered IS NULL THEN
        UPDATE leases.waiters w
        SET in_line = true, absent_at = NULL, replica = command.replica, stream = command.stream, list_id = list,
            request = waiter.request, is_detached = command.is_detached
        WHERE w.ticket = waiter.ticket;
        -- So that its waiters are passed over even if this replica dies before its first poll.
        INSERT INTO leases.replicas VALUES (command.replica, now, now) ON CONFLICT DO NOTHING;
        PERFORM leases.update_line(waiter.list_id), leases.update_line(list);
        PERFORM leases.serve_queue(now);
    ELSIF waiter.stream IS DISTINCT FROM command.stream THEN
        UPDATE leases.leases l SET confirm_by = greatest(l.confirm_by, leases.confirm_deadline(now))
        WHERE l.lease_id = waiter.offered;
    END IF;
    SELECT l.* INTO lease FROM leases.waiters w JOIN leases.leases l ON l.lease_id = w.offered WHERE w.ticket = waiter.ticket;
    RETURN jsonb_build_object('ticket', waiter.ticket, 'deadline', waiter.deadline)
        || CASE WHEN FOUND THEN leases.answer(lease) ELSE '{}' END;
END $$;

-- A stream has ended with no answer. Its caller may be reconnecting, so it is not passed over at once.
CREATE FUNCTION leases.detach(command leases.detach_command, sender leases.sender, now timestamptz) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
    waiter leases.waiters := leases.find_waiter(sender.caller, command.waiter);
BEGIN
    UPDATE leases.waiters w SET absent_at = greatest(now + interval '2 seconds', leases.back_by(w, now))
    WHERE w.ticket = waiter.ticket AND w.stream = command.stream;
    RETURN '{}';
END $$;

-- When the hub will have taken up a detached wait again, if it lost it now. Null for any other.
CREATE FUNCTION leases.back_by(waiter leases.waiters, now timestamptz) RETURNS timestamptz
LANGUAGE sql STABLE AS $$ SELECT CASE WHEN waiter.is_detached THEN now + interval '30 seconds' END $$;

-- A run asks again for a grant that has ended unconfirmed, unless that ending has a reason.
CREATE FUNCTION leases.leave(command leases.leave_command, sender leases.sender, now timestamptz) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
    waiter leases.waiters := leases.find_waiter(sender.caller, command.waiter);
BEGIN
    IF waiter.ticket IS NOT NULL THEN
        PERFORM leases.dequeue(waiter);
        PERFORM leases.finish(l, 'END_CAUSE_ABANDONED', waiter.caller, 'its request was cancelled', now)
        FROM leases.leases l WHERE l.lease_id = waiter.offered;
    END IF;
    -- A wait that was granted at once never had a waiter.
    PERFORM leases.finish(l, 'END_CAUSE_ABANDONED', sender.caller, 'its request was cancelled', now)
    FROM leases.leases l
    WHERE l.run_id = command.run_id AND l.holder = sender.caller AND l.ended_at IS NULL AND l.confirm_by IS NOT NULL;
    IF command.undo IS NOT NULL THEN
        PERFORM leases.undo_request(leases.parsed(NULL::leases.sender, command.undo), now);
    END IF;
    RETURN '{}';
END $$;

-- The digest keeps an id that was spent on something else from ending that lease.
CREATE FUNCTION leases.undo_request(sender leases.sender, now timestamptz) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    granted uuid;
BEGIN
    DELETE FROM leases.requests r
    WHERE r.caller = leases.request_owner(sender) AND r.request_id = sender.request_id AND r.digest = sender.digest
        AND NOT r.answer ? 'refused'
    RETURNING r.answer->'lease'->>'lease_id' INTO granted;
    PERFORM leases.end_stopped(l, 'END_CAUSE_RELEASED', sender.caller, now)
    FROM leases.leases l WHERE l.lease_id = granted AND l.holder = sender.caller;
    PERFORM leases.remember(sender, leases.withdrawn(), now);
END $$;
