-- Of equal alternatives, the one that has been idle longest goes first.

-- A grant that was never confirmed could not be used, and a user's own labels must not count for a bed's.
CREATE FUNCTION leases.note_use(lease leases.leases) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF lease.confirm_by IS NULL AND lease.is_check IS NULL AND NOT starts_with(lease.keys[1], 'lock/') THEN
        INSERT INTO leases.label_uses (label, last_use)
        SELECT DISTINCT lower(used), leases.next_sequence() FROM unnest(leases.labels_of(lease)) used
        ON CONFLICT ON CONSTRAINT one_row_per_label DO UPDATE SET last_use = excluded.last_use;
    END IF;
END $$;

-- Zero for one that has never been used.
CREATE FUNCTION leases.last_use_of(wanted text) RETURNS bigint LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce((SELECT u.last_use FROM leases.label_uses u WHERE u.label = lower(wanted)), 0);
END $$;

-- A release writes to no list, so an alternative's copy is checked when it comes to the front. True if it was too old.
CREATE FUNCTION leases.move_back_if_used(alternative leases.alternatives) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    used bigint := leases.last_use_of(alternative.label);
BEGIN
    IF used <= alternative.last_use THEN
        RETURN false;
    END IF;
    UPDATE leases.alternatives a SET last_use = used
    WHERE a.list_id = alternative.list_id AND a.preference = alternative.preference;
    RETURN true;
END $$;
