-- The one way in for every change. The other functions assume its lock, and take its clock reading as `now`.
--
-- A command is {"action", "sender", "arguments"}, and its answer is JSON. A refusal is an answer with "refused", and not
-- an exception, so that the expiries applied on the way are still committed.
--
-- The lock is held for about one time slice. Long work stops there, keeps its progress, and goes on in a later call. A
-- command that was not reached is answered with null, and one that is unfinished with leases.unfinished(). Both are
-- then sent again.

-- The commands of one call run in order, and share one commit. A last row says whether any work is left over.
CREATE FUNCTION leases.change(commands jsonb) RETURNS SETOF jsonb LANGUAGE plpgsql
-- Plans are cached while the tables are still small, and must stay right when they are not.
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off
AS $$
DECLARE
    now timestamptz;
    first_event bigint;
    command jsonb;
    action text;
    answer jsonb;
    had_backlog boolean;
    is_on_time boolean;
    is_queue_served boolean;
BEGIN
    IF current_setting('transaction_isolation') <> 'read committed' THEN
        RAISE 'leases.change needs READ COMMITTED: any other level would read the state from before the lock';
    END IF;
    PERFORM leases.commit_durably();
    PERFORM pg_advisory_xact_lock(hashtextextended('bedkeeper leases', 0));
    now := clock_timestamp();
    first_event := set_config('bedkeeper.next_sequence', (leases.last_sequence() + 1)::text, true);
    PERFORM leases.notice_restore(now);
    had_backlog := leases.has_backlog();
    is_on_time := leases.follow_clock(now) AND leases.apply_deadlines(now);
    is_queue_served := is_on_time AND NOT had_backlog AND leases.serve_queue(now);

    FOR number IN 0 .. jsonb_array_length(commands) - 1 LOOP
        command := commands->number;
        action := command->>'action';
        -- No command may revive a lease that is due.
        IF NOT is_on_time OR (number > 0 AND leases.is_out_of_time(now)) THEN
            RETURN NEXT NULL;
            CONTINUE;
        END IF;
        answer := CASE
            WHEN NOT is_queue_served AND action IN ('cover_new_keys', 'claim', 'serve_queue') THEN leases.unfinished()
            ELSE leases.run_once(action, command->'arguments', leases.parsed(NULL::leases.sender, command->'sender'), now)
        END;
        RETURN NEXT answer;
        -- These can make something due, such as the pre-emption of a lease whose pin has gone.
        IF action IN ('unpin', 'thaw', 'drop_replicas') THEN
            is_on_time := leases.apply_deadlines(now);
        END IF;
        -- A backlog is left to the commands that wait for it, so that it slows no others.
        IF is_queue_served OR answer = leases.unfinished() THEN
            is_queue_served := is_on_time AND leases.serve_queue(now);
        END IF;
    END LOOP;
    PERFORM leases.announce_events(first_event);
    RETURN NEXT to_jsonb(NOT is_queue_served);
END $$;

CREATE FUNCTION leases.time_slice() RETURNS interval LANGUAGE sql IMMUTABLE AS $$ SELECT interval '30 ms' $$;

-- Each loop asks this only after one step, so that every call makes progress.
CREATE FUNCTION leases.is_out_of_time(now timestamptz) RETURNS boolean
LANGUAGE sql AS $$ SELECT clock_timestamp() > now + leases.time_slice() $$;

CREATE FUNCTION leases.unfinished() RETURNS jsonb LANGUAGE sql IMMUTABLE AS $$ SELECT '{"unfinished": true}'::jsonb $$;

-- A grant or a heartbeat that a database crash could forget would lead to a second holder.
CREATE FUNCTION leases.commit_durably() RETURNS text LANGUAGE sql AS $$
    SELECT CASE current_setting('synchronous_commit') WHEN 'off' THEN set_config('synchronous_commit', 'on', true) END
$$;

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
    ended leases.leases;
    answer jsonb;
