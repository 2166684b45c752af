-- Deletes old history.

-- Keeps each key's last event, which holds its token. Keeps all events of a live lease, and of one that such an event is
-- about: without its ending, that lease would be rebuilt as live.
CREATE FUNCTION leases.prune(command leases.prune_command, now timestamptz) RETURNS jsonb LANGUAGE plpgsql
SET enable_seqscan = on SET plan_cache_mode = force_custom_plan AS $$
DECLARE
    cutoff timestamptz := now - command.older_than;
    deleted bigint;
    newest bigint;
BEGIN
    WITH needed AS (
        SELECT max(k.sequence) AS sequence FROM leases.event_keys k GROUP BY k.key
        -- However long a job runs, its pin must still show whether it was disturbed.
        UNION SELECT unnest(ARRAY[h.pinned, h.disturbed]) FROM leases.pins p, leases.pin_history(p) h
        WHERE p.retired_at IS NULL
    ), kept_leases AS (
        SELECT l.lease_id FROM leases.leases l WHERE l.ended_at IS NULL OR l.stop_by IS NOT NULL
        UNION SELECT e.lease_id FROM leases.events e JOIN needed USING (sequence)
    ), gone AS (
        DELETE FROM leases.events e
        WHERE e.at < cutoff
            AND NOT EXISTS (SELECT FROM needed WHERE needed.sequence = e.sequence)
            AND NOT EXISTS (SELECT FROM kept_leases WHERE kept_leases.lease_id = e.lease_id)
        RETURNING e.sequence
    )
    SELECT count(*), max(gone.sequence) INTO deleted, newest FROM gone;
    UPDATE leases.counters SET pruned_through = greatest(pruned_through, newest);
    DELETE FROM leases.pins p WHERE p.retired_at < cutoff;
    DELETE FROM leases.event_keys k WHERE NOT EXISTS (SELECT FROM leases.events e WHERE e.sequence = k.sequence);
    DELETE FROM leases.leases l
    WHERE l.ended_at IS NOT NULL AND NOT EXISTS (SELECT FROM leases.events e WHERE e.lease_id = l.lease_id);
    -- Dispatch repeats a freeze to learn which one to lift, however long it has stood.
    DELETE FROM leases.requests r
    WHERE r.created_at < cutoff AND coalesce(r.answer->>'freeze_id', '') NOT IN (
        SELECT jsonb_object_keys(k.freezes) FROM leases.keys k WHERE k.freezes IS NOT NULL
    );
    RETURN jsonb_build_object('events_deleted', deleted);
END $$;
