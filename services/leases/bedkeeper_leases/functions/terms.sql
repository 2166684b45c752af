-- How long keys may be held.

-- It counts from now on: a failover that has already happened was judged before this runs.
CREATE FUNCTION leases.configure(command leases.configure_command) RETURNS jsonb LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM leases.terms;
    INSERT INTO leases.terms SELECT t.* FROM unnest(command.terms) t;
    UPDATE leases.limits m
    SET locks = command.most_locks, waiters = command.most_waiters, lock_history_bytes = command.most_lock_history_bytes
    WHERE m.singleton;
    UPDATE leases.origin o SET is_synchronous = command.is_synchronous WHERE o.singleton;
    RETURN '{}';
END $$;

-- Each key follows its longest prefix, and a lease follows the strictest of its keys.
CREATE FUNCTION leases.terms_for(keys text[]) RETURNS leases.terms LANGUAGE plpgsql AS $$
DECLARE
    strictest leases.terms;
    kinds text[];
BEGIN
    -- An offer from a pool that has run out has no keys.
    IF cardinality(keys) = 0 THEN
        keys := '{ip/}';
    END IF;
    SELECT NULL, min(t.usual), min(t.per_grant), min(t.total), min(t.ttl), min(t.grace), bool_and(t.may_opt_out)
    INTO strictest
    FROM unnest(keys) named, LATERAL (
        SELECT t.* FROM leases.terms t WHERE starts_with(named, t.prefix) ORDER BY t.prefix DESC LIMIT 1
    ) t;
    IF starts_with(keys[1], 'lock/') OR (SELECT p.digest = '' FROM leases.policy p WHERE p.singleton) THEN
        RETURN strictest;
    END IF;
    -- A rule's term replaces the caps of its keys. Keys of other kinds, such as the addresses, go along with those.
    kinds := ARRAY(SELECT split_part(named, '/', 1) FROM unnest(keys) named, leases.rules_at(named) r WHERE r.longest IS NOT NULL);
    IF kinds <> '{}' THEN
        SELECT min(coalesce(ruled.longest, t.per_grant)), min(coalesce(ruled.longest, t.total))
        INTO strictest.per_grant, strictest.total
        FROM unnest(keys) named,
            LATERAL (SELECT min(r.longest) AS longest FROM leases.rules_at(named) r) ruled,
            LATERAL (SELECT t.* FROM leases.terms t WHERE starts_with(named, t.prefix) ORDER BY t.prefix DESC LIMIT 1) t
        WHERE split_part(named, '/', 1) = ANY (kinds);
        strictest.usual := least(strictest.usual, strictest.per_grant);
        strictest.ttl := least(strictest.ttl, strictest.per_grant);
    END IF;
    RETURN strictest;
END $$;

CREATE FUNCTION leases.duration_of(request leases.acquire_command, terms leases.terms) RETURNS interval
LANGUAGE sql IMMUTABLE AS $$
    SELECT coalesce(request.duration, CASE request.term WHEN 'TERM_HEARTBEAT' THEN terms.ttl ELSE terms.usual END)
$$;

CREATE FUNCTION leases.unless_within(request leases.acquire_command, terms leases.terms) RETURNS jsonb
LANGUAGE sql STABLE AS $$
    SELECT CASE
        WHEN request.exceed_term_reason IS NULL AND greatest(leases.duration_of(request, terms), request.keep_for) > terms.per_grant
            THEN leases.over_cap('per_grant', terms.per_grant)
        WHEN request.term = 'TERM_HEARTBEAT' AND request.policy = 'HAND_OVER_POLICY_WAIT' AND NOT terms.may_opt_out
            THEN leases.over_cap('grace', terms.grace)
    END
$$;

CREATE FUNCTION leases.over_cap(cap_name text, cap interval, facts jsonb DEFAULT '{}') RETURNS jsonb
LANGUAGE sql STABLE AS $$
    SELECT leases.refusal(
        'REASON_LEASE_TERM_EXCEEDED', jsonb_build_object('cap_name', cap_name, 'cap', extract(epoch FROM cap)) || facts
    )
$$;
