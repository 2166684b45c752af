-- The one way in for every change. The other functions assume its lock, and take its clock reading as `now`.
--
-- A command is {"action", "sender", "arguments"}, and its answer is JSON. A refusal is an answer with "refused", and not
-- an exception, so that the expiries applied on the way are still committed.

-- The commands of one call run in order, and share one commit.
CREATE FUNCTION leases.change(commands jsonb) RETURNS SETOF jsonb LANGUAGE plpgsql
-- Plans are cached while the tables are still small, and must stay right when they are not.
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off
AS $$
DECLARE
    now timestamptz;
    first_event bigint;
    command jsonb;
BEGIN
    IF current_setting('transaction_isolation') <> 'read committed' THEN
        RAISE 'leases.change needs READ COMMITTED: any other level would read the state from before the lock';
    END IF;
    -- A grant that a database crash could forget would be granted twice.
    IF current_setting('synchronous_commit') = 'off' THEN
        PERFORM set_config('synchronous_commit', 'on', true);
    END IF;
    PERFORM pg_advisory_xact_lock(hashtextextended('bedkeeper leases', 0));
    now := clock_timestamp();
    first_event := leases.next_sequence();
    PERFORM leases.notice_restore(now);
    PERFORM leases.apply_deadlines(now);

    FOR number IN 0 .. jsonb_array_length(commands) - 1 LOOP
        command := commands->number;
        RETURN NEXT leases.run_once(
            command->>'action', command->'arguments', leases.parsed(NULL::leases.sender, command->'sender'), now
        );
    END LOOP;
    PERFORM leases.announce_events(first_event);
END $$;

-- Refuses a field that is unknown or missing, which would otherwise be read as null and could skip a check.
CREATE FUNCTION leases.parsed(kind anyelement, fields jsonb) RETURNS anyelement LANGUAGE plpgsql STABLE AS $$
DECLARE
    known jsonb;
BEGIN
    kind := jsonb_populate_record(kind, fields);
    known := to_jsonb(kind);
    IF (fields || known = known AND known || fields = fields) IS NOT TRUE THEN
        RAISE 'a % has the fields %, and not %', pg_typeof(kind), ARRAY(SELECT jsonb_object_keys(known)),
            ARRAY(SELECT jsonb_object_keys(fields));
    END IF;
    RETURN kind;
END $$;

-- A request id that has been seen gets its first answer.
CREATE FUNCTION leases.run_once(action text, arguments jsonb, sender leases.sender, now timestamptz) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
    earlier leases.requests;
    answer jsonb;
BEGIN
    IF sender.request_id IS NOT NULL THEN
        SELECT r.* INTO earlier FROM leases.requests r
        WHERE r.caller = leases.request_owner(sender) AND r.request_id = sender.request_id;
        IF earlier.digest = sender.digest THEN
            RETURN earlier.answer;
        ELSIF FOUND THEN
            RETURN leases.refusal('REASON_REQUEST_ID_REUSED');
        END IF;
    END IF;

    answer := leases.run(action, arguments, sender, now);
    -- In the same transaction, so that a key passes to its waiter with no free gap.
    PERFORM leases.serve_queue(now);
    -- With its pin gone, a lease may be due for pre-emption, which the next command must not overtake.
    IF action IN ('unpin', 'thaw') THEN
        PERFORM leases.apply_deadlines(now);
    END IF;
    -- A refusal is kept when an earlier try may yet arrive, unless it only asks for the list to be sent.
    IF sender.request_id IS NOT NULL AND (
        NOT answer ?| '{refused,ticket}' OR (sender.keeps_refusal AND answer->>'refused' <> 'REASON_ALTERNATIVES_UNKNOWN')
    ) THEN
        PERFORM leases.remember(sender, answer, now);
    END IF;
    RETURN answer;
END $$;

