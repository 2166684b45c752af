-- A document's digest and the version of the findings. It first waits for a publish that is covering its new keys.
CREATE FUNCTION inventory.present(document text, OUT digest text, OUT findings bigint) LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_advisory_xact_lock_shared(hashtextextended('bedkeeper readers of the manifest', 0));
    -- A statement of its own, so that its snapshot is taken after the wait.
    SELECT (SELECT v.digest FROM inventory.versions v WHERE v.name = document ORDER BY v.version DESC LIMIT 1),
        (SELECT max(f.serial) FROM inventory.findings f)
    INTO digest, findings;
END $$;
