-- A batch's plain grants and releases, each kind in a few statements however many there are.
--
-- These refuse nothing. What is not plainly allowed is left for leases.change_one, and what is done here leaves the
-- tables as that would have. Each lookup is a subquery of its own, so that no plan can turn it into a scan.

-- Answers by place, with null for those that are left.
CREATE OR REPLACE FUNCTION leases.change_plain(commands jsonb, now timestamptz) RETURNS jsonb[] LANGUAGE plpgsql AS $$
DECLARE
    releases int[];
    takes int[];
    released record;
    taken record;
    places int[];
    done jsonb[];
    answers jsonb[] := array_fill(NULL::jsonb, ARRAY[jsonb_array_length(commands)]);
BEGIN
    IF NOT commands @? '$[*].action ? (@ == "take" || @ == "release")' THEN
        RETURN answers;
    END IF;
    -- A request id that has been seen, if only in this batch, needs its first answer.
    SELECT array_agg(c.place) FILTER (WHERE c.action = 'release'), array_agg(c.place) FILTER (WHERE c.action = 'take')
    INTO releases, takes
    FROM (
        SELECT r.*, count(*) OVER (PARTITION BY r.caller COLLATE "C", r.request_id COLLATE "C") AS twins
        FROM (
            SELECT command->>'action', leases.requester(command), command->>'request_id', place
            FROM jsonb_array_elements(commands) WITH ORDINALITY AS listed (command, place)
        ) r (action, caller, request_id, place)
    ) c
    WHERE c.request_id IS NULL OR (c.twins = 1 AND (
        SELECT true FROM leases.requests r WHERE r.caller = c.caller AND r.request_id = c.request_id
    ) IS NULL);

    IF releases IS NOT NULL THEN
        released := leases.release_plain(commands, releases, now);
        places := released.places;
        done := released.documents;
    END IF;
    IF takes IS NOT NULL THEN
        taken := leases.take_plain(commands, takes, now);
        places := places || taken.places;
        done := done || taken.documents;
    END IF;
    FOR n IN 1 .. coalesce(cardinality(places), 0) LOOP
        answers[places[n]] := jsonb_build_object('lease', done[n]);
    END LOOP;
    INSERT INTO leases.requests (caller, request_id, digest, answer, created_at)
    SELECT leases.requester(c.command), c.command->>'request_id', c.command->>'digest', c.answer, now
    FROM ROWS FROM (jsonb_array_elements(commands), unnest(answers)) AS c (command, answer)
    WHERE c.answer IS NOT NULL AND c.command ? 'request_id';
    RETURN answers;
END $$;

-- Active leases, by their own holders, with no process left to wait for.
CREATE OR REPLACE FUNCTION leases.release_plain(
    commands jsonb, asked int[], now timestamptz, OUT places int[], OUT documents jsonb[]
) LANGUAGE plpgsql AS $$
DECLARE
    ids uuid[];
    ended leases.leases[];
    freed text[];
BEGIN
    SELECT array_agg(c.place), array_agg(c.id) INTO places, ids
    FROM (
        SELECT DISTINCT ON (id) place, (commands->(place - 1)->>'lease_id')::uuid AS id FROM unnest(asked) place ORDER BY id
    ) c
    WHERE commands->(c.place - 1)->>'caller' = (
        SELECT l.holder FROM leases.leases l
        WHERE l.lease_id = c.id AND l.state = 'LEASE_STATE_ACTIVE' AND NOT leases.may_be_running(l, commands->(c.place - 1))
    );
    IF ids IS NULL THEN
        RETURN;
    END IF;
    WITH changed AS (
        UPDATE leases.leases l
        SET version = l.version + 1, state = 'LEASE_STATE_ENDED', ended_at = least(now, l.expires_at),
            end_cause = 'END_CAUSE_RELEASED', end_actor = l.holder, yield_by = NULL, maintainer = NULL
        WHERE l.lease_id = ANY (ids) RETURNING l, l.lease_id, l.keys
    )
    SELECT ARRAY(SELECT c.l FROM changed c ORDER BY c.lease_id), ARRAY(SELECT unnest(c.keys) FROM changed c)
    INTO ended, freed;
    UPDATE leases.keys k SET lease_id = NULL WHERE k.key = ANY (freed) AND ARRAY[k.lease_id] <@ ids;
    PERFORM leases.drop_hints(freed);
    documents := leases.record_own('EVENT_KIND_ENDED', ended, now);
    PERFORM leases.serve_queue(now);
