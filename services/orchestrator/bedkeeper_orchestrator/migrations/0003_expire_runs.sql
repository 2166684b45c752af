-- Rows that expire by themselves: refusals, and read-only runs in no lease's lineage.
CREATE INDEX runs_that_expire ON orchestrator.runs (created_at)
    WHERE lease_id IS NULL AND workflow IN ('', 'WORKFLOW_BED_SEARCH', 'WORKFLOW_BED_FACTS');
-- For adding up what a user has stored.
CREATE INDEX read_only_runs_by_owner ON orchestrator.runs (owner, created_at)
    WHERE workflow IN ('WORKFLOW_BED_SEARCH', 'WORKFLOW_BED_FACTS');
-- Rows that the retention period applies to. It leaves a job's run as a refusal, with no lease.
CREATE INDEX runs_of_leases_by_age ON orchestrator.runs (created_at, serial) WHERE lease_id IS NOT NULL;
