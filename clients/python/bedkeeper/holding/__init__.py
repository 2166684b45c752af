"""Getting a lease and keeping it: waiting, heartbeats, loss, and reclaiming from dead processes."""
