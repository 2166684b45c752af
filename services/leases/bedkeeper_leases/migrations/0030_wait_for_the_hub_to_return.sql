-- A service of the hub waits for the user, and takes the wait up again after a crash.
ALTER TABLE leases.waiters ADD COLUMN is_detached boolean NOT NULL DEFAULT false;
