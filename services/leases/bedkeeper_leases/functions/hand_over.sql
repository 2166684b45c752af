-- Maintenance asks for a lease's keys, and its holder yields and later resumes.

-- A production lease has a yield_by exactly while maintenance has earmarked one of its keys. So a second request starts
-- no second grace, and the last maintainer to leave clears it.
CREATE FUNCTION leases.request_hand_overs(now timestamptz) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    claim record;
    lease leases.leases;
    wanted uuid[] := '{}';
BEGIN
    FOR claim IN
        SELECT DISTINCT ON (k.lease_id) k.lease_id, w.caller
        FROM leases.lines n
        JOIN leases.waiters w ON w.rank = n.rank
        JOIN leases.keys k ON k.key = ANY (leases.earmarks_of(n.list_id))
        WHERE n.rank <= leases.rank_in(leases.maintenance_tier(), NULL) AND k.lease_id IS NOT NULL
        ORDER BY k.lease_id, n.rank
    LOOP
        lease := leases.find_lease(claim.lease_id);
        wanted := wanted || lease.lease_id;
        CONTINUE WHEN lease.purpose = 'PURPOSE_MAINTENANCE' OR lease.maintainer = claim.caller;
        lease.yield_by := coalesce(lease.yield_by, now + (leases.terms_for(lease.keys)).grace);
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
CREATE FUNCTION leases.preemptible() RETURNS SETOF leases.leases LANGUAGE sql STABLE AS $$
    SELECT l.* FROM leases.leases l
    WHERE l.yield_by IS NOT NULL AND l.policy = 'HAND_OVER_POLICY_PREEMPT'
        AND NOT EXISTS (
            SELECT FROM leases.keys k WHERE k.key = ANY (l.keys) AND k.pins @? '$.* ? (@.forbids_preemption == true)' OFFSET 0
        )
$$;

CREATE FUNCTION leases.yield(command leases.yield_command, sender leases.sender, now timestamptz) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
    lease leases.leases := leases.find_lease(command.lease_id);
    refusal jsonb := coalesce(leases.unless_holder(lease, sender.caller), leases.unless_usable(lease));
    request leases.acquire_command;
    answer jsonb;
BEGIN
    IF refusal IS NOT NULL THEN
        RETURN refusal;
    ELSIF lease.yield_by IS NULL THEN
        RETURN leases.answer(lease);
    ELSIF lease.term = 'TERM_HEARTBEAT' AND command.process_may_be_running THEN
        -- A process can pause only at its own checkpoint. Anywhere else it has to be stopped.
        RETURN leases.end_running(
            lease, 'END_CAUSE_PREEMPTED', lease.holder, 'yielded to maintenance from outside its process', now
        );
    END IF;
    PERFORM leases.free_keys(lease);
    request.purpose := lease.purpose;
    request.priority := 0;
    request.note := lease.note;
    PERFORM leases.enqueue(
        leases.list_of_own_keys(lease), 'lease ' || lease.lease_id, request, sender, NULL, lease.lease_id, now
    );
    lease.state := 'LEASE_STATE_SUSPENDED';
    lease.yield_by := NULL;
    lease.maintainer := NULL;
    answer := leases.save(lease, 'EVENT_KIND_YIELDED', lease.holder, NULL, now);
    PERFORM leases.pin_new_names(lease.lease_id, now);
    RETURN answer;
END $$;

-- What a lease that has yielded waits for.
CREATE FUNCTION leases.list_of_own_keys(lease leases.leases) RETURNS bigint
LANGUAGE sql AS $$ SELECT leases.store_list_of_keys(lease.keys, lease.label, lease.lease_id::text, lease.holder) $$;

CREATE FUNCTION leases.resume(waiter leases.waiters, now timestamptz) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    lease leases.leases := leases.find_lease(waiter.resumes);
BEGIN
    PERFORM leases.dequeue(waiter);
    PERFORM leases.take_keys(lease);
    lease.state := 'LEASE_STATE_ACTIVE';
    PERFORM leases.save(lease, 'EVENT_KIND_RESUMED', NULL, NULL, now);
END $$;
