-- Null for a job that has not been saved since this column was added. Only its record can tell.
ALTER TABLE dispatch.jobs ADD COLUMN has_doubt boolean;
CREATE INDEX jobs_that_may_be_unknown ON dispatch.jobs (serial) WHERE is_open AND has_doubt IS NOT FALSE;