CREATE FUNCTION leases.run(action text, a jsonb, sender leases.sender, now timestamptz) RETURNS jsonb
LANGUAGE plpgsql AS $$
BEGIN
    CASE action
        WHEN 'acquire' THEN RETURN leases.acquire(leases.parsed(NULL::leases.acquire_command, a), sender, now);
        WHEN 'release' THEN RETURN leases.release(leases.parsed(NULL::leases.release_command, a), sender, now);
        WHEN 'confirm' THEN RETURN leases.confirm(leases.parsed(NULL::leases.confirm_command, a), sender, now);
        WHEN 'abandon' THEN RETURN leases.abandon(leases.parsed(NULL::leases.abandon_command, a), sender, now);
        WHEN 'heartbeat' THEN RETURN leases.heartbeat(leases.parsed(NULL::leases.heartbeat_command, a), sender, now);
        WHEN 'extend' THEN RETURN leases.extend(leases.parsed(NULL::leases.extend_command, a), sender, now);
        WHEN 'transfer' THEN RETURN leases.transfer(leases.parsed(NULL::leases.transfer_command, a), sender, now);
        WHEN 'yield' THEN RETURN leases.yield(leases.parsed(NULL::leases.yield_command, a), sender, now);
        WHEN 'reclaim' THEN RETURN leases.reclaim(leases.parsed(NULL::leases.reclaim_command, a), sender, now);
        WHEN 'force_release' THEN
            RETURN leases.force_release(leases.parsed(NULL::leases.force_release_command, a), sender, now);
        WHEN 'wait' THEN RETURN leases.wait(leases.parsed(NULL::leases.wait_command, a), sender, now);
        WHEN 'detach' THEN RETURN leases.detach(leases.parsed(NULL::leases.detach_command, a), sender, now);
        WHEN 'leave' THEN RETURN leases.leave(leases.parsed(NULL::leases.leave_command, a), sender, now);
        WHEN 'pin' THEN RETURN leases.pin(leases.parsed(NULL::leases.pin_command, a), sender, now);
        WHEN 'unpin' THEN RETURN leases.unpin(leases.parsed(NULL::leases.unpin_command, a), sender, now);
        WHEN 'freeze' THEN RETURN leases.freeze(leases.parsed(NULL::leases.freeze_command, a), sender, now);
        WHEN 'thaw' THEN RETURN leases.thaw(leases.parsed(NULL::leases.thaw_command, a), sender, now);
        WHEN 'cover_new_keys' THEN
            RETURN leases.cover_new_keys(leases.parsed(NULL::leases.cover_new_keys_command, a), sender, now);
        WHEN 'close' THEN RETURN leases.close((leases.parsed(NULL::leases.close_command, a)).reason, now);
        WHEN 'reopen' THEN RETURN leases.reopen(leases.parsed(NULL::leases.reopen_command, a), sender, now);
        WHEN 'configure' THEN RETURN leases.configure(leases.parsed(NULL::leases.configure_command, a));
        WHEN 'audit' THEN RETURN leases.audit(leases.parsed(NULL::leases.audit_command, a), now);
        WHEN 'prune' THEN RETURN leases.prune(leases.parsed(NULL::leases.prune_command, a), now);
        WHEN 'forget_lists' THEN RETURN leases.forget_lists(now);
        WHEN 'drop_replicas' THEN RETURN leases.drop_replicas(now);
    END CASE;
END $$;

-- A user can guess the request ids that a service will use for them, and must not spend one.
CREATE FUNCTION leases.request_owner(sender leases.sender) RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT coalesce(nullif(sender.actor, sender.caller) || ' ', '') || sender.caller
$$;

CREATE FUNCTION leases.remember(sender leases.sender, answer jsonb, now timestamptz) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO leases.requests (caller, request_id, digest, answer, created_at)
    SELECT leases.request_owner(sender), sender.request_id, sender.digest, answer, now WHERE sender.request_id IS NOT NULL
    ON CONFLICT DO NOTHING;
END $$;
