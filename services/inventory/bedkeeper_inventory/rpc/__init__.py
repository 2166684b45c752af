"""The inventory's gRPC services."""
