"""LabHostService: the only door from agents and brokers to leases and the inventory."""
