-- The key 'ip/<block>@<network>/<address>' is an address of a named network. Stored keys name none, and stay as they are.
ALTER TABLE leases.pool_ranges ADD network text NOT NULL DEFAULT '';

DROP INDEX leases.unavailable_addresses;
CREATE INDEX unavailable_addresses ON leases.keys (split_part(split_part(key, '/', 2), '@', 2), address)
    WHERE address IS NOT NULL AND (lease_id IS NOT NULL OR pins IS NOT NULL OR freezes IS NOT NULL OR fitness > 'free');
