-- In these manifests, keys such as `network` were unknown and could mean anything. If they took effect at the upgrade,
-- beds would change their network with no publish to protect the addresses that are held.
CREATE TABLE inventory.manifests_before_networks (
    digest text CONSTRAINT one_row_per_early_manifest PRIMARY KEY CONSTRAINT early_manifest_has_content REFERENCES inventory.contents
);
INSERT INTO inventory.manifests_before_networks SELECT DISTINCT digest FROM inventory.versions WHERE name = 'beds';
