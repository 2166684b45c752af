"""`make bench`: Bedkeeper beside labgrid, etcd and a floor, on loopback."""