BEGIN
    IF sender.request_id IS NOT NULL THEN
        SELECT r.* INTO earlier FROM leases.requests r
        WHERE r.caller = leases.request_owner(sender) AND r.request_id = sender.request_id;
        IF earlier.digest = sender.digest AND earlier.answer ? 'ended_lease' THEN
            ended := leases.find_lease((earlier.answer->>'ended_lease')::uuid);
            RETURN coalesce(leases.unless_found(ended), (earlier.answer - 'ended_lease') || leases.answer(ended));
        ELSIF earlier.digest = sender.digest THEN
            RETURN earlier.answer;
        ELSIF FOUND THEN
            RETURN leases.refusal('REASON_REQUEST_ID_REUSED');
        END IF;
    END IF;

    IF sender.acted_by IS NULL THEN
        answer := leases.run(action, arguments, sender, now);
    ELSE
        -- For leases.record, which many functions reach with only the actor's name.
        PERFORM set_config('bedkeeper.acting', sender.caller || ' ' || sender.acted_by, true);
        answer := leases.run(action, arguments, sender, now);
        PERFORM set_config('bedkeeper.acting', '', true);
    END IF;
    -- A refusal is kept when an earlier try may yet arrive, unless it only asks for the list to be sent.
    IF sender.request_id IS NOT NULL AND (
        NOT answer ?| '{refused,ticket,unfinished}'
        OR (sender.keeps_refusal AND answer->>'refused' <> 'REASON_ALTERNATIVES_UNKNOWN')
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
        WHEN 'extend' THEN RETURN leases.extend(leases.parsed(NULL::leases.extend_command, a), sender, now);
        WHEN 'keep' THEN RETURN leases.keep(leases.parsed(NULL::leases.keep_command, a), sender, now);
        WHEN 'transfer' THEN RETURN leases.transfer(leases.parsed(NULL::leases.transfer_command, a), sender, now);
        WHEN 'share' THEN RETURN leases.share(leases.parsed(NULL::leases.share_command, a), sender, now);
        WHEN 'unshare' THEN RETURN leases.unshare(leases.parsed(NULL::leases.unshare_command, a), sender, now);
        WHEN 'yield' THEN RETURN leases.yield(leases.parsed(NULL::leases.yield_command, a), sender, now);
        WHEN 'reclaim' THEN RETURN leases.reclaim(leases.parsed(NULL::leases.reclaim_command, a), sender, now);
        WHEN 'force_release' THEN
            RETURN leases.force_release(leases.parsed(NULL::leases.force_release_command, a), sender, now);
        WHEN 'wait' THEN RETURN leases.wait(leases.parsed(NULL::leases.wait_command, a), sender, now);
        WHEN 'detach' THEN RETURN leases.detach(leases.parsed(NULL::leases.detach_command, a), sender, now);
        WHEN 'leave' THEN RETURN leases.leave(leases.parsed(NULL::leases.leave_command, a), sender, now);
        WHEN 'reserve' THEN RETURN leases.reserve(leases.parsed(NULL::leases.reserve_command, a), sender, now);
        WHEN 'reserve_again' THEN RETURN leases.reserve_again(leases.parsed(NULL::leases.reserve_command, a), sender, now);
        WHEN 'cancel_reservation' THEN
            RETURN leases.cancel_reservation(leases.parsed(NULL::leases.cancel_reservation_command, a), sender, now);
        WHEN 'mark_late' THEN RETURN leases.mark_late(leases.parsed(NULL::leases.mark_late_command, a), now);
        WHEN 'pin' THEN RETURN leases.pin(leases.parsed(NULL::leases.pin_command, a), sender, now);
        WHEN 'unpin' THEN RETURN leases.unpin(leases.parsed(NULL::leases.unpin_command, a), sender, now);
        WHEN 'freeze' THEN RETURN leases.freeze(leases.parsed(NULL::leases.freeze_command, a), sender, now);
        WHEN 'thaw' THEN RETURN leases.thaw(leases.parsed(NULL::leases.thaw_command, a), sender, now);
        WHEN 'cover_new_keys' THEN
            RETURN leases.cover_new_keys(leases.parsed(NULL::leases.cover_new_keys_command, a), sender, now);
        WHEN 'claim' THEN RETURN leases.claim(leases.parsed(NULL::leases.claim_command, a), now);
        WHEN 'end_claim' THEN RETURN leases.end_claim(leases.parsed(NULL::leases.end_claim_command, a), sender, now);
        WHEN 'request_check' THEN RETURN leases.request_check(leases.parsed(NULL::leases.request_check_command, a), sender, now);
        WHEN 'report' THEN RETURN leases.report(leases.parsed(NULL::leases.report_command, a), sender, now);
        WHEN 'set_units' THEN RETURN leases.set_units(leases.parsed(NULL::leases.set_units_command, a), now);
        WHEN 'close' THEN RETURN leases.close((leases.parsed(NULL::leases.close_command, a)).reason, now);
        WHEN 'reopen' THEN RETURN leases.reopen(leases.parsed(NULL::leases.reopen_command, a), sender, now);
        WHEN 'configure' THEN RETURN leases.configure(leases.parsed(NULL::leases.configure_command, a));
        WHEN 'set_policy' THEN RETURN leases.set_policy(leases.parsed(NULL::leases.set_policy_command, a));
        WHEN 'set_members' THEN RETURN leases.set_members(leases.parsed(NULL::leases.set_members_command, a));
        WHEN 'rebuild' THEN RETURN leases.rebuild(leases.parsed(NULL::leases.rebuild_command, a), now);
        WHEN 'forget_list' THEN RETURN leases.forget_list(leases.parsed(NULL::leases.forget_list_command, a));
        WHEN 'forget_locks' THEN RETURN leases.forget_locks(leases.parsed(NULL::leases.forget_locks_command, a), now);
        WHEN 'forget_waiters' THEN RETURN leases.forget_waiters(now);
        WHEN 'apply_deadlines' THEN RETURN jsonb_build_object('now', now);
        WHEN 'serve_queue' THEN
            PERFORM leases.end_lapsed_claims(now);
            RETURN jsonb_build_object('now', now);
        WHEN 'drop_replicas' THEN RETURN leases.drop_replicas(now);
    END CASE;
END $$;

-- A user can guess the request ids that a service will use for them, and must not spend one.
CREATE FUNCTION leases.request_owner(sender leases.sender) RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT coalesce(nullif(sender.actor, sender.caller) || ' ', '') || sender.caller
$$;

CREATE FUNCTION leases.remember(sender leases.sender, answer jsonb, now timestamptz) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    -- An ended lease stays as it is, and need not be stored twice.
    IF answer->'lease'->>'state' = 'LEASE_STATE_ENDED' AND NOT answer ? 'refused' THEN
        answer := (answer - 'lease') || jsonb_build_object('ended_lease', answer->'lease'->'lease_id');
    END IF;
    INSERT INTO leases.requests (caller, request_id, digest, answer, created_at)
    SELECT leases.request_owner(sender), sender.request_id, sender.digest, answer, now WHERE sender.request_id IS NOT NULL
    ON CONFLICT DO NOTHING;
END $$;
