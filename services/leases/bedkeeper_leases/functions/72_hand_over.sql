-- Maintenance asks, and a holder yields and resumes.

-- Makes the marks agree with the queue: a production lease is marked exactly while maintenance has earmarked one of its
-- keys. So a second request starts no second grace, and the last one to leave clears the mark.
CREATE OR REPLACE FUNCTION leases.mark_hand_overs(now timestamptz) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    claim record;
    lease leases.leases;
    wanted uuid[] := '{}';
BEGIN
    FOR claim IN
        SELECT DISTINCT ON (k.lease_id) k.lease_id, w.caller, w.command
        FROM leases.lines n
        JOIN leases.waiters w ON w.rank = n.rank
        JOIN leases.keys k ON k.key = ANY (leases.earmarks_of(n.list_id))
        WHERE n.rank <= leases.rank_of('{"purpose": "PURPOSE_MAINTENANCE"}', NULL) AND k.lease_id IS NOT NULL
        ORDER BY k.lease_id, n.rank
    LOOP
        SELECT l.* INTO lease FROM leases.leases l WHERE l.lease_id = claim.lease_id;
        wanted := wanted || lease.lease_id;
        CONTINUE WHEN lease.purpose = 'PURPOSE_MAINTENANCE' OR lease.maintainer = claim.caller;
        lease.yield_by := coalesce(lease.yield_by, now + (leases.terms_for(lease.keys, claim.command->'terms')).grace);
        lease.maintainer := claim.caller;
        PERFORM leases.save(lease, 'EVENT_KIND_HAND_OVER_REQUESTED', claim.caller, NULL, now);
    END LOOP;
    FOR lease IN SELECT l.* FROM leases.leases l WHERE l.yield_by IS NOT NULL AND l.lease_id <> ALL (wanted) LOOP
        lease.yield_by := NULL;
        lease.maintainer := NULL;
        PERFORM leases.save(lease, 'EVENT_KIND_HAND_OVER_WITHDRAWN', NULL, NULL, now);
    END LOOP;
END $$;

-- The leases that are forced out at their yield_by.
CREATE OR REPLACE FUNCTION leases.preemptible() RETURNS SETOF leases.leases LANGUAGE sql STABLE AS $$
    SELECT l.* FROM leases.leases l
    WHERE l.yield_by IS NOT NULL AND l.policy = 'HAND_OVER_POLICY_PREEMPT'
        AND NOT EXISTS (
            SELECT FROM leases.keys k WHERE k.key = ANY (l.keys) AND k.pins @? '$.* ? (@.forbids_preemption == true)' OFFSET 0
        )
$$;

CREATE OR REPLACE FUNCTION leases.yield(lease leases.leases, command jsonb, now timestamptz) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
    name text := 'lease ' || lease.lease_id;
BEGIN
    IF leases.unusable(lease) IS NOT NULL THEN
        RETURN leases.unusable(lease);
    ELSIF lease.yield_by IS NULL THEN
        RETURN leases.answer(lease);
    ELSIF leases.may_be_running(lease, command) THEN
        -- A process can pause only at its own checkpoint. Anywhere else it has to be stopped.
        RETURN leases.take_away(
            lease, 'END_CAUSE_PREEMPTED', lease.holder, 'yielded to maintenance from outside its process', now
        );
    END IF;
    PERFORM leases.free_keys(lease);
    PERFORM leases.enqueue(
        leases.list_of_own_keys(lease),
        jsonb_build_object(
            'caller', lease.holder, 'waiter', name, 'resumes', lease.lease_id, 'purpose', lease.purpose, 'priority', 0,
            'note', lease.note
        ),
        now
    );
    lease.state := 'LEASE_STATE_SUSPENDED';
    lease.yield_by := NULL;
    lease.maintainer := NULL;
    RETURN leases.save(lease, 'EVENT_KIND_YIELDED', lease.holder, NULL, now);
END $$;

-- What a lease that has yielded waits for. A lease's keys only ever grow, so their count tells its lists apart.
CREATE OR REPLACE FUNCTION leases.list_of_own_keys(lease leases.leases) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    same_keys jsonb := jsonb_build_object('count', 1, 'options', jsonb_build_array(lease.keys));
    alternative jsonb := jsonb_build_object('label', lease.label, 'groups', jsonb_build_array(same_keys));
BEGIN
    RETURN leases.store_list(
        concat_ws(' ', 'lease', lease.lease_id, cardinality(lease.keys)),
        jsonb_build_object('alternatives', jsonb_build_array(alternative))
    );
END $$;

CREATE OR REPLACE FUNCTION leases.resume(waiter leases.waiters, now timestamptz) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    lease leases.leases := (SELECT l FROM leases.leases l WHERE l.lease_id = waiter.resumes);
BEGIN
    PERFORM leases.dequeue(waiter);
    PERFORM leases.take_keys(lease);
    lease.state := 'LEASE_STATE_ACTIVE';
    PERFORM leases.save(lease, 'EVENT_KIND_RESUMED', NULL, NULL, now);
END $$;
