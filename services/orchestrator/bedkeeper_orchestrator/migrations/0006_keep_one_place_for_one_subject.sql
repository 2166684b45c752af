-- What a wait with only_once is for: a bed or a need, and a purpose. Null for any other wait.
ALTER TABLE orchestrator.waits ADD subject text;
-- Two racing requests cannot both be stored, whichever replicas serve them.
CREATE UNIQUE INDEX one_wait_per_subject ON orchestrator.waits (owner, subject)
    WHERE subject IS NOT NULL AND ended_at IS NULL AND cancelled_by = '';
