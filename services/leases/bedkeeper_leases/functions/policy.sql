-- The lab's policy and teams, and who may have which keys. With no policy, each check is one look at an empty index.

CREATE FUNCTION leases.set_policy(command leases.set_policy_command) RETURNS jsonb LANGUAGE plpgsql AS $$
BEGIN
    UPDATE leases.policy p SET digest = command.digest WHERE p.singleton AND p.digest <> command.digest;
    IF FOUND THEN
        DELETE FROM leases.key_rules r WHERE r.prefix >= '';
        INSERT INTO leases.key_rules (prefix, pool, teams, longest)
        SELECT unnest(r.prefixes), r.pool, nullif(r.teams, '{}'), r.longest FROM unnest(command.rules) r;
        DELETE FROM leases.quotas q WHERE q.is_team IS NOT NULL;
        INSERT INTO leases.quotas SELECT q.* FROM unnest(command.quotas) q;
        PERFORM leases.judge_waiters_again(), leases.judge_reservations_again();
    END IF;
    RETURN '{}';
END $$;

CREATE FUNCTION leases.set_members(command leases.set_members_command) RETURNS jsonb LANGUAGE plpgsql AS $$
BEGIN
    -- A replica that is behind must not undo what another has copied.
    UPDATE leases.policy p SET members_digest = command.digest, members_version = command.version
    WHERE p.singleton AND p.members_version < command.version;
    IF FOUND THEN
        DELETE FROM leases.members m
        USING (SELECT o.member, o.team FROM leases.members o EXCEPT SELECT n.member, n.team FROM unnest(command.members) n) gone
        WHERE (m.member, m.team) = (gone.member, gone.team);
        INSERT INTO leases.members SELECT n.* FROM unnest(command.members) n ON CONFLICT DO NOTHING;
        PERFORM leases.judge_waiters_again(), leases.judge_reservations_again();
    END IF;
    RETURN '{}';
END $$;

CREATE FUNCTION leases.judge_waiters_again() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM leases.return_to_line(ARRAY(SELECT DISTINCT w.caller FROM leases.waiters w WHERE w.over_quota IS NOT NULL));
    UPDATE leases.lines SET needs_review = true;
END $$;

CREATE FUNCTION leases.rules_at(wanted text) RETURNS SETOF leases.key_rules LANGUAGE sql STABLE AS $$
    SELECT r.* FROM leases.key_rules r WHERE r.prefix = split_part(wanted, '/', 1) || '/' || split_part(wanted, '/', 2) || '/'
$$;

CREATE FUNCTION leases.unless_allowed(user_name text, is_admin boolean, keys text[]) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF is_admin OR starts_with(keys[1], 'lock/') THEN
        RETURN NULL;
    END IF;
    RETURN (
        SELECT leases.refusal(
            'REASON_NOT_AVAILABLE_TO_YOU', jsonb_build_object('user', user_name, 'key', named, 'rule', r.pool, 'teams', r.teams)
        )
        FROM unnest(keys) named, LATERAL (SELECT r.* FROM leases.rules_at(named) r OFFSET 0) r
        WHERE r.teams IS NOT NULL
            AND NOT EXISTS (SELECT FROM leases.members m WHERE m.member = user_name AND m.team = ANY (r.teams))
        LIMIT 1
    );
END $$;

-- All that the policy has against giving an offer to a user from now on.
CREATE FUNCTION leases.unless_policy_allows(
    offer leases.offer, request leases.acquire_command, holder text, now timestamptz
) RETURNS jsonb LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF starts_with(offer.keys[1], 'lock/') OR (SELECT p.digest = '' FROM leases.policy p WHERE p.singleton) THEN
        RETURN NULL;
    END IF;
    RETURN coalesce(
        leases.unless_allowed(holder, request.is_admin, offer.keys), leases.unless_offer_within_quota(offer, request, holder, now)
    );
END $$;
