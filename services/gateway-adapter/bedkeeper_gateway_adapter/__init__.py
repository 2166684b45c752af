"""The transport to lab gateways, and the holder of their keys."""
