-- The one way in for every change. The other functions assume its lock and take its clock reading as `now`.
--
-- An answer is JSON. A refusal is an answer with "refused", not an exception, so that expiries settled on the way are
-- still committed.
--
-- Commands that come together are concurrent, so any order among them is right. They share one commit.
CREATE OR REPLACE FUNCTION leases.change_all(commands jsonb) RETURNS SETOF jsonb LANGUAGE plpgsql
-- Plans are cached while the tables are still small, and must stay right when they are not.
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off
AS $$
DECLARE
    now timestamptz;
    answers jsonb[];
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
    PERFORM leases.notice_restore(now);
    PERFORM leases.settle(now);

    answers := leases.change_plain(commands, now);
    FOR place IN 1 .. jsonb_array_length(commands) LOOP
        IF answers[place] IS NOT NULL OR commands->(place - 1)->>'action' = 'take' THEN
            RETURN NEXT answers[place];
        ELSE
            RETURN NEXT leases.change_one(commands->(place - 1), now);
        END IF;
    END LOOP;
END $$;

CREATE OR REPLACE FUNCTION leases.change(command jsonb) RETURNS jsonb
LANGUAGE sql AS $$ SELECT leases.change_all(jsonb_build_array(command)) $$;

CREATE OR REPLACE FUNCTION leases.change_one(command jsonb, now timestamptz) RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    earlier leases.requests;
    answer jsonb;
BEGIN
    IF command->>'request_id' <> '' THEN
        SELECT r.* INTO earlier FROM leases.requests r
        WHERE r.caller = leases.requester(command) AND r.request_id = command->>'request_id';
        IF earlier.digest = command->>'digest' THEN
            RETURN earlier.answer;
        ELSIF FOUND THEN
            RETURN leases.refusal('REASON_REQUEST_ID_REUSED');
        END IF;
    END IF;

    answer := leases.perform(command, now);
    -- In the same transaction, so that a key passes to its waiter with no free gap.
    PERFORM leases.serve_queue(now);
    -- With its pin gone, a lease may be due for pre-emption, which the next command must not overtake.
    IF command->>'action' IN ('unpin', 'thaw') THEN
        PERFORM leases.settle(now);
    END IF;
    -- A refusal is kept when an earlier try may yet arrive, unless it only asks for the list to be sent.
    IF NOT answer ?| '{refused,ticket}'
        OR (command ? 'keeps_refusal' AND answer->>'refused' <> 'REASON_ALTERNATIVES_UNKNOWN')
    THEN
        PERFORM leases.remember(command, answer, now);
    END IF;
    RETURN answer;
END $$;

-- Whose request id it is. A user can guess the ids that a service will use for them, and must not spend one.
CREATE OR REPLACE FUNCTION leases.requester(command jsonb) RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT coalesce(nullif(command->>'actor', command->>'caller') || ' ', '') || (command->>'caller')
$$;

CREATE OR REPLACE FUNCTION leases.remember(command jsonb, answer jsonb, now timestamptz) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF command->>'request_id' <> '' THEN
        INSERT INTO leases.requests (caller, request_id, digest, answer, created_at)
        VALUES (leases.requester(command), command->>'request_id', command->>'digest', answer, now) ON CONFLICT DO NOTHING;
    END IF;
END $$;

CREATE OR REPLACE FUNCTION leases.perform(command jsonb, now timestamptz) RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    lease leases.leases;
BEGIN
    IF command ? 'lease_id' THEN
        SELECT l.* INTO lease FROM leases.leases l WHERE l.lease_id = (command->>'lease_id')::uuid;
        IF NOT FOUND THEN
            RETURN leases.refusal('REASON_NOT_FOUND');
        ELSIF command ? 'holder_only' AND lease.holder <> command->>'caller' THEN
            RETURN leases.refusal('REASON_NOT_AVAILABLE_TO_YOU');
        END IF;
    END IF;
    CASE command->>'action'
        WHEN 'settle' THEN RETURN '{}';
        WHEN 'acquire' THEN RETURN leases.acquire(command, now);
        WHEN 'confirm' THEN RETURN leases.confirm(lease, command, now);
        WHEN 'abandon' THEN RETURN leases.abandon(lease, command, now);
        WHEN 'extend' THEN RETURN leases.extend(lease, command, now);
        WHEN 'transfer' THEN RETURN leases.transfer(lease, command, now);
        WHEN 'release' THEN RETURN leases.release(lease, 'END_CAUSE_RELEASED', command, now);
        WHEN 'force_release' THEN RETURN leases.release(lease, 'END_CAUSE_FORCED', command, now);
        WHEN 'heartbeat' THEN RETURN leases.heartbeat(lease, now);
        WHEN 'reclaim' THEN RETURN leases.reclaim(lease, command, now);
        WHEN 'yield' THEN RETURN leases.yield(lease, command, now);
        WHEN 'wait' THEN RETURN leases.wait(command, now);
        WHEN 'detach' THEN RETURN leases.detach(command, now);
        WHEN 'leave' THEN RETURN leases.leave(command, now);
        WHEN 'drop_replicas' THEN RETURN leases.drop_replicas(now);
        WHEN 'pin' THEN RETURN leases.pin(lease, command, now);
        WHEN 'unpin' THEN RETURN leases.unpin(command->>'service', command->>'pin_id', command, now);
        WHEN 'freeze' THEN RETURN leases.freeze_keys(leases.keys_in(command), command->>'actor', command->>'reason', now);
        WHEN 'thaw' THEN RETURN leases.thaw(command, now);
        WHEN 'cover_new_keys' THEN RETURN leases.cover_new_keys(command, now);
        WHEN 'close' THEN RETURN leases.close(command->>'reason', now);
        WHEN 'reopen' THEN RETURN leases.reopen(command, now);
        WHEN 'declare_replication' THEN RETURN leases.declare_replication((command->'is_synchronous')::boolean);
        WHEN 'forget_lists' THEN RETURN leases.forget_lists(now);
        WHEN 'audit' THEN RETURN leases.audit(command, now);
        WHEN 'prune' THEN RETURN leases.prune(command, now);
    END CASE;
END $$;

CREATE OR REPLACE FUNCTION leases.refusal(reason text, facts jsonb DEFAULT '{}') RETURNS jsonb
LANGUAGE sql STABLE AS $$ SELECT jsonb_build_object('refused', reason) || facts $$;

CREATE OR REPLACE FUNCTION leases.answer(lease leases.leases) RETURNS jsonb
LANGUAGE sql STABLE AS $$ SELECT jsonb_build_object('lease', to_jsonb(lease)) $$;

-- `why` is one of the causes that refusals.py puts into words.
CREATE OR REPLACE FUNCTION leases.conflict(lease leases.leases, why text) RETURNS jsonb LANGUAGE sql STABLE AS $$
    SELECT leases.refusal('REASON_LEASE_STATE_CONFLICT', leases.answer(lease) || jsonb_build_object('why', why))
$$;

CREATE OR REPLACE FUNCTION leases.keys_in(command jsonb) RETURNS text[]
LANGUAGE sql IMMUTABLE AS $$ SELECT ARRAY(SELECT jsonb_array_elements_text(command->'keys')) $$;

-- A span as Python sends it. Seconds, unlike days, do not stretch when the session's time zone changes its clocks.
CREATE OR REPLACE FUNCTION leases.span(seconds jsonb) RETURNS interval
LANGUAGE sql IMMUTABLE AS $$ SELECT make_interval(secs => (seconds #>> '{}')::float8) $$;
