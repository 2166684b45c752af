"""The inventory service: named documents, manifests, matching and bed facts."""
