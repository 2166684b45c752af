-- Null for a lease that has not been transferred. An agent's logins from before this time no longer work.
ALTER TABLE leases.leases ADD COLUMN transferred_at timestamptz;
