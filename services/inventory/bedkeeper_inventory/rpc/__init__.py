"""The inventory's two gRPC services."""