END $$;

-- Named keys that are free, and that nothing else here asks for. The command is for production, and has its term.
CREATE OR REPLACE FUNCTION leases.take_plain(
    commands jsonb, asked int[], now timestamptz, OUT places int[], OUT documents jsonb[]
) LANGUAGE plpgsql AS $$
DECLARE
    before bigint := leases.next_sequence() - 1;
    granted leases.leases[];
    taken int;
    wanted int;
BEGIN
    SELECT array_agg(free.place ORDER BY free.place), sum(free.count) INTO places, wanted
    FROM (
        SELECT named.place, count(*) FROM (
            SELECT c.place, key, count(*) OVER (PARTITION BY key COLLATE "C") AS rivals, c.rank
            FROM (
                SELECT place, commands->(place - 1)->'keys' AS keys, leases.rank_of(commands->(place - 1), NULL) AS rank
                FROM unnest(asked) place OFFSET 0
            ) c, jsonb_array_elements_text(c.keys) key
        ) named
        GROUP BY named.place
        HAVING bool_and(named.rivals = 1 AND NOT EXISTS (SELECT FROM leases.obstacle_at(named.key, (named.rank, false))))
    ) free;
    IF places IS NULL THEN
        RETURN;
    END IF;
    WITH inserted AS (
        INSERT INTO leases.leases AS l (
            lease_id, serial, version, holder, keys, label, state, term, purpose, note, station, ttl_seconds, process,
            policy, overrides, granted_at, expires_at
        )
        SELECT gen_random_uuid(), before + p.n, 1, c.caller, c.keys, '', 'LEASE_STATE_ACTIVE', c.term, c.purpose, c.note,
            c.station, CASE c.term WHEN 'TERM_HEARTBEAT' THEN c.duration END, c.process, c.policy, false, now,
            now + make_interval(secs => c.duration)
        FROM unnest(places) WITH ORDINALITY AS p (place, n), jsonb_to_record(commands->(p.place - 1)) AS c (
            caller text, keys text[], term text, purpose text, note text, station text, duration float8, process jsonb,
            policy text
        )
        RETURNING l, l.serial, l.lease_id, l.keys
    ), took AS (
        INSERT INTO leases.keys AS k (key, token, lease_id) SELECT unnest(i.keys), 1, i.lease_id FROM inserted i
        ON CONFLICT ON CONSTRAINT one_row_per_key
        DO UPDATE SET token = k.token + 1, lease_id = excluded.lease_id WHERE k.lease_id IS NULL RETURNING 1
    )
    SELECT ARRAY(SELECT i.l FROM inserted i ORDER BY i.serial), (SELECT count(*) FROM took) INTO granted, taken;
    IF taken <> wanted THEN
        RAISE unique_violation USING MESSAGE = 'a key already has a holder', CONSTRAINT = 'one_row_per_key';
    END IF;
    documents := leases.record_own('EVENT_KIND_GRANTED', granted, now);
END $$;

-- leases.record for changes that the holders made themselves. Gives the leases as JSON, in their order.
CREATE OR REPLACE FUNCTION leases.record_own(kind text, changed leases.leases[], now timestamptz) RETURNS jsonb[]
LANGUAGE plpgsql AS $$
DECLARE
    first bigint := leases.next_sequence();
    documents jsonb[];
    news text;
BEGIN
    WITH written AS (
        INSERT INTO leases.events AS e (sequence, at, kind, actor, reason, keys, lease_id, lease)
        SELECT c.sequence, now, record_own.kind, (c.l).holder, '', (c.l).keys, (c.l).lease_id, to_jsonb(c.l)
        FROM (SELECT unnest(changed) AS l, generate_series(first, first + cardinality(changed) - 1) AS sequence) c
        RETURNING e.sequence, e.keys, e.lease_id, e.lease
    ), indexed AS (
        INSERT INTO leases.event_keys (key, sequence, token, pins, freezes)
        SELECT k.key, w.sequence, k.token, k.pins, k.freezes
        FROM written w, LATERAL (SELECT k.* FROM leases.keys k WHERE k.key = ANY (w.keys) OFFSET 0) k
    )
    SELECT array_agg(w.lease ORDER BY w.sequence), string_agg(w.lease_id::text, ' ') INTO documents, news FROM written w;
    PERFORM pg_notify('bedkeeper_leases', 'event ' || news);
    RETURN documents;
END $$;
