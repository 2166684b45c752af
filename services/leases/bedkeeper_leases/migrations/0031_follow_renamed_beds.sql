-- Set once a new manifest has changed the lease's label or that of a part. Its events then carry them.
ALTER TABLE leases.leases ADD COLUMN is_relabelled boolean;
