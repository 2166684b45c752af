-- Deleting a bundle looks for the open jobs that need it, and deletes its uploads.
CREATE INDEX open_jobs ON dispatch.jobs (serial) WHERE is_open;
CREATE INDEX uploads_by_digest ON dispatch.uploads (digest);
