-- findings.py lists the kinds. From now on the subject of a shared device is 'shared/', and not a bed.
ALTER TABLE inventory.findings
    -- Names one try at an upgrade, in the rows that announce it, withdraw it and give the build that it left.
    ADD COLUMN attempt text NOT NULL DEFAULT '',
    -- For a reading: the highest serial when its probes began.
    ADD COLUMN read_after bigint;
CREATE INDEX findings_by_attempt ON inventory.findings (attempt) WHERE attempt <> '';

-- Has a row until the service has compared the earlier findings with the manifests that were published after them.
CREATE TABLE inventory.backfill_due AS SELECT true AS is_due WHERE EXISTS (SELECT FROM inventory.findings);
